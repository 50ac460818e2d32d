import pytest

from tests.support import needs
from tests.support.clusters import ROOT, Cluster
from tests.support.models import HERMES_TEMPLATE

# Small chunks and pools, and a different block size on each side.
TIGHT = {
    "max_model_len": 512,
    "router.allowed_origins": ["https://app.example"],
    "poison_free_blocks": True,
    "prefill.max_num_batched_tokens": 32,
    "decode.block_size": 8,
    "decode.cudagraph_capture_sizes": [1, 4, 8],
    "decode.kv_cache_memory_bytes": 768 * 1536,  # 768 tokens
}
# Whatever the steps take, one always lets decode finish a prompt that it holds, and one never.
DEPLOYMENTS = {
    "zmq": ("2p1d.yaml", {"reasoning_parser": "qwen3", "router.local_prefill_steps": 1000}),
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


@pytest.fixture(scope="package", params=DEPLOYMENTS)
def cluster(request, tiny, tmp_path_factory):
    """The shipped 2P1D files, on the tiny Llama."""
    if request.param == "mooncake":
        needs.mooncake()
    file, settings = DEPLOYMENTS[request.param]
    settings = TIGHT | settings | {"model": tiny, "served_model_name": ["tiny", "alias"]}
    with Cluster(tmp_path_factory.mktemp("home"), ROOT / "deploy" / file, settings).up() as cluster:
        cluster.transport = request.param
        cluster.decode_finishes = settings["router.local_prefill_steps"] > 0
        yield cluster
        cluster.wait_until_clean()
        assert cluster.metric("kvbaton_worker_up") == 3
        assert cluster.metric("kvbaton_worker_restarts_total") == 0
        assert cluster.metric("kvbaton_router_restarts_total") == 0
        assert cluster.metric("kvbaton_kv_transfer_failures_total") == 0
