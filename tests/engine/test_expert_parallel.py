"""Divided experts, on replicas that are stepped by hand."""

import pytest
import torch
from msgspec.structs import replace
from torch.testing import assert_close

from engine.distributed.dispatch import ExactDispatcher, StaticDispatcher
from engine.models.divided_experts import dispatch_bytes
from engine.protocol.messages import Capacity
from tests.support.models import engine_settings, random_prompt
from tests.support.replicas import SteppedReplica, row
from tests.support.stepping import logits_at

CAPACITY = Capacity(32, 8, 4)
PROMPT, OTHER = random_prompt(14, 0), random_prompt(9, 1)


def pad_buckets(runner):
    """Takes the path of a GPU's graphs."""
    runner.loaded.experts.pads_buckets = True


def two_requests(replica):
    """Returns the logits after PROMPT's last three tokens, and after OTHER's last two."""
    first, _ = replica.step([row(PROMPT[:12])], [])
    second, other = replica.step([row(PROMPT[12:13], 12)], [row(OTHER[:8])])
    third, last = replica.step([row(PROMPT[13:], 13)], [row(OTHER[8:], 8)])
    return torch.cat([first, second, third, other, last])


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v3",
        "gemma4_text",
        "gpt_oss",
        "granitemoehybrid",
        "lfm2_moe",
        "minimax_m2",
        "mixtral",
        "nemotron_h",
        "qwen3_next",
    ],
)
def test_every_family_gives_the_bits_of_a_rank_that_holds_all_experts(checkpoint, family):
    engine = engine_settings(checkpoint(family)[0], CAPACITY, capture_sizes=(4,))
    alone = torch.cat([logits_at(engine, PROMPT, [12, 13, 14]), logits_at(engine, OTHER, [8, 9])])
    assert two_requests(SteppedReplica(engine, 2)).equal(alone)
    assert two_requests(SteppedReplica(engine, 2, prepare=pad_buckets)).equal(alone)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "nemotron_h"])
def test_tp_ranks_add_each_bias_scale_and_projection_once(checkpoint, family):
    folder, oracle = checkpoint(family)
    replica = SteppedReplica(engine_settings(folder, CAPACITY, capture_sizes=(3,)), 1, 2)
    logits = [*replica.step([row(PROMPT[:13])]), *replica.step([row(PROMPT[13:], 13)])]
    assert_close(torch.cat(logits), oracle.logits(PROMPT)[12:], atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_padded_slices_hold_each_token_once_where_tp_ranks_cannot_divide_them(
    checkpoint, backend, rows, monkeypatch
):
    folder, oracle = checkpoint("deepseek_v3")
    engine = engine_settings(folder, CAPACITY, backend=backend, capture_sizes=(3,))
    replica = SteppedReplica(engine, 2, 2, prepare=pad_buckets)
    prompts = [random_prompt(5, seed) for seed in range(rows)]
    replica.step([], [row(prompt[:4], 0, at) for at, prompt in enumerate(prompts, 1)])
    # The reference backend has no graphs, so it must not take the padded path.
    monkeypatch.delattr(ExactDispatcher if backend == "cpu" else StaticDispatcher, "dispatch")
    _, logits = replica.step([], [row(prompt[4:], 4, at) for at, prompt in enumerate(prompts, 1)])
    expected = torch.stack([oracle.logits(prompt)[-1] for prompt in prompts])
    assert_close(logits, expected, atol=2e-4, rtol=0)


def test_a_step_with_no_tokens_to_dispatch_still_serves_the_others(checkpoint):
    """A dummy step has none. Nor, in the last layer, has a chunk that ends inside its prompt."""
    engine = engine_settings(checkpoint("deepseek_v3")[0], CAPACITY, capture_sizes=(1,))
    replica = SteppedReplica(engine, 3)
    replica.step([], [], [])
    _, _, other = replica.step([row(PROMPT[:6], samples=None)], [], [row(OTHER)])
    replica.step([row(PROMPT[6:9], 6, samples=None)], [], [])
    logits, _, _ = replica.step([row(PROMPT[9:], 9)], [], [])
    assert logits.equal(logits_at(engine, PROMPT, [14]))
    assert other.equal(logits_at(engine, OTHER, [9]))


def test_tokens_that_all_choose_one_rank_take_rounds_within_the_planned_memory(checkpoint):
    engine = engine_settings(checkpoint("qwen3_moe")[0], CAPACITY)
    replica, prompt, deliveries = SteppedReplica(engine, 8), [7] * 32, []
    reserved = [each.buffers.size_bytes for each in replica.experts]
    layer = replica.experts[0].layers[0]
    compute = layer.compute
    layer.compute = lambda *arguments: deliveries.append(1) or compute(*arguments)
    logits = replica.step(*[[row(prompt)]] * 8)
    assert len(deliveries) > 1
    assert torch.cat(logits).equal(logits_at(engine, prompt, [32]).expand(8, -1))
    assert [each.buffers.size_bytes for each in replica.experts] == reserved
    assert reserved[0] < dispatch_bytes(replica.runners[0].settings) < 1.6 * reserved[0]


def test_groups_that_share_a_file_of_weights_keep_their_own_experts(checkpoint, tmp_path):
    engine = engine_settings(checkpoint("deepseek_v3")[0], CAPACITY)
    (shared := tmp_path / "weights").touch()
    replica = SteppedReplica(replace(engine, weights_file=str(shared)), 2)
    assert shared.stat().st_size
    assert replica.step([row(PROMPT)], [])[0].equal(logits_at(engine, PROMPT, [14]))


def test_a_worker_keeps_its_experts_for_the_longer_steps_of_another_role(checkpoint):
    folder, oracle = checkpoint("deepseek_v3")
    replica = SteppedReplica(engine_settings(folder, CAPACITY, max_num_batched_tokens=4), 1, 2)
    for runner in replica.runners:
        longer = replace(runner.settings, max_num_batched_tokens=32)
        runner.__init__(longer, loaded=runner.loaded)
    (logits,) = replica.step([row(PROMPT)])
    assert_close(logits, oracle.logits(PROMPT)[-1:], atol=2e-4, rtol=0)
