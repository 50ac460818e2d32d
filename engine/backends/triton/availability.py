"""Tells whether the `triton` backend can run here. It imports neither torch nor Triton."""

import importlib.util
import os
import runpy
import shutil
import sysconfig
from importlib import metadata
from pathlib import Path

INTERPRET_VARIABLE = "TRITON_INTERPRET"


def is_interpreted() -> bool:
    """Whether Triton runs kernels in Python on the CPU. It reads the variable once, on import."""
    return os.environ.get(INTERPRET_VARIABLE, "").lower() in ("1", "y", "yes", "on", "true")


def emulated_by() -> str | None:
    return INTERPRET_VARIABLE if is_interpreted() else None


def missing_reason(driver_cuda: int) -> str | None:
    """Returns why the installed software cannot use a GPU, with the fix, or None if it can.

    `driver_cuda` is the newest major version of CUDA that the driver runs.
    """
    if not importlib.util.find_spec("triton"):  # Its package has several names.
        return "Triton is not installed. On Linux, run `pip install triton`"
    try:
        torch = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        return "torch is not installed. Run `pip install torch`"
    if is_interpreted():
        return None
    # An editable torch has no such file here. Its workers will say whether it has CUDA.
    if (versions := Path(str(torch.locate_file("torch/version.py")))).is_file():
        built_for = runpy.run_path(str(versions)).get("cuda")
        if not built_for:
            return (
                f"torch {torch.version} is built without CUDA. Install a CUDA build, as"
                " https://pytorch.org/get-started describes"
            )
        if int(built_for.partition(".")[0]) > driver_cuda:
            return (
                f"torch is built for CUDA {built_for}, but the driver runs only CUDA {driver_cuda}."
                f" Upgrade the driver, or install a torch for CUDA {driver_cuda}"
            )
    # Triton builds its launcher on first use.
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc, or name one in CC"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Triton needs Python's headers. Install them (on Debian and Ubuntu: python3-dev)"
    return None
