"""Real machine code for an A100 and an H100, from the launches of an 8B model in bfloat16."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.clusters import ROOT

KERNELS = [
    *["add_norm"] * 2,
    "checksum",
    *["copy_tokens"] * 2,
    "feed_tokens",
    "gated_activation",
    "merge_splits",
    *["paged_attention"] * 2,
    "rotary_write",
    "sample",
]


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


def test_every_kernel_fits_the_card_and_spills_nothing(usages):
    assert sorted(usage["kernel"] for usage in usages) == KERNELS
    for usage in usages:
        assert usage["shared_bytes"] <= usage["shared_limit_bytes"], usage
        assert usage["spilled_bytes"] == 0, usage
        assert 0 < usage["registers"] * 32 * usage["constants"].get("num_warps", 4) <= 1 << 16


def test_loads_are_wide_and_attention_overlaps_them_with_its_products(usages):
    assert [usage for usage in usages if usage["narrow_loads"]] == []
    assert all(u["is_pipelined"] for u in usages if u["kernel"] == "paged_attention")


def test_no_request_waits_for_the_compiler(usages):
    assert [usage for usage in usages if usage["while_serving"]] == []
