"""Experts that move while a replica steps. Most cases are failures that other engines have had."""

import itertools

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from engine.backends.info import V1_FEATURES, BackendInfo
from engine.config import EplbConfig
from engine.distributed.expert_shard import ExpertShard
from engine.errors import ConfigError
from engine.protocol.messages import Capacity, Counters
from engine.quantization.scheme import Activations
from tests.support import quantized
from tests.support.models import (
    engine_settings,
    in_block_fp8,
    in_mxfp4,
    random_prompt,
    write_checkpoint,
)
from tests.support.replicas import SteppedReplica, reshuffle, row
from tests.support.stepping import logits_at

CAPACITY = Capacity(32, 8, 4)
PROMPT = random_prompt(19, 0)
OFTEN = EplbConfig(window_size=2, step_interval=3, num_redundant_experts=2)


def decode(replica):
    """Feeds PROMPT a token at a time. Returns its logits, and the placements after each step."""
    idle, logits, placements = [[]] * (replica.groups - 1), [], []
    for at, token in enumerate(PROMPT):
        logits.append(replica.step([row([token], at)], *idle)[0])
        placements.append(replica.placements)
    return torch.cat(logits), placements


def alone(engine):
    return logits_at(engine, PROMPT, range(1, len(PROMPT) + 1))


def reported(replica):
    counters = [Counters() for _ in replica.experts]
    for experts, each in zip(replica.experts, counters, strict=True):
        experts.report(each)
    assert all(each == counters[0] for each in counters)
    return counters[0]


def with_policy(policy):
    return lambda runner: setattr(runner.loaded.experts.eplb, "policy", policy)


@pytest.fixture(scope="module")
def groupable(tmp_path_factory):
    sizes = quantized.SIZES_OF["qwen3_moe"] | {"mlp_only_layers": []}
    return write_checkpoint(tmp_path_factory.mktemp("groupable"), "qwen3_moe", **sizes)


@pytest.fixture
def engine(checkpoint):
    return engine_settings(checkpoint("deepseek_v3")[0], CAPACITY, capture_sizes=(2,))


def assert_moves_change_no_bit(engine, **options):
    replica = SteppedReplica(engine, 2, eplb=OFTEN, prepare=with_policy(reshuffle), **options)
    logits, _ = decode(replica)
    assert reported(replica).expert_rebalances >= 3
    assert logits.equal(alone(engine))
    return replica


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "gpt_oss", "nemotron_h"])
def test_logits_keep_their_bits_before_during_and_after_rebalances(checkpoint, family):
    assert_moves_change_no_bit(engine_settings(checkpoint(family)[0], CAPACITY, capture_sizes=(2,)))


@pytest.mark.parametrize(
    "options",
    [{"dtype": "bfloat16"}, {"quantization": "int4"}, {"quantization": "fp8"}],
    ids=str,
)
def test_so_they_do_with_weights_that_are_rounded_on_load(groupable, options):
    assert_moves_change_no_bit(engine_settings(groupable, CAPACITY, capture_sizes=(2,), **options))


@pytest.mark.parametrize(
    ("preset", "changes"), [("W8A8", {}), ("W4A16_ASYM", {"group_size": 32}), ("NVFP4A16", {})]
)
def test_scales_and_zero_points_move_with_their_codes(groupable, tmp_path, preset, changes):
    folder, _ = quantized.by_compressed_tensors(groupable, tmp_path, preset, **changes)
    engine = engine_settings(folder, CAPACITY, capture_sizes=(2,))
    scheme = engine.model.quantization.scheme("model.layers.0.mlp.experts.1.up_proj")
    assert scheme.activations == (Activations("int8") if preset == "W8A8" else None)
    assert_moves_change_no_bit(engine)


def test_gpt_oss_moves_its_mxfp4_experts_with_their_biases(checkpoint, tmp_path):
    folder, _ = in_mxfp4(checkpoint("gpt_oss")[0], tmp_path)
    assert_moves_change_no_bit(engine_settings(folder, CAPACITY, capture_sizes=(2,)))


def test_the_check_catches_scales_that_are_left_behind(groupable, monkeypatch):
    memory = ExpertShard._memory
    monkeypatch.setattr(ExpertShard, "_memory", lambda *at: memory(*at)[:1] + memory(*at)[2:])
    with pytest.raises(AssertionError, match="equal"):
        assert_moves_change_no_bit(engine_settings(groupable, CAPACITY, quantization="int8"))


def test_one_ranks_unquantised_experts_make_all_ranks_dequantise(groupable, tmp_path, caplog):
    folder, exact = in_block_fp8(groupable, tmp_path)
    stored, meant = (load_file(each / quantized.WEIGHTS) for each in (folder, exact))
    for name in [name for name in stored if "layers.0.mlp.experts.2." in name]:
        del stored[name]
        stored |= {name: meant[name]} if name in meant else {}
    mixed = quantized.with_tensors(folder, tmp_path / "mixed", stored)
    assert_moves_change_no_bit(engine_settings(mixed, CAPACITY))
    assert "layers.0.mlp.experts differ in their quantisation" in caplog.text


def test_a_graph_with_static_shapes_follows_the_placement(engine):
    def prepare(runner):
        runner.loaded.experts.pads_buckets, runner.loaded.experts.eplb.policy = True, reshuffle

    replica = SteppedReplica(engine, 2, eplb=OFTEN, prepare=prepare)
    assert decode(replica)[0].equal(alone(engine)) and reported(replica).expert_rebalances >= 3


def test_tp_ranks_keep_their_bits_too(engine):
    def logits(step_interval):
        eplb = EplbConfig(2, step_interval, 4)
        replica = SteppedReplica(engine, 2, 2, eplb, with_policy(reshuffle))
        return decode(replica)[0], reported(replica).expert_rebalances

    (still, none), (moved, some) = logits(1000), logits(3)
    assert still.equal(moved) and none == 0 and some >= 3


def test_no_step_waits_for_more_than_one_layer(engine):
    eplb = replace(OFTEN, step_interval=1)  # Each rebalance is due before the last has ended.
    _, placements = decode(SteppedReplica(engine, 2, eplb=eplb, prepare=with_policy(reshuffle)))
    moved = [
        [layer for layer in range(2) if before[layer] != after[layer]]
        for before, after in itertools.pairwise(placements[2:])
    ]
    assert all(len(layers) == 1 for layers in moved)
    assert all(one != following for one, following in itertools.pairwise(moved))


@pytest.mark.parametrize(
    ("policy", "warning"),
    [
        (lambda current, *_: current, None),
        (lambda current, *_: tuple(max(expert, 1) for expert in current[::-1]), "lacks expert 0"),
        (lambda current, *_: current[1:], "fills 13 slots of 14"),
    ],
    ids=["unchanged", "incomplete", "short"],
)
def test_an_unchanged_or_rejected_placement_moves_nothing_and_eplb_goes_on(
    engine, policy, warning, caplog
):
    replica = SteppedReplica(engine, 2, eplb=OFTEN, prepare=with_policy(policy))
    first = replica.placements
    logits, placements = decode(replica)
    assert logits.equal(alone(engine)) and placements[-1] == first
    assert reported(replica).expert_rebalances == 0
    assert warning in caplog.text if warning else "placement" not in caplog.text
    for experts in replica.experts:
        experts.eplb.policy = reshuffle
    assert decode(replica)[0].equal(logits) and reported(replica).expert_rebalances >= 3


def test_a_move_that_fails_ends_the_step_instead_of_eplb_alone(engine, monkeypatch):
    replica = SteppedReplica(engine, 2, eplb=OFTEN, prepare=with_policy(reshuffle))

    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ExpertShard, "_exchange", fail)
    with pytest.raises(torch.OutOfMemoryError):
        decode(replica)


@pytest.mark.parametrize("pads_buckets", [False, True])
def test_only_live_tokens_of_the_last_window_are_load(engine, pads_buckets):
    seen = []

    def prepare(runner):
        experts = runner.loaded.experts
        experts.pads_buckets = pads_buckets
        experts.eplb.policy = lambda current, loads, _: seen.append(loads) or current

    # The capture is a step too. So the window has the steps 5 to 7 below, of which one is idle.
    replica = SteppedReplica(replace(engine, capture_sizes=(3,)), 2, 2, EplbConfig(3, 8), prepare)
    for step in range(1, 11):
        replica.step([] if step in (6, 8, 9, 10) else [row([step], min(step, 6) - 1)], [])
    by_layer = seen[::4]
    assert [sum(loads) for loads in by_layer] == [2 * 3] * 2  # Each token chooses three experts.


@pytest.mark.parametrize("window_size", [4, 8])
def test_the_imbalance_is_reported_and_falls_and_eplb_follows_a_change_of_traffic(
    checkpoint, window_size
):
    engine = engine_settings(checkpoint("qwen3_moe")[0], CAPACITY)
    replica = SteppedReplica(engine, 4, eplb=EplbConfig(window_size, 4, 8))
    assert reported(replica).expert_load_imbalance is None

    def imbalances(token):
        readings = []
        for _ in range(26):
            replica.step(*[[row([token] * 12, samples=None)]] * 3, [])
            readings.append(reported(replica).expert_load_imbalance)
        return [each for each in readings if each], reported(replica).expert_rebalances

    (first, some), (second, more) = imbalances(1), imbalances(2)
    assert max(first) > 1.3 and first[-1] < 1.15
    assert max(second) > 1.2 and second[-1] < 1.15
    assert 0 < some < more


def test_a_backend_that_cannot_move_experts_is_refused(engine, monkeypatch):
    released = BackendInfo("", features=V1_FEATURES)
    monkeypatch.setattr("engine.models.divided_experts.backend_info", lambda _: released)
    with pytest.raises(ConfigError, match="enable_eplb: the backend cpu cannot move experts"):
        SteppedReplica(engine, 2, eplb=OFTEN)
