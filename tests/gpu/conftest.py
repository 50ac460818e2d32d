import subprocess
from pathlib import Path

import pytest
import triton

from tests.support.clusters import ROOT


@pytest.fixture(scope="package")
def stub_driver(tmp_path_factory):
    """A folder with a libcuda.so.1 that lists made-up GPUs."""
    folder = tmp_path_factory.mktemp("driver")
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    options = ["-shared", "-fPIC", "-Werror", f"-I{headers}", "-o", folder / "libcuda.so.1"]
    subprocess.run(["cc", *options, ROOT / "tests/support/stub_driver.c"], check=True)
    return folder
