PYTHON ?= python3
VENV ?= .venv
FILE ?= deploy/2p1d.yaml
# A package index to take torch from, for a CPU-only build. See README.md.
TORCH_INDEX ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --no-compile --constraint constraints.txt
INSTALLED := $(VENV)/.installed

.PHONY: up down install test test-fast lint gpu-check

up: $(INSTALLED)
	@exec $(BIN)/cluster up $(FILE) $(ARGS)

down: $(INSTALLED)
	@$(BIN)/cluster down $(ARGS)

install: $(INSTALLED)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

# It needs no Ray. tests/tiers.py lists what it leaves out.
test-fast: $(INSTALLED)
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

# It installs nothing, so that it runs on a machine without a network.
gpu-check:
	@$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m gpucheck $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard engine/backends/cpu/csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kvbaton needs Python 3.11 or newer. Name one, as in: make up PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(if $(TORCH_INDEX),$(PIP) --no-deps --index-url $(TORCH_INDEX) torch)
	$(PIP) --editable '.[mooncake-cpu,dev]'
	@# Python caches the bytecode of the few modules that it imports, unless this variable forbids it.
	@# Some packages ship files for newer Pythons, which do not compile.
	@test -z "$$PYTHONDONTWRITEBYTECODE" || $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib \
		cluster decode engine kvbaton kvtransfer prefill router || true
	@touch $@
