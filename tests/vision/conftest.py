import functools

import pytest

from tests.support.vision import VisionOracle, write_vision_checkpoint


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A function that returns a tiny checkpoint's folder and its oracle, given its family."""

    @functools.cache
    def make(name):
        if name == "lfm2_vl":  # PyPI has no torchvision for the CPU build of torch that CI uses.
            pytest.importorskip("torchvision")
        folder = write_vision_checkpoint(tmp_path_factory.mktemp(name), name)
        return folder, VisionOracle(folder)

    return make
