"""The clusters that the serving tests share: the shipped 2P1D files, on plain processes.

A test runs on `ipc`, unless `runs_on` names the deployments that make a difference to it.
"""

import contextlib
import functools

import pytest

from tests.support import needs
from tests.support.clusters import ROOT
from tests.support.models import HERMES_TEMPLATE
from tests.support.plain import PlainCluster

# Chunks and block pools are small, and the two roles differ in block size.
TIGHT = {
    "served_model_name": ["tiny", "alias"],
    "max_model_len": 512,
    "router.allowed_origins": ["https://app.example"],
    "poison_free_blocks": True,
    "prefill.max_num_batched_tokens": 32,
    "decode.block_size": 8,
    "decode.cudagraph_capture_sizes": [1, 4, 8],
    "decode.kv_cache_memory_bytes": 768 * 1536,  # 768 tokens
}
# The two differ in more than the transport. On `ipc`, tools are described in the prompt, and decode
# always finishes a prompt that it nearly holds. On `mooncake`, the template has its own format for
# tools, steps overlap, and every prompt is handed off.
DEPLOYMENTS = {
    "ipc": ("2p1d.yaml", {"reasoning_parser": "qwen3", "router.local_prefill_steps": 1000}),
    "mooncake": (
        "2p1d-mooncake.yaml",
        {
            "decode.async_scheduling": True,
            "prefill.async_scheduling": True,
            "chat_template": HERMES_TEMPLATE,
            "router.local_prefill_steps": 0,
        },
    ),
}


def pytest_generate_tests(metafunc):
    if "cluster" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("runs_on")
        # With `-n`, each deployment's tests go to one process, so that it starts only once.
        cases = [
            pytest.param(name, marks=pytest.mark.xdist_group(name))
            for name in (marker.args if marker else ["ipc"])
        ]
        metafunc.parametrize("cluster", cases, indirect=True)


@contextlib.contextmanager
def serving(name, tiny, home):
    if name == "mooncake":
        needs.mooncake()
    file, settings = DEPLOYMENTS[name]
    cluster = PlainCluster(home, ROOT / "deploy" / file, TIGHT | settings | {"model": tiny})
    cluster.transport = name
    cluster.decode_finishes = settings["router.local_prefill_steps"] > 0
    with cluster.up():
        yield cluster
        cluster.wait_until_clean()
        assert cluster.metric("kvbaton_worker_up") == 3
        assert cluster.metric("kvbaton_kv_transfer_failures_total") == 0


@pytest.fixture(scope="package")
def deployment(tiny, tmp_path_factory):
    """A function that returns the named cluster, and starts it at the first call."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda name: stack.enter_context(serving(name, tiny, tmp_path_factory.mktemp(name)))
        )


@pytest.fixture
def cluster(request, deployment):
    return deployment(request.param)
