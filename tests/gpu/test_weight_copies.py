"""The shipped GPU file loads the weights once on each GPU, and `cluster check` warns of more."""

import json

import pytest

from cluster.config import auto_replicas
from cluster.config.loader import load_config
from cluster.host.gpu_probe import Gpu, Gpus
from tests.cluster.conftest import command  # noqa: F401
from tests.gpu.test_plan import qwen3_8b  # noqa: F401
from tests.support.clusters import ROOT

SHIPPED = str(ROOT / "deploy/2p1d-gpu.yaml")


@pytest.fixture
def check(command, qwen3_8b):  # noqa: F811
    def run(gpus, *overrides, file=SHIPPED, as_json=True):
        settings = [
            f"--set={each}" for each in (f"model={qwen3_8b}", "load_format=dummy", *overrides)
        ]
        options = [f"--gpus-per-host={gpus}", *settings, *(["--json"] if as_json else [])]
        status, printed = command("check", file, *options)
        assert status == 0, printed
        return json.JSONDecoder().raw_decode(printed)[0] if as_json else " ".join(printed.split())

    return run


def copies_warning(plan):
    return "".join(warning for warning in plan["warnings"] if "loads the weights" in warning)


@pytest.mark.parametrize(("gpus", "prefills"), [(1, 0), (2, 1), (3, 2), (8, 2)])
def test_the_shipped_file_gives_each_worker_a_gpu_of_its_own(check, gpus, prefills):
    plan = check(gpus)
    assert plan["roles"].get("prefill", {"replicas": 0})["replicas"] == prefills
    assert not copies_warning(plan)


def test_on_one_gpu_it_says_why_there_is_no_prefill_worker(check):
    assert "auto is 0 with 1 GPU, so decode computes the prompts too" in check(1, as_json=False)


def test_a_released_file_keeps_its_replicas_and_is_told_what_they_cost(check):
    released = str(ROOT / "tests/released/0.1.0/cluster-files/2p1d-gpu.yaml")
    shared, alone = check(1, file=released), check(1, "prefill.replicas=0", file=released)
    has, could = (each["roles"]["decode"]["cache_tokens_per_replica"] for each in (shared, alone))
    assert shared["roles"]["prefill"]["replicas"] == 2 and could > 5 * has
    assert copies_warning(shared) == (
        "replicas: 3 workers share GPU 0, and each loads the weights (15.3 GiB). That leaves"
        f" decode-0 about {has:,} tokens of KV cache, where it would have {could:,} with the GPU to"
        " itself. To load them once, write `prefill.replicas: 0`"
    )
    assert "each loads the weights" in check(1, file=released, as_json=False)


@pytest.mark.parametrize(
    ("gpus", "overrides", "words"),
    [
        (2, ["prefill.replicas=2"], "leaves prefill-0 about"),
        (2, ["prefill.replicas=2"], "write `prefill.replicas: 1`"),
        (1, ["decode.replicas=2"], "write `decode.replicas: 1` and `prefill.replicas: 0`"),
        (1, ["prefill.replicas=1", "decode.gpus=0.6"], "remove the `gpus` keys"),
        # One more copy has 16.38 GB, and a token has 147,456 bytes.
        (1, ["prefill.replicas=1", "kv_cache_memory_bytes=4GiB"], "the memory of 111,0"),
    ],
)
def test_the_warning_fits_the_file(check, gpus, overrides, words):
    assert words in copies_warning(check(gpus, *overrides))


@pytest.mark.parametrize(
    ("gpus", "overrides", "prefills"),
    [
        (1, [], 0),
        (1, ["prefill.replicas=1"], 1),
        (0, ["backend=auto"], 2),
        (1, ["backend=cpu"], 2),
        (1, ["ray.host=127.0.0.1"], 2),
        (8, ["decode.replicas=2", "prefill.tensor_parallel_size=2"], 3),
    ],
)
def test_auto_counts_this_hosts_gpus(monkeypatch, gpus, overrides, prefills):
    found = Gpus(tuple(Gpu(str(index), "H100", 80 << 30, (9, 0)) for index in range(gpus)))
    monkeypatch.setattr(auto_replicas, "find_gpus", lambda backend: found)
    assert load_config(SHIPPED, overrides).prefill.replicas == prefills
