"""Installs the Mooncake build that fits the installed torch. Other options go to `pip install`.

The Makefile and the Dockerfile run this after they have installed kvbaton. pip cannot make the
choice, because no marker says which CUDA a torch was built for.
"""

import argparse
import ctypes
import importlib.util
import re
import runpy
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"
# The keys are major versions of CUDA.
EXTRAS: Mapping[int | None, str] = {None: "mooncake-cpu", 12: "mooncake", 13: "mooncake-cuda13"}


def torch_cuda() -> int | None:
    """Returns the major version of torch's CUDA, without the seconds that importing torch takes."""
    torch = importlib.util.find_spec("torch")
    if not torch or not torch.origin:
        sys.exit("torch is not installed. Install kvbaton first")
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None


def driver_cuda() -> int:
    """Returns the newest major version of CUDA that the driver runs, or 0 without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def fitting_extra(cuda: int | None, has_driver: bool) -> str:
    """Linux's default torch has CUDA, but Mooncake's CUDA builds do not load without a driver."""
    return EXTRAS.get(cuda if has_driver else None, EXTRAS[None])


def package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def mooncake_changes(
    extras: Mapping[str, list[str]], wanted: str, installed: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Returns the packages to uninstall, and then the requirements to install."""
    builds = {name for name in installed if name.startswith("mooncake-transfer-engine")}
    if builds - {package_name(extras[extra][0]) for extra in EXTRAS.values()}:
        return [], []  # Someone chose a build for other hardware, such as EFA.
    # The builds own the same files, so removing one of two would also break the other.
    is_right = builds == {package_name(extras[wanted][0])}
    return [] if is_right else sorted(builds), extras[wanted]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--dev", action="store_true", help="install the development tools too")
    parser.add_argument("--extra", choices=EXTRAS.values(), help="install this build instead")
    parser.add_argument(
        "--assume-driver", action="store_true", help="for an image, whose host brings the driver"
    )
    options, pip_options = parser.parse_known_args()

    extras = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]["optional-dependencies"]
    cuda = torch_cuda()
    has_driver = options.assume_driver or (cuda is not None and driver_cuda() >= cuda)
    wanted = options.extra or fitting_extra(cuda, has_driver)
    installed = [package_name(each.name or "") for each in metadata.distributions()]
    unwanted, requirements = mooncake_changes(extras, wanted, installed)
    if options.dev:
        requirements = [*requirements, *extras["dev"]]
    if unwanted:
        _pip("uninstall", "--yes", *unwanted)
    if requirements:
        _pip("install", *pip_options, *requirements)


def _pip(*arguments: str) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", *arguments]):
        sys.exit(status)


if __name__ == "__main__":
    main()
