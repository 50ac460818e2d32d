"""What pyproject.toml promises, and what the Makefile's targets install."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest

from scripts import install_extras
from scripts.floors import floor_constraints
from scripts.install_extras import package_name
from tests.support.clusters import ROOT

PYPROJECT = (ROOT / "pyproject.toml").read_text()
PROJECT = tomllib.loads(PYPROJECT)["project"]
EXTRAS = PROJECT["optional-dependencies"]
CUDA_12 = "mooncake-transfer-engine"
CUDA_13, CPU = f"{CUDA_12}-cuda13", f"{CUDA_12}-non-cuda"
# Each entry is the `Requires-Dist: triton` line of that torch's Linux wheel on PyPI.
TRITON_OF_TORCH = {"2.13.0": "3.7.1"}


def test_the_product_imports_only_what_it_depends_on():
    ours = tomllib.loads(PYPROJECT)["tool"]["importlinter"]["root_packages"]
    statement = re.compile(
        r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as |  #|$))", re.M
    )
    imported = {
        "".join(found)
        for package in ours
        for path in (ROOT / package).rglob("*.py")
        for found in statement.findall(path.read_text())
    }
    declared = set(map(package_name, PROJECT["dependencies"] + EXTRAS["mcp"] + EXTRAS["otel"]))
    owners = metadata.packages_distributions()
    for name in imported - {*ours, *sys.stdlib_module_names}:
        assert declared & set(map(package_name, owners[name])), name
    assert {"torch", "chardet"} < imported


def test_triton_is_pinned_to_the_release_that_the_pinned_torch_requires_on_cuda():
    pins = dict(re.findall(r"^([\w-]+)==(.+)$", (ROOT / "constraints.txt").read_text(), re.M))
    assert pins["torch"] in TRITON_OF_TORCH, "look up the Triton that this torch requires"
    assert pins["triton"] == TRITON_OF_TORCH[pins["torch"]]
    # `make test-floors` installs an older torch, which brings its own Triton.
    if metadata.version("torch").partition("+")[0] == pins["torch"]:
        assert metadata.version("triton") == pins["triton"], "run `make install`"


def test_every_floor_becomes_a_pin_and_the_tools_keep_their_tested_versions():
    pyproject = """
        build-system.requires = ["setuptools>=77"]
        project.dependencies = ["Py_YAML>=6.0,<7", "triton; python_version >= '3.11'"]
        project.optional-dependencies = {more = ["a>=1.2; os_name == 'x'"], dev = ["b", "c>=2"]}
    """
    tested = "# A comment.\nb==5\nc==3\npy-yaml==6.5\ntriton==3\n"
    pins = ["a==1.2", "b==5", "c==2", "py-yaml==6.0", "setuptools==77"]
    assert floor_constraints(pyproject, tested) == pins


@pytest.mark.parametrize(
    ("cuda", "driver", "installed", "options", "uninstalls", "installs"),
    [
        (None, 13, [], [], [], [CPU]),
        ("12.8", 13, [], [], [], [CUDA_12]),
        ("13.0", 13, [CUDA_13], [], [], [CUDA_13]),
        ("13.0", 13, [CPU], [], [CPU], [CUDA_13]),
        ("13.0", 13, [CPU, CUDA_13], [], [CUDA_13, CPU], [CUDA_13]),
        ("13.0", 12, [], [], [], [CPU]),
        ("13.0", 0, [], [], [], [CPU]),
        ("14.0", 14, [], [], [], [CPU]),
        ("13.0", 0, [], ["--assume-driver"], [], [CUDA_13]),
        (None, 0, [], ["--assume-driver"], [], [CPU]),
        ("13.0", 0, [], ["--assume-driver", "--extra", "mooncake-cpu"], [], [CPU]),
        ("13.0", 13, [f"{CUDA_12}-efa"], [], [], []),
        (None, 0, [], ["--dev"], [], [CPU, *map(package_name, EXTRAS["dev"])]),
    ],
)
def test_mooncakes_build_fits_torch_and_the_driver(
    monkeypatch, tmp_path, cuda, driver, installed, options, uninstalls, installs
):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text(f"cuda = {cuda!r}")
    for name in installed:
        (folder := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    commands = {}
    monkeypatch.setattr(install_extras, "driver_cuda", lambda: driver)
    monkeypatch.setattr(
        install_extras, "_pip", lambda verb, _, *rest: commands.update({verb: rest})
    )
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch", raising=False)
        patch.setattr(sys, "path", [str(tmp_path), os.path.dirname(os.__file__)])
        patch.setattr(sys, "argv", ["install_extras.py", *options, "--no-compile"])
        install_extras.main()
    assert list(commands.get("uninstall", ())) == uninstalls
    assert list(map(package_name, commands.get("install", ()))) == installs


@pytest.mark.parametrize(
    ("done", "targets", "steps"),
    [
        ([], ["up"], ["kvbaton", "Mooncake"]),
        ([], ["lint", "test", "test-fast", "install"], ["kvbaton", "tools"]),
        (["up"], ["up", "down"], []),
        (["up"], ["test"], ["tools"]),
        (["install"], ["up", "lint", "test"], []),
    ],
)
def test_make_installs_what_a_target_needs_once(tmp_path, done, targets, steps):
    (tmp_path / "bin").mkdir()
    for name in ("python", "pip", "cluster", "pytest", "ruff", "mypy", "lint-imports"):
        (tmp_path / "bin" / name).write_text('#!/bin/sh\necho "ran $*"\n')
        (tmp_path / "bin" / name).chmod(0o755)

    def make(*targets):
        command = ["make", "--silent", f"VENV={tmp_path}", "PYTHON=true", *targets]
        return subprocess.check_output(
            command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True
        )

    for target in done:
        make(target)
    signs = {"--editable": "kvbaton", "extras.py --dev": "tools", "extras.py": "Mooncake"}
    assert [signs[sign] for sign in re.findall("|".join(signs), make(*targets))] == steps
