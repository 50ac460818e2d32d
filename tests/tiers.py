"""Which tests `make test-fast` leaves out, and the order in which `pytest -n` starts tests.

Every test that is not listed here is a fast one. It runs with Ray made impossible to import.
"""

import fnmatch
import os
import sys
from pathlib import Path

import pytest

# Each line matches the start of a test's id, below tests/. `*` matches anything.
# The longest come first, so that no process is left with a long test at the end of a run.
SLOW = (
    "e2e/failover/test_operations.py",
    "e2e/failover/test_replicas.py",
    "sizing/test_suites.py",
    "gpu/test_serving.py",
    "e2e/test_elastic.py",
    "e2e/test_apply.py",
    "gpu/test_compiles.py",
    "e2e/failover/test_kv_store.py",
    "soak/",
    "e2e/failover/test_hosts.py",
    "e2e/failover/test_autoscale.py",
    "e2e/failover/test_ranks.py",
    "e2e/test_install.py",
    "e2e/test_shipped.py",
    "e2e/test_pooling.py",
    "e2e/serving/*mooncake",
    "kvtransfer/test_kv_store.py",
    "e2e/serving/test_openapi.py",
    "e2e/test_lifecycle.py",
    "simulator/test_seeds.py::test_every_promise",
    "*real_model",
    "kvtransfer/test_mooncake_restart.py",
    "kvtransfer/test_faults.py",
    "router/test_streams.py::test_a_client_that_stops_reading",
    "e2e/serving/test_routing.py::test_by_default",
    "simulator/test_seeds.py::test_a_trace",
    "gpu/test_triton_kernels.py",
    "kvtransfer/test_frame_fuzz.py",
    "kvtransfer/test_ranks.py",
    "kvtransfer/test_quantized.py",
    "decode/test_drafter_handoff.py",
    "pooling/test_models.py",
    "lora/test_serving.py",
    "vision/test_serving.py",
    "vision/test_families.py",
    "vision/test_handoff.py",
    "lora/test_models.py",
    "engine/test_families.py",
    "decode/test_model_drafters.py",
    "engine/test_eplb.py",
    "cluster/test_model_impl.py",
    "kvtransfer/test_expert_handoff.py",
    "kvtransfer/test_families.py",
    "kvtransfer/test_transformers_impl.py",
    "engine/test_latent_families.py",
    "engine/test_expert_parallel.py",
    "engine/test_architectures.py",
    "engine/test_kernels.py",
)
_WITHOUT_RAY = Path(__file__).parent / "support/without_ray"


def _rank(item):
    matching = (i for i, line in enumerate(SLOW) if fnmatch.fnmatch(item.nodeid, f"tests/{line}*"))
    return next(matching, len(SLOW))


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: needs Ray, or takes too long for `make test-fast`")
    # Otherwise pytest-xdist starts with the groups that have the most tests.
    config.option.loadscopereorder = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _rank(item) < len(SLOW):
            item.add_marker("slow")
        # The tests that share a module's fixture go to one process, which makes it only once.
        if any(defs[-1].scope == "module" for defs in item._fixtureinfo.name2fixturedefs.values()):
            item.add_marker(pytest.mark.xdist_group(str(item.path)))
    # A single process keeps the files' order, or it would make shared fixtures several times.
    if hasattr(config, "workerinput"):
        items.sort(key=_rank)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("slow"):
            patch.setenv("PYTHONPATH", str(_WITHOUT_RAY), prepend=os.pathsep)
            patch.setitem(sys.modules, "ray", None)
        return (yield)
