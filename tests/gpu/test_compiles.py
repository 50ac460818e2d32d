"""Real machine code for an A100 and an H100, from real models' launches in bfloat16."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.clusters import ROOT


def launched_kernels():
    """The kernels that the backend's code names. The other jit functions are their helpers."""
    source = "".join(path.read_text() for path in (ROOT / "engine/backends/triton").glob("*.py"))
    return set(re.findall(r"\.launch\(\s*\w+\.(\w+)", source))


# These load a token's one gate, the two halves of its one rotary key, and 16-bit scales.
NARROW_LOADS = {"sigmoid_gate": 1, "latent_write": 2, "quantized_linear": 4, "quantized_embed": 1}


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
    assert {usage["kernel"] for usage in usages} == launched_kernels()
    for usage in usages:
        assert usage["shared_bytes"] <= usage["shared_limit_bytes"], usage
        assert usage["spilled_bytes"] == 0, usage
        assert 0 < usage["registers"] * 32 * usage["constants"].get("num_warps", 4) <= 1 << 16


def test_loads_are_wide_and_overlap_with_products(usages):
    assert [u for u in usages if u["narrow_loads"] > NARROW_LOADS.get(u["kernel"], 0)] == []
    multiplying = (
        "paged_attention",
        "latent_attention",
        "score_keys",
        "dense_linear",
        "expert_linear",
        "quantized_linear",
    )
    assert all(u["is_pipelined"] for u in usages if u["kernel"] in multiplying)


def test_no_request_waits_for_the_compiler(usages):
    assert [usage for usage in usages if usage["while_serving"]] == []


def test_batch_invariant_kernels_multiply_alike_in_every_step(usages):
    invariant = [usage for usage in usages if not usage["constants"]["enable_fp_fusion"]]
    attention = [usage for usage in invariant if usage["kernel"] == "paged_attention"]
    assert len(attention) == 1, "decode and prefill must run the same machine code"
    small, large = (u["matrix_instructions"] for u in invariant if u["kernel"] == "dense_linear")
    assert small == large != []
