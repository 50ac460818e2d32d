"""Finding GPUs, sharing them out, and what fits on them."""

import json
import os
import re
import subprocess
import sys

import msgspec
import pytest
import safetensors.torch

from cluster.cli.plan_display import show_resources
from cluster.config.loader import load_config
from cluster.host.gpu_probe import Gpu, Gpus
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.node.gpu_memory import require_length
from cluster.planning.settings import StartupInfo, rank_settings
from cluster.ray_runtime import actors
from engine.backends import registry
from engine.backends.info import BackendInfo
from engine.backends.triton import availability
from engine.errors import ConfigError
from engine.runner.kv_sizing import cache_bytes
from gpucheck.shapes import QWEN3_8B
from kvtransfer.handoff.links import Links
from kvtransfer.transports import mooncake_setup
from tests.support.clusters import ROOT
from tests.support.models import byte_tokenizer

H100_MIB, L4_MIB = 81_079, 22_563


@pytest.fixture(autouse=True)
def not_interpreted(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3-8b")
    config = {
        "model_type": "qwen3",
        "torch_dtype": "bfloat16",
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
    }
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file({}, folder / "model.safetensors")
    byte_tokenizer().save_pretrained(folder)
    return folder


def machine(count, mebibytes=H100_MIB):
    gpus = tuple(Gpu(str(index), "H100", mebibytes << 20, (9, 0)) for index in range(count))
    found = Gpus(gpus, "") if count else Gpus()
    return Machine(tuple((cpu,) for cpu in range(8)), 16 << 30, lambda backend: found)


def resources(on, *overrides, file="2p1d-gpu.yaml"):
    overrides = ("prefill.replicas=2", *overrides)
    return plan_resources(load_config(str(ROOT / "deploy" / file), overrides), on)


def plan(model, on, *overrides):
    return plan_deployment(resources(on, f"model={model}", *overrides))


@pytest.mark.parametrize(
    ("count", "overrides", "shares"),
    [
        (1, [], "0:0.3333 0:0.3333 0:0.3333"),
        (2, [], "1:0.5 1:0.5 0:1"),
        (8, [], "0:1 1:1 2:1"),
        (1, ["decode.gpus=50%"], "0:0.25 0:0.25 0:0.5"),
        (1, ["prefill.gpus=0.29"], "0:0.29 0:0.29 0:0.42"),
        (1, ["prefill.gpus=1/3", "decode.gpus=1/3"], "0:0.3333 0:0.3333 0:0.3333"),
        (2, ["decode.replicas=2"], "0:0.5 0:0.5 1:0.5 1:0.5"),
        # In the workers' own order, both small shares would take one GPU and leave no room.
        (
            2,
            ["decode.replicas=2", "prefill.gpus=0.4", "decode.gpus=0.6"],
            "0:0.4 1:0.4 0:0.6 1:0.6",
        ),
        (2, ["prefill.replicas=0", "decode.replicas=2"], "0:1 1:1"),
        (1, ["prefill.replicas=0", "decode.replicas=2", "prefill.gpus=1"], "0:0.5 0:0.5"),
    ],
)
def test_gpus_are_shared_out(count, overrides, shares):
    gpus = [each.gpu for each in resources(machine(count), *overrides).assignments]
    assert " ".join(f"{each.gpu.id}:{each.share:g}" for each in gpus) == shares


def test_auto_takes_a_gpu_if_there_is_one_and_says_when_the_roles_share_it(capsys):
    shared, apart, none = (resources(machine(count), file="2p1d.yaml") for count in (1, 2, 0))
    show_resources(shared)
    assert "backend    triton (1 x H100, 79.2 GiB)" in capsys.readouterr().out
    assert "take turns on one GPU" in shared.warnings[0]
    assert (apart.backend, apart.warnings) == ("triton", [])
    assert (none.backend, none.on_gpu, none.warnings) == ("cpu", False, [])
    assert [each.gpu for each in resources(machine(1), "backend=cpu").assignments] == [None] * 3


@pytest.fixture
def plug_in(monkeypatch):
    """Installs a backend named `mine`, with these fields in its info."""

    def install(**fields):
        info = BackendInfo("mine:Backend", **fields)
        monkeypatch.setattr(registry, "_plug_in_info", {"mine": info}.__getitem__)

    return install


def test_a_plug_in_that_declares_a_gpu_is_given_one(plug_in, qwen3_8b):
    plug_in(device="cuda", is_async=True)
    workers = plan(qwen3_8b, machine(3), "backend=mine", "decode.gpus=1").workers
    assert [(w.assignment.gpu.gpu.id, w.gpu_share) for w in workers] == [(id, 1) for id in "012"]
    engine = workers[-1].engine_settings()
    assert (engine.backend, engine.async_scheduling) == ("mine", True)
    assert engine.kv_budget.gpu_share == 0.9
    with pytest.raises(ConfigError, match="mine needs a GPU, but there is no NVIDIA driver"):
        resources(machine(0), "backend=mine")
    plug_in(device="cpu")
    assert not resources(machine(3), "backend=mine").on_gpu


def test_a_backend_that_lacks_a_models_layers_is_refused(plug_in, checkpoint):
    plug_in(features=frozenset({"moe"}))
    with pytest.raises(ConfigError, match="mine cannot run mamba2, which needs ssm layers"):
        plan(checkpoint("mamba2")[0], machine(0), "backend=mine", "max_model_len=512")


def test_a_gpu_that_takes_one_process_is_not_shared():
    gpu = Gpu("0", "H100", 80 << 30, (9, 0), is_exclusive=True)
    exclusive = Machine(((0,), (1,)), 8 << 30, lambda backend: Gpus((gpu,), ""))
    with pytest.raises(ConfigError, match="GPU 0 takes one process at a time"):
        resources(exclusive)
    assert resources(exclusive, "prefill.replicas=0").assignments[0].gpu.gpu == gpu


def test_a_gpu_that_cannot_be_used_is_not_passed_over_in_silence():
    faulty = Machine(
        ((0,), (1,)), 8 << 30, lambda backend: Gpus((), "torch lacks CUDA", is_fault=True)
    )
    assert resources(faulty, file="2p1d.yaml").warnings == [
        "backend: running on the CPU, because torch lacks CUDA"
    ]


@pytest.mark.parametrize(
    ("count", "overrides", "message"),
    [
        (0, [], "triton needs a GPU, but there is no NVIDIA driver.*`backend: cpu`"),
        (0, ["backend=auto", "decode.gpus=1"], "decode.gpus: no GPU can be used"),
        (1, ["backend=cpu", "prefill.gpus=0.5"], "prefill.gpus: the `cpu` backend takes no GPUs"),
        (2, ["prefill.gpus=1"], r"prefill.gpus: .*2 prefill with 1 each.* 2 GPUs"),
        (2, ["prefill.gpus=0.6", "decode.gpus=0.6"], "do not fit on this machine's 2 GPUs"),
        (1, ["decode.gpus=1"], "decode.gpus: .* do not fit on this machine's 1 GPU,"),
        (4, ["decode.gpus=2"], "decode.gpus: expected auto, or a share of one GPU"),
        (1, ["decode.gpus=0"], "above 0"),
        (1, ["decode.gpu_memory_utilization=90"], "up to 1, such as 0.5, but found '90'"),
        (1, ["decode.env.CUDA_VISIBLE_DEVICES=0"], "Ray sets each worker's"),
    ],
)
def test_what_cannot_be_placed_is_refused(count, overrides, message):
    with pytest.raises(ConfigError, match=message):
        resources(machine(count), *overrides)


def test_rdma_to_a_gpu_needs_mooncakes_cuda_build(monkeypatch, tmp_path):
    monkeypatch.setattr(mooncake_setup, "missing_reason", lambda: None)
    monkeypatch.setattr(mooncake_setup, "rdma_problem", lambda named: None)
    installed = tmp_path / "mooncake_transfer_engine_non_cuda-0.3.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: mooncake-transfer-engine-non-cuda")
    monkeypatch.syspath_prepend(tmp_path)
    rdma = ["kv_transfer.transport=mooncake", "kv_transfer.protocol=rdma"]
    with pytest.raises(ConfigError, match="built without CUDA"):
        resources(machine(1), *rdma)
    assert resources(machine(1), *rdma, "backend=cpu").transport == "mooncake"


@pytest.mark.parametrize(("count", "mebibytes"), [(1, H100_MIB), (3, L4_MIB)])
def test_the_shipped_file_fits_the_gpus_that_it_names(qwen3_8b, count, mebibytes):
    workers = plan(qwen3_8b, machine(count, mebibytes)).workers
    assert workers[0].spec.model.weight_bytes == QWEN3_8B.weight_bytes
    for worker in workers:
        taken = (
            cache_bytes(worker.engine_settings(), worker.capacity.blocks) + QWEN3_8B.weight_bytes
        )
        taken += worker.spec.frame_memory().device_bytes
        budget = 0.9 * count / 3 * (mebibytes << 20)
        assert budget - (2 << 30) < taken < budget - (1 << 30)
        assert worker.spec.async_scheduling


@pytest.mark.parametrize(
    ("gpus", "keys", "frame_mib", "step_tokens"),
    [
        ((3, H100_MIB), [], 128, 8192),
        ((3, H100_MIB), ["prefill.max_num_batched_tokens=512"], 128, 512),
        ((3, L4_MIB), [], 16, 4096),
    ],
)
def test_frames_and_prefill_steps_grow_with_the_room_on_the_gpu(
    qwen3_8b, gpus, keys, frame_mib, step_tokens
):
    deployment = plan(qwen3_8b, machine(*gpus), *keys)
    [prefill] = rank_settings(deployment, deployment.workers[0], StartupInfo(""), "")
    assert Links.of(prefill).frame_bytes == {"ipc": frame_mib << 20}
    assert prefill.engine.max_num_batched_tokens == step_tokens


def test_a_length_that_cannot_fit_is_refused_with_the_largest_that_can(qwen3_8b):
    def planned(length):
        return plan(qwen3_8b, machine(1), "prefill.gpus=0.27", f"max_model_len={length}")

    with pytest.raises(ConfigError, match=r"40960 tokens do not fit .* prefill-0") as refusal:
        planned(40_960)
    largest = int(re.search(r"`max_model_len: (\d+)`", str(refusal.value))[1])
    workers = planned(largest).workers
    assert (workers[0].spec.slots_bytes, workers[0].spec.max_num_batched_tokens) == (0, 4096)
    with pytest.raises(ConfigError, match=f"`max_model_len: {largest}`"):
        planned(largest + 1)
    # The same goes for what the workers then measure.
    measured = {"prefill-0": largest, "prefill-1": 3200, "decode-0": 1600}
    with pytest.raises(ConfigError, match=r"decode-0's GPU .* `max_model_len: 1600`"):
        require_length(measured, {worker.engine_id: worker.spec for worker in workers})


def test_weights_that_do_not_fit_a_share_are_refused(qwen3_8b):
    with pytest.raises(ConfigError, match=r"prefill-0 has 6.6 GiB .* 15.3 GiB of it for weights"):
        plan(qwen3_8b, machine(1, L4_MIB))


def test_a_given_pool_size_replaces_the_measured_one(qwen3_8b):
    decode = plan(qwen3_8b, machine(1), "decode.kv_cache_memory_bytes=2304MiB").workers[-1]
    assert (decode.capacity.tokens, decode.kv_budget) == (16_384, None)
    with pytest.raises(ConfigError, match=r"kv_cache_memory_bytes: .* room for \d+MiB at most"):
        plan(qwen3_8b, machine(1), "decode.kv_cache_memory_bytes=20GiB")


PROBE = """
import msgspec
from cluster.host.gpu_probe import find_gpus
print(msgspec.json.encode(find_gpus("triton")).decode())
"""


@pytest.fixture
def found(stub_driver, tmp_path):
    """What `find_gpus` makes of a driver, an environment and a torch built for some CUDA.

    It runs in a process of its own, since a process never unloads its driver.
    """
    for name in ("torch", "torch-2.dist-info"):
        (tmp_path / name).mkdir()
    (tmp_path / "torch-2.dist-info/METADATA").write_text("Name: torch\nVersion: 2")

    def find(cuda="12.8", **variables):
        (tmp_path / "torch/version.py").write_text(f"cuda: str | None = {cuda!r}")
        environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        environment |= {"LD_LIBRARY_PATH": str(stub_driver), "STUB_CARDS": "2 81079 90"}
        environment |= {"PYTHONPATH": f"{tmp_path}:{ROOT}"} | variables
        printed = subprocess.check_output([sys.executable, "-c", PROBE], env=environment)
        return msgspec.json.decode(printed, type=Gpus)

    return find


def test_gpus_are_named_as_the_workers_will_see_them(found):
    assert found().usable == tuple(Gpu(id, "Stub 90", 81_079 << 20, (9, 0)) for id in "01")
    assert [gpu.id for gpu in found(CUDA_VISIBLE_DEVICES="GPU-8f, 3").usable] == ["GPU-8f", "3"]
    three = found(STUB_CARDS="3 81079 90", CUDA_VISIBLE_DEVICES="0,1,2").usable
    assert [gpu.is_exclusive for gpu in three] == [False, False, True]


@pytest.mark.parametrize(
    ("conditions", "message", "is_fault"),
    [
        ({"STUB_CARDS": "0 0 0"}, "finds no GPU", False),
        ({"STUB_CARDS": "0 0 0", "CUDA_VISIBLE_DEVICES": ""}, "DEVICES='' names no GPU", False),
        ({"STUB_CARDS": "1 15360 75"}, "compute capability 7.5", True),
        ({"STUB_INIT": "803"}, "cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", True),
        ({"STUB_INIT": "12345"}, "the NVIDIA driver fails (12345", True),
        ({"cuda": None}, "built without CUDA", True),
        ({"cuda": "13.0"}, "built for CUDA 13.0, but the driver runs only CUDA 12", True),
        ({"PATH": "", "CC": ""}, "needs a C compiler", True),
    ],
)
def test_why_no_gpu_can_be_used(found, conditions, message, is_fault):
    gpus = found(**conditions)
    assert (gpus.usable, gpus.is_fault) == ((), is_fault)
    assert message in gpus.reason


@pytest.mark.parametrize("value", ["1", "0", "true", "ON", "y", "Yes", "no", "2", ""])
def test_we_read_the_interpreters_variable_as_triton_does(value, monkeypatch):
    from triton import knobs

    monkeypatch.setenv("TRITON_INTERPRET", value)
    assert availability.is_interpreted() == knobs.runtime.interpret


def test_each_rank_takes_a_whole_gpu_and_plans_for_its_own_shard(qwen3_8b):
    ranked = [f"model={qwen3_8b}", "decode.tensor_parallel_size=2"]
    planned = resources(machine(3), *ranked)
    assert [each.gpu.share for each in planned.assignments] == [0.5, 0.5, 1]
    halves = plan_deployment(planned).workers[-1].capacity.tokens
    whole = plan(qwen3_8b, machine(3)).workers[-1].capacity.tokens
    assert 2 * whole < halves < 2.3 * whole
    with pytest.raises(
        ConfigError, match=r"decode\.tensor_parallel_size: each rank takes a whole GPU"
    ):
        resources(machine(2), *ranked)
    with pytest.raises(ConfigError, match=r"decode\.gpus: with tensor_parallel_size"):
        resources(machine(4), *ranked, "decode.gpus=0.5")


def test_states_come_out_of_the_gpu_before_the_pool(checkpoint):
    def decode(architecture, rows):
        given = [
            f"model={checkpoint(architecture)[0]}",
            "max_model_len=512",
            f"decode.max_num_seqs={rows}",
        ]
        return plan_deployment(resources(machine(3, 2400), *given)).workers[-1].engine_settings()

    few, many = decode("qwen3_next", 1), decode("qwen3_next", 2048)
    lost_bytes = (few.capacity.tokens - many.capacity.tokens) * few.model.kv_token_bytes
    assert lost_bytes > 2047 * few.model.state_bytes
    assert decode("mamba2", 128).capacity.tokens >= 128 * 512


def test_a_rank_sees_its_own_gpu_first_and_then_its_peers(monkeypatch):
    monkeypatch.setattr(actors, "start_logging", lambda *_, **__: None)
    for peers, visible in (((), "3"), (("5", "3", "GPU-8f"), "3,5,GPU-8f")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")  # Ray sets this for each actor.
        actor = actors.ServiceActor("decode", None, {}, peers)
        assert (actor.identify()[1], os.environ["CUDA_VISIBLE_DEVICES"]) == ("3", visible)
