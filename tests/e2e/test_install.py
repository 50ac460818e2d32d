"""kvbaton installed into a new environment, and run away from the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.clusters import ROOT, Cluster
from tests.support.models import random_prompt

PROMPT = random_prompt(40, "install")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A repository with the files that git would take from the checkout."""
    folder = tmp_path / "source"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        run("git", *arguments, cwd=folder)
    return folder


def install(environment, *requirements, variables=()):
    """Our dependencies are borrowed from the tests' environment. Our own packages are not."""
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run("env", *variables, *pip, "install", "--no-deps", *requirements)
    [packages] = environment.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
    origin = run(python, "-P", "-c", "import engine; print(engine.__file__)")
    assert Path(origin.strip()).is_relative_to(packages)
    return environment / "bin"


def test_a_wheel_runs_the_native_kernels(source, tiny, oracle, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    [wheel] = tmp_path.glob("kvbaton-*-abi3-*.whl")
    commands = install(tmp_path / "environment", wheel)
    shutil.rmtree(source)

    with Cluster(tmp_path, tiny, command=[commands / "kvbaton"]).up() as cluster:
        assert cluster.status()["backend"] == "cpu"
        assert cluster.http.get("/dashboard").is_success
        assert cluster.tokens(PROMPT, 8) == oracle.greedy(PROMPT, 8)
        assert cluster.settled("kvbaton_decode_steps_total", mode="eager") == 0


def test_without_a_compiler_a_git_url_installs_and_runs_a_plug_in(source, tiny, oracle, tmp_path):
    missing = ["CC=/missing/cc", "CXX=/missing/c++"]
    requirements = [f"git+{source.as_uri()}", source / "tests/plugin"]
    commands = install(tmp_path / "environment", *requirements, variables=missing)
    settings = {"decode.env": {"EXAMPLE_GREETING": "hello $HOME"}}
    cluster = Cluster(tmp_path, tiny, settings, [commands / "cluster"])

    checked = cluster.run("check", *cluster.arguments)
    assert re.search("backend +reference", checked.stdout)
    for said in ("slow `reference` backend", "/missing/c", "Install a C++ compiler"):
        assert said in checked.stderr
    refused = cluster.run("check", *cluster.arguments, "--set", "backend=cpu", check=False)
    assert (refused.returncode, "were not built" in refused.stderr) == (2, True)

    cluster.arguments += ["--set", "backend=example"]  # It extends the `reference` backend.
    with cluster.up():
        assert "example cannot capture graphs, so decode-0 runs" in cluster.started.stderr
        assert cluster.tokens(PROMPT, 8) == oracle.greedy(PROMPT, 8)
        assert cluster.settled("kvbaton_decode_steps_total", mode="eager") == 1 + 7
        assert cluster.metric("kvbaton_decode_graphs") == 0
        assert "decode-0   | the example backend says hello $HOME" in cluster.run("logs").stdout
