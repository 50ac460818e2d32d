PYTHON ?= python3
VENV ?= .venv
# On NVIDIA GPUs, use FILE=deploy/2p1d-gpu.yaml. It starts no more workers than there are GPUs.
FILE ?= deploy/2p1d.yaml
# A package index to take torch from, for a CPU-only build. See README.md.
TORCH_INDEX ?=
# `make test-floors` keeps its environment here.
FLOORS ?= build/floors
CONSTRAINTS := constraints.txt

BIN := $(VENV)/bin
PIP_OPTIONS := --no-compile --disable-pip-version-check --constraint $(CONSTRAINTS)
PIP := $(BIN)/python -m pip install $(PIP_OPTIONS)
# These files mark the stages of an install: kvbaton, then Mooncake, then the development tools.
BUILT := $(VENV)/.built
INSTALLED := $(VENV)/.installed
TOOLS := $(VENV)/.tools

.PHONY: up down install test test-fast test-floors lint gpu-check

up: $(INSTALLED)
	@exec $(BIN)/cluster up $(FILE) $(ARGS)

down: $(INSTALLED)
	@$(BIN)/cluster down $(ARGS)

install: $(TOOLS)

test: $(TOOLS)
	$(BIN)/pytest $(ARGS)

# It needs no Ray. tests/tiers.py lists what it leaves out.
test-fast: $(TOOLS)
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

# It runs the tests on the oldest releases that pyproject.toml allows.
# The two variables reach the environment that pip builds in, on an older and a newer pip.
test-floors: $(FLOORS)/floors.txt
	PIP_CONSTRAINT=$(abspath $<) PIP_BUILD_CONSTRAINT=$(abspath $<) \
		$(MAKE) test VENV=$(FLOORS) CONSTRAINTS=$<

# It installs nothing, so that it runs on a machine without a network. ARGS=--help lists its parts.
gpu-check:
	@$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m gpucheck $(ARGS)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BUILT): pyproject.toml setup.py $(CONSTRAINTS) $(wildcard engine/backends/cpu/csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kvbaton needs Python 3.11 or newer. Name one, as in: make up PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(if $(TORCH_INDEX),$(PIP) --no-deps --index-url $(TORCH_INDEX) torch)
	$(PIP) --editable .
	@touch $@

$(INSTALLED) $(TOOLS): $(BUILT) scripts/install_extras.py
	$(BIN)/python scripts/install_extras.py $(if $(filter %.tools,$@),--dev) $(PIP_OPTIONS)
	@# Python caches the bytecode of the few modules that it imports, unless this variable forbids it.
	@# Some packages ship files for newer Pythons, which do not compile.
	@test -z "$$PYTHONDONTWRITEBYTECODE" || $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib \
		cluster decode engine kvbaton kvtransfer prefill router || true
	@touch $(INSTALLED) $@

$(FLOORS)/floors.txt: pyproject.toml constraints.txt scripts/floors.py
	@mkdir -p $(FLOORS)
	$(PYTHON) -m scripts.floors > $@

.DELETE_ON_ERROR:
