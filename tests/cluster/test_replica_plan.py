"""Plans with data-parallel attention and divided experts, up to the size of DeepSeek's 2P1D."""

import json
import re
import shutil
from pathlib import Path

import pytest

from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.placement import Placement
from cluster.planning.role_summary import summarize
from cluster.planning.roles import switch_obstacle
from engine.config import EplbConfig
from engine.errors import ConfigError
from tests.support.clusters import ROOT, free_ports

HERE = Path(__file__).parent
MACHINE = Machine(tuple((cpu,) for cpu in range(8)), 32 << 30)
DEEPSEEK_V3 = json.loads((HERE / "deepseek-v3.json").read_text())
IN_FP8 = {key: DEEPSEEK_V3[key] for key in ("torch_dtype", "quantization_config")}
DEEPSEEK_V32 = DEEPSEEK_V3 | {"model_type": "deepseek_v32", "num_nextn_predict_layers": 1}
DEEPSEEK_V32 |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
GLM_5 = IN_FP8 | {"model_type": "glm_moe_dsa", "vocab_size": 154_880, "hidden_size": 6144}
GLM_5 |= {"num_hidden_layers": 78, "num_attention_heads": 64, "intermediate_size": 12_288}
GLM_5 |= {"n_routed_experts": 256, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
GLM_5 |= {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
GLM_5 |= {"max_position_embeddings": 202_752, "num_nextn_predict_layers": 1}
QWEN3_235B = IN_FP8 | {"model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 4096}
QWEN3_235B |= {"num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4}
QWEN3_235B |= {"head_dim": 128, "intermediate_size": 12_288, "max_position_embeddings": 40_960}
QWEN3_235B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
H100_HOSTS = "--gpus-per-host", "8", "--gpu-memory", "80GiB"


def plan(folder, *overrides):
    config = load_config(str(folder), ["max_model_len=512", *overrides])
    return plan_deployment(plan_resources(config, MACHINE))


def decode_summary(planned):
    return summarize(planned, Placement.of(planned), "decode")


def json_in(shown):
    return json.JSONDecoder().raw_decode(shown)[0]


@pytest.fixture
def check_tutorial(command, tmp_path):
    shutil.copy(HERE / "deepseek-v3.json", tmp_path / "config.json")
    file = str(HERE / "deepseek-2p1d.yaml")
    return lambda *options: command("check", file, "--set", f"model={tmp_path}", *options)


def test_the_tutorials_file_fits_eight_hosts(check_tutorial):
    status, shown = check_tutorial(*H100_HOSTS, "--json")
    assert not status, shown
    prefill, decode = json_in(shown)["roles"].values()
    expert_bytes = 58 * 3 * 7168 * 2048  # That is one expert in each layer, at a byte a weight.
    # The rest is attention, the tables and the MTP layer, most of which a group's ranks divide.
    for role, experts, most_gib, share in ((prefill, 16, 7, 0.9), (decode, 8, 32, 0.94)):
        assert (role["ranks"], role["hosts"]) == (32, 4)
        rest_bytes = role["weight_bytes_per_rank"] - experts * expert_bytes
        assert 0 < rest_bytes < most_gib << 30
        assert share - 0.01 < role["device_bytes_per_rank"] / (80 << 30) <= share
        assert role["cache_tokens_per_replica"] > role["data_parallel_size"] * 40_000


def test_the_plan_shows_every_port_and_keeps_mooncake_from_those_it_ignores(check_tutorial):
    _, shown = check_tutorial(*H100_HOSTS)
    for fact in (
        r"prefill-1 +host 3 +0-7 +36000-36099 +36000-36007 +26009-26099 +36008",
        r"decode-0 +host 8 +24-31 +36200-36299 +36200-36207 +26208-26299 *\n",
        "no worker changes its role, because prefill's attention groups start and stop together",
        "fits on 8 hosts with 8 GPUs of 80 GiB",
        "add `ray.host` or `ray.address`",
    ):
        assert re.search(fact, shown), shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpu-memory", "40GiB", "--json"], "prefill-0 has 36 GiB of its GPU"),
        (["--gpus-per-host=8", "--set=decode.enable_expert_parallel=false"], "decode-0 has 75"),
        (["--gpu-memory", "large"], "--gpu-memory: expected a size"),
        (["--gpus-per-host=8", "--set=backend=cpu"], "`cpu` takes no GPUs"),
    ],
)
def test_what_does_not_fit_has_status_2(check_tutorial, options, message):
    status, shown = check_tutorial(*options)
    assert status == 2 and message in shown, shown


@pytest.mark.parametrize(
    ("name", "config", "hosts"),
    [
        ("deepseek-v3.1", DEEPSEEK_V3, 8),
        ("deepseek-v3.2", DEEPSEEK_V32, 8),
        ("glm-5", GLM_5, 8),
        ("qwen3-235b", QWEN3_235B, 4),
    ],
)
def test_the_shipped_examples_fit_the_hosts_that_they_name(command, tmp_path, name, config, hosts):
    (tmp_path / "config.json").write_text(json.dumps(config))
    file = ROOT / f"deploy/{name}-2p1d.yaml"
    status, shown = command("check", str(file), f"--set=model={tmp_path}", *H100_HOSTS, "--json")
    assert not status, shown
    assert json_in(shown)["hosts"] == hosts and "never run" in file.read_text()


@pytest.mark.parametrize(
    ("options", "hosts"),
    [
        ([], 1),
        (["--set=ray.address=auto"], None),
        (["--gpus-per-host=1"], 1),  # The workers share the GPU, as they would on one host.
        (["--gpus-per-host=1", "--set=ray.address=auto"], 2),
        (["--gpus-per-host=2", "--set=tensor_parallel_size=4"], 4),
    ],
)
def test_the_hosts_are_counted_where_they_are_known(command, tiny, options, hosts):
    base = free_ports()
    ports = {"router.port": base, "prefill.kv_port": f"{base + 1}-{base + 49}"}
    ports["decode.kv_port"] = f"{base + 50}-{base + 99}"
    keys = [f"--set={key}={value}" for key, value in ports.items()]
    status, shown = command("check", str(tiny), *keys, *options, "--json")
    assert not status and json_in(shown)["hosts"] == hosts, shown


def test_with_latents_four_groups_cache_four_times_the_tokens_of_four_ranks_in_one(checkpoint):
    keys = checkpoint("deepseek_v3")[0], "decode.kv_cache_memory_bytes=12MiB"
    groups, one = (plan(*keys, f"decode.{kind}_parallel_size=4") for kind in ("data", "tensor"))
    assert groups.workers[-1].capacity == one.workers[-1].capacity
    tokens = [decode_summary(each).cache_tokens_per_replica for each in (groups, one)]
    assert tokens == [4 * 16_384, 16_384]  # A token has 64 values in each of 3 layers.


def test_groups_have_cores_of_their_own_and_share_weights_unless_they_divide_experts(checkpoint):
    keys = checkpoint("qwen3_moe")[0], "decode.data_parallel_size=4", "decode.threads=1"
    whole = plan(*keys)
    balanced = "decode.enable_eplb=true", "decode.eplb_config.num_redundant_experts=4"
    divided = plan(*keys, "decode.enable_expert_parallel=true", *balanced)
    (prefill, decode), ranks = whole.workers, range(4)
    assert (decode.assignment.cpu.cpus, decode.engine_settings(3).threads) == ((4, 5, 6, 7), 1)
    assert {decode.spec.weights_name(rank) for rank in ranks} == {prefill.spec.weights_name(0)}
    assert not decode.engine_settings().replica.divides_experts

    part = divided.workers[-1]
    assert {part.spec.weights_name(rank) for rank in ranks} == {None}
    replica = part.engine_settings(3).replica
    assert (replica.group, replica.is_in_lockstep) == (3, True)
    assert replica.eplb == EplbConfig(num_redundant_experts=4)
    weights = [decode_summary(each).weight_bytes_per_rank for each in (whole, divided)]
    assert weights[0] - weights[1] == (8 - 3) * 2 * 3 * 96 * 24 * 4
    assert divided.memory_bytes > whole.memory_bytes + 3 * weights[1]


def test_roles_that_divide_experts_never_switch():
    config = load_config("a/b", ["tensor_parallel_size=2", "enable_expert_parallel=true"])
    assert "divide the experts" in switch_obstacle(config)


def test_a_drafter_under_prefill_alone_gets_a_warning(tiny):
    block = "speculative_config.method=suffix"
    assert "it is ignored" in plan(tiny, f"prefill.{block}").resources.warnings[0]
    assert plan(tiny, f"prefill.{block}", f"decode.{block}").resources.warnings == []


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        (
            "qwen3_moe",
            "data_parallel_size: 2, enable_eplb: true",
            "enable_eplb: .* it needs `enable_expert_parallel: true`",
        ),
        (
            "qwen3_moe",
            "enable_expert_parallel: true, enable_eplb: true",
            "enable_eplb: a replica of one rank has nothing",
        ),
        (
            "qwen3_moe",
            "eplb_config: {num_redundant_experts: 2}",
            "eplb_config.* `enable_eplb: true`",
        ),
        ("qwen3_moe", "data_parallel_size: 2, gpus: 0.5", "gpus: with data_parallel_size"),
        ("llama", "enable_expert_parallel: true", "enable_expert_parallel: .* has no experts"),
        (
            "qwen3_moe",
            "data_parallel_size: 3, enable_expert_parallel: true",
            "enable_expert_parallel: 3 ranks cannot divide 8 experts",
        ),
    ],
)
def test_keys_that_cannot_work_together_are_refused(checkpoint, architecture, keys, message):
    with pytest.raises(ConfigError, match=rf"^decode\.{message}"):
        plan(checkpoint(architecture)[0], f"decode={{{keys}}}")


def test_transformers_modules_cannot_divide_experts(checkpoint):
    keys = "model_impl=transformers", "decode={data_parallel_size: 2, enable_expert_parallel: true}"
    with pytest.raises(ConfigError, match=r"^decode\.enable_expert_parallel: .* on transformers"):
        plan(checkpoint("qwen3_moe")[0], *keys)


def test_groups_are_not_sized_by_simulation(command, tiny):
    workload = "--rate=1", "--prompt-tokens=9", "--output-tokens=9"
    status, shown = command("plan", str(tiny), "--set=decode.data_parallel_size=2", *workload)
    assert status == 2 and "decode.data_parallel_size: step costs" in shown, shown


@pytest.mark.parametrize(
    ("architecture", "fact"),
    [
        ("gemma2", r"512 bytes a token, and 1 KiB for each of a sequence's last \d+ tokens"),
        ("qwen3_next", "of state a sequence, with 64 or 256 saved states a worker for prefix"),
    ],
)
def test_the_cache_line_describes_windows_and_saved_states(command, checkpoint, architecture, fact):
    _, shown = command("check", str(checkpoint(architecture)[0]), "--set=ray.address=auto")
    assert re.search(fact, shown), shown
