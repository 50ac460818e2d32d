"""Real machine code for an A100 and an H100, from real models' launches in bfloat16."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.clusters import ROOT

# How many variants of each are compiled.
KERNELS = {
    "add_norm": 2,
    "checksum": 1,
    "convolve": 2,
    "copy_tokens": 2,
    "expert_linear": 4,
    "feed_tokens": 1,
    "gated_activation": 1,
    "gated_norm": 2,
    "group_pairs": 1,
    "latent_attention": 2,
    "latent_write": 1,
    "merge_splits": 2,
    "paged_attention": 2,
    "rotary_write": 1,
    "route": 3,
    "sample": 1,
    "scan": 2,
    "sigmoid_gate": 2,
    "sum_experts": 1,
}
# These load a token's one gate, and the two halves of its one rotary key.
NARROW_LOADS = {"sigmoid_gate": 1, "latent_write": 2}


@pytest.fixture(scope="module")
def compilers(tmp_path_factory):
    cache = os.environ.get("TRITON_CACHE_DIR") or str(tmp_path_factory.mktemp("triton"))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": cache}
    command = [sys.executable, "-m", "gpucheck.compile", "--json"]
    return {
        capability: subprocess.Popen(
            [*command, capability], cwd=ROOT, env=environment, stdout=subprocess.PIPE
        )
        for capability in ("80", "90")
    }


@pytest.fixture(scope="module", params=["80", "90"])
def usages(request, compilers):
    printed, _ = compilers[request.param].communicate()
    assert compilers[request.param].returncode == 0
    return json.loads(printed)


def test_every_kernel_fits_the_gpu_and_spills_nothing(usages):
    assert Counter(usage["kernel"] for usage in usages) == KERNELS
    for usage in usages:
        assert usage["shared_bytes"] <= usage["shared_limit_bytes"], usage
        assert usage["spilled_bytes"] == 0, usage
        assert 0 < usage["registers"] * 32 * usage["constants"].get("num_warps", 4) <= 1 << 16


def test_loads_are_wide_and_overlap_with_products(usages):
    assert [u for u in usages if u["narrow_loads"] > NARROW_LOADS.get(u["kernel"], 0)] == []
    multiplying = ("paged_attention", "latent_attention", "expert_linear")
    assert all(u["is_pipelined"] for u in usages if u["kernel"] in multiplying)


def test_no_request_waits_for_the_compiler(usages):
    assert [usage for usage in usages if usage["while_serving"]] == []
