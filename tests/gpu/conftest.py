import dataclasses
import functools
import subprocess
from pathlib import Path

import pytest
import triton
from triton.runtime import interpreter

from engine.backends.triton.runtime import Interpreter
from tests.support.clusters import ROOT


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Spares Triton's interpreter half of its time, through names that are private to it."""
    # Only its debug mode reads these checks.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(
        builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
    )
    patch_language, run_kernel = interpreter._patch_lang, Interpreter.run_kernel

    def run_quickly(*arguments, **options):
        # Within one launch, it would set the language up again at every call of a helper.
        monkeypatch.setattr(interpreter, "_patch_lang", functools.cache(patch_language))
        run_kernel(*arguments, **options)

    monkeypatch.setattr(Interpreter, "run_kernel", run_quickly)


@pytest.fixture(scope="package")
def stub_driver(tmp_path_factory):
    """A folder with a libcuda.so.1 that lists made-up GPUs."""
    folder = tmp_path_factory.mktemp("driver")
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    options = ["-shared", "-fPIC", "-Werror", f"-I{headers}", "-o", folder / "libcuda.so.1"]
    subprocess.run(["cc", *options, ROOT / "tests/support/stub_driver.c"], check=True)
    return folder
