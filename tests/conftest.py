import functools
import os

import pytest
import torch

# This must come before anything imports these modules.
pytest.register_assert_rewrite(
    "gpucheck", "tests.support.clusters", "tests.support.engine_client", "tests.support.stepping"
)

from engine.models.hub import fetch_weights, find_model  # noqa: E402
from tests.support.models import SMOLLM, Oracle, write_checkpoint  # noqa: E402

pytest_plugins = ["tests.tiers", "tests.support.plug_ins"]
# The tests run alike on every machine. Triton reads its variable when it is first imported.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
torch.set_num_threads(1)  # Clusters run beside the tests.


def pytest_configure(config):
    config.addinivalue_line("markers", "runs_on(*names): the shared clusters that a test runs on")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama's folder."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def oracle(tiny):
    return Oracle(tiny)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function that returns a tiny model's folder and its oracle, given its architecture."""

    @functools.cache
    def make(architecture):
        folder = write_checkpoint(tmp_path_factory.mktemp(architecture), architecture)
        return folder, Oracle(folder)

    return make


@pytest.fixture(scope="session")
def smollm():
    folder = find_model(SMOLLM, None)
    fetch_weights(SMOLLM, folder)
    return folder


@pytest.fixture(scope="session")
def smollm_oracle(smollm):
    return Oracle(smollm)
