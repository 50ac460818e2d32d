"""Data-parallel attention with divided experts, through a real handoff in float32."""

import time

import pytest

from decode.speculation.suffix import SuffixDrafter
from engine.config import EplbConfig
from tests.support.clusters import eventually
from tests.support.models import Oracle, in_block_fp8, random_prompt
from tests.support.replicas import counters, deployed

PROMPTS = [random_prompt(size, 0) for size in (70, 5, 33, 1, 18, 41)]
TOKENS = 6


@pytest.fixture
def model(request, checkpoint, tmp_path):
    family, _, format = request.param.partition(" ")
    folder, oracle = checkpoint(family)
    if not format:
        return folder, oracle
    folder, exact = in_block_fp8(folder, tmp_path)
    return folder, Oracle(exact)


def greedy(oracle, prompts, count=TOKENS):
    return [oracle.greedy(prompt, count) for prompt in prompts]


@pytest.mark.parametrize("model", ["deepseek_v3", "qwen3_moe fp8"], indirect=True)
def test_dp_2_tp_2_prefill_and_dp_4_decode_give_transformers_tokens(model, tmp_path):
    folder, oracle = model
    with deployed(folder, tmp_path, (2, 2), (4, 1)) as cluster:
        assert cluster.generate(PROMPTS, TOKENS) == greedy(oracle, PROMPTS)
    assert all(each.prefill_tokens > 4 for each in counters(cluster.prefill))  # Canaries are 4.
    for each in counters(cluster.decode):
        assert each.graph_steps >= TOKENS - 1
        assert not (each.prefill_tokens or each.eager_steps)


@pytest.mark.parametrize("model", ["deepseek_v3", "qwen3_moe"], indirect=True)
def test_tp_alone_divides_the_experts(model, tmp_path):
    folder, oracle = model
    with deployed(folder, tmp_path, (1, 4), (1, 2), async_scheduling=True) as cluster:
        assert cluster.generate(PROMPTS, TOKENS) == greedy(oracle, PROMPTS)
    assert [len(worker.loaded_model.experts.layers) for worker in cluster.decode] == [2, 2]
    (decode,) = counters(cluster.decode)
    assert decode.graph_steps and not (decode.prefill_tokens or decode.dummy_steps)


def test_one_busy_group_wakes_the_idle_ones_and_then_all_rest(checkpoint, tmp_path):
    folder, oracle = checkpoint("deepseek_v3")
    with deployed(folder, tmp_path, (1, 2), (4, 1)) as cluster:

        def steps_at_rest():
            time.sleep(0.15)
            groups = counters(cluster.decode)
            eventually(lambda: len({each.graph_steps + each.dummy_steps for each in groups}) == 1)
            return sum(g.graph_steps for g in groups), sum(g.dummy_steps for g in groups)

        for prompt in PROMPTS[1:3]:
            own, dummy = steps_at_rest()
            assert cluster.generate([prompt], TOKENS) == greedy(oracle, [prompt])
            steps = TOKENS - 1  # The first token is prefill's.
            assert steps_at_rest() == (own + steps, dummy + 3 * steps)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_drafts_run_up_to_max_model_len_beside_plain_and_idle_groups(
    checkpoint, tmp_path, async_scheduling, monkeypatch
):
    folder, oracle = checkpoint("qwen3_moe")
    prompts = long, _ = [random_prompt(36, 0), random_prompt(7, 0)]
    expected = greedy(oracle, prompts, 12)

    def propose(drafter, count):
        """Knows the long request's answer, and would go on past its end."""
        known = len(drafter._tokens)
        draft = [*long, *expected[0], *[0] * count][known : known + count]
        return (draft, [0.95] * count) if known >= len(long) else ([], [])

    monkeypatch.setattr(SuffixDrafter, "propose", propose)
    monkeypatch.setattr(SuffixDrafter, "chance", 0.95)
    options = {"max_model_len": 48, "speculative_tokens": 3, "async_scheduling": async_scheduling}
    with deployed(folder, tmp_path, (1, 2), (4, 1), **options) as cluster:
        assert cluster.generate(prompts, 12) == expected
    assert sum(each.spec_accepted_tokens for each in counters(cluster.decode)) >= 6
    assert not any(each.eager_steps for each in counters(cluster.decode))


@pytest.mark.parametrize("model", ["deepseek_v3 fp8", "gpt_oss"], indirect=True)
def test_tokens_are_the_same_before_during_and_after_rebalances(model, tmp_path):
    folder, oracle = model
    redundant = 6 if "gpt_oss" in folder.name else 4
    eplb = EplbConfig(window_size=3, step_interval=3, num_redundant_experts=redundant)
    with deployed(folder, tmp_path, (2, 2), (4, 1), eplb) as cluster:
        for prompts in (PROMPTS[:3], PROMPTS[3:]):
            assert cluster.generate(prompts, TOKENS) == greedy(oracle, prompts)
        groups = counters(cluster.prefill) + counters(cluster.decode)
        eventually(lambda: all(each.expert_rebalances for each in groups))
    assert all(1 <= each.expert_load_imbalance <= 4 for each in groups)
