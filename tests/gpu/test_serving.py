"""A whole cluster with `backend: triton`, interpreted, and `make gpu-check` as a rehearsal."""

import json
import os
import subprocess
import sys

from engine.protocol.messages import Capacity
from tests.support import needs
from tests.support.clusters import ROOT, Cluster
from tests.support.models import Oracle, engine_settings, random_prompt, write_checkpoint
from tests.support.stepping import Stepper

SMALL = {
    "max_model_len": 128,
    "poison_free_blocks": True,
    "prefill.max_num_batched_tokens": 16,
    "prefill.max_num_seqs": 2,
    "decode.max_num_batched_tokens": 16,
    "decode.max_num_seqs": 4,
    "decode.block_size": 8,
    "kv_transfer.transport": "mooncake",
    "kv_transfer.timeout_s": 300,  # An interpreted kernel takes seconds, which looks like a stall.
    "router.local_prefill_steps": 0,  # Or timing would decide whether a warm prompt is handed off.
}


def test_the_shipped_gpu_file_on_gpus_that_ray_shares_out(stub_driver, tmp_path):
    """Over Mooncake. The rehearsal below hands off over IPC."""
    needs.mooncake()
    folder = write_checkpoint(tmp_path / "qwen3", "qwen3", num_hidden_layers=2)
    # What is left of these GPUs after the allowances holds some thousands of tokens.
    gpus = {"STUB_CARDS": "2 2800 90", "CUDA_VISIBLE_DEVICES": "5,3"}
    settings = SMALL | {"model": folder, "decode.gpu_memory_utilization": 0.45}
    settings["prefill.replicas"] = 2
    environment = gpus | {"LD_LIBRARY_PATH": str(stub_driver)}
    oracle = Oracle(folder)
    requests = [(random_prompt(size, 0), 6 - i) for i, size in enumerate([33, 1, 16, 17])]
    seeded, sampling = (
        [([7, 8, 9], 3)],
        {"temperature": 2, "top_k": 30, "top_p": 0.9, "seed": 11, "presence_penalty": -2},
    )
    on_the_cpu = Stepper(engine_settings(folder, Capacity(8, 16, 2))).generate(seeded, **sampling)
    with Cluster(
        tmp_path, ROOT / "deploy/2p1d-gpu.yaml", settings, env=environment
    ).up() as cluster:
        status = cluster.status()
        assert status["backend"] == "triton"
        assert [(w["gpu"], w["gpu_share"]) for w in status["workers"]] == [
            ("3", 0.5),
            ("3", 0.5),
            ("5", 1),
        ]
        for _ in ("cold", "warm"):
            assert cluster.tokens_at_once(requests) == [oracle.greedy(*r) for r in requests]
        assert cluster.tokens_at_once(seeded, **sampling) == on_the_cpu
        assert "TRITON_INTERPRET is set" in cluster.started.stderr
        assert cluster.settled("kvbaton_prefix_hit_tokens_total", role="decode") > 0
        assert cluster.metric("kvbaton_kv_transfer_failures_total") == 0
        assert cluster.metric("kvbaton_prefill_tokens_total", role="decode") == 0
        assert cluster.metric("kvbaton_decode_steps_total", mode="graph") > 0
        assert cluster.metric("kvbaton_decode_steps_total", mode="eager") == 0


def gpu_check(*arguments, **environment):
    command = ["make", "gpu-check", f"BIN={os.path.dirname(sys.executable)}"]
    command += [f"PYTHON={sys.executable}", f"ARGS={' '.join(arguments)}"]
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run(command, **options)


def test_a_rehearsal_runs_every_part_of_the_gpu_check_without_ray(tmp_path):
    for name in ("ray", "transformers", "mooncake", "yaml", "llguidance"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not on the machine with the GPU')")
    result = gpu_check("--rehearse", f"--json={tmp_path}/out.json", PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["rehearsal"] and report["passed"]
    assert report["parts"]["kernels float32"]["cases"] > 0
    assert "SKIPPED" in result.stdout and "tune" not in report["parts"]
    assert report["parts"]["invariance"]["cases"] > 0
    assert "transformers cannot be imported" in report["parts"]["tokens 1/4"]["skipped"]
    assert all(each["sdpa_kernels"] for each in report["parts"]["sdpa-speed"]["attention"].values())
    assert report["parts"]["handoff"]["pool_tokens"] > max(
        report["parts"]["handoff"]["prompt_tokens"]
    )
    assert set(report["parts"]["graphs"]["distance_from_eager_by_rows"]) == {"1", "2", "3"}
    assert list(report["parts"]["families"]["models"]) == ["mamba2", "quantised mamba2"]
    assert min(target["measured"] for target in report["parts"]["speed"]["targets"]) > 0
    assert "at least" not in result.stdout


def test_without_a_gpu_the_gpu_check_fails_and_keeps_an_earlier_result(tmp_path):
    (tmp_path / "out.json").write_text("earlier")
    result = gpu_check(f"--json={tmp_path}/out.json")
    assert result.returncode != 0
    assert "needs a GPU" in result.stdout
    assert (tmp_path / "out.json").read_text() == "earlier"
