import functools
import os

import pytest
import torch

from engine.models.hub import fetch_weights, find_model
from tests.support.models import SMOLLM, Oracle, write_checkpoint

pytest.register_assert_rewrite(
    "gpucheck", "tests.support.clusters", "tests.support.fleets", "tests.support.stepping"
)
# The tests run alike on every machine. Triton reads its variable when it is first imported.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
torch.set_num_threads(1)  # Clusters run beside the tests.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `-n`, the tests that share a cluster or a module's fixture go to one process."""
    for item in items:
        scopes = {name: defs[-1].scope for name, defs in item._fixtureinfo.name2fixturedefs.items()}
        if scopes.get("cluster") == "package":
            item.add_marker(pytest.mark.xdist_group(item.callspec.params["cluster"]))
        elif "module" in scopes.values():
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama's folder."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def oracle(tiny):
    return Oracle(tiny)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a family's name to a tiny model's folder and its oracle."""

    @functools.cache
    def make(family):
        folder = write_checkpoint(tmp_path_factory.mktemp(family), family)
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
