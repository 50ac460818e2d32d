"""Windows and recurrent states in the prefix cache, with drafts, and through a handoff."""

import asyncio
import itertools

import pytest

from engine.models.hf_config import describe_model
from engine.models.spec.cache import CacheSizes
from engine.protocol.messages import Capacity
from engine.scheduling.kv.checkpoints import last_checkpoint
from tests.decode.test_speculation import foresee
from tests.support.engine_client import connected_client, generate
from tests.support.models import engine_settings, random_prompt
from tests.support.ranks import workers_of
from tests.support.stepping import Stepper

BLOCK = 8
HYBRID, WINDOWED = "qwen3_next", "gemma2"


def stepper(checkpoint, architecture, rows=2, **options):
    return Stepper(
        engine_settings(checkpoint(architecture)[0], Capacity(200, BLOCK, rows), **options)
    )


def computed_for(engine, oracle, prompt, count=2):
    """Returns how many of the prompt's tokens were computed, and the answer."""
    before = engine.counters.prefill_tokens
    [answer] = engine.generate([(prompt, count)])
    assert answer == oracle.greedy(prompt, count)
    return engine.counters.prefill_tokens - before, answer


def test_the_last_checkpoint_has_all_that_each_group_needs():
    for cached in itertools.product([False, True], repeat=8):
        needs = [(3, cached[:4].__getitem__), (1, cached[4:].__getitem__)]
        whole = [n for n in range(1, 5) if all(cached[max(0, n - 3) : n]) and cached[3 + n]]
        assert last_checkpoint(4, needs) == max(whole, default=0)


@pytest.mark.parametrize("architecture", [HYBRID, "mamba2", WINDOWED])
def test_a_chats_next_turn_computes_its_new_tokens_and_less_than_a_block(checkpoint, architecture):
    engine, oracle = stepper(checkpoint, architecture), checkpoint(architecture)[1]
    prompt = random_prompt(99, 0)
    computed, answer = computed_for(engine, oracle, prompt, 30)
    assert computed == 99
    assert computed_for(engine, oracle, prompt + answer + [7] * 20)[0] == 20 + (99 + 30) % BLOCK
    # A template that drops the answer's reasoning also rewrites the end of the first prompt.
    assert computed_for(engine, oracle, prompt[:-5] + [9] * 20)[0] == 20 + (99 - 5) % BLOCK


@pytest.mark.parametrize("architecture", [HYBRID, WINDOWED])
def test_a_shared_system_prompt_is_kept_once_two_prompts_have_parted_there(
    checkpoint, architecture
):
    engine, oracle = stepper(checkpoint, architecture), checkpoint(architecture)[1]
    system = random_prompt(200, 0)
    computed = [computed_for(engine, oracle, system + random_prompt(300, i))[0] for i in range(3)]
    assert computed[0] == 500 and computed[1] > 400 and computed[2] == 300


def test_without_saved_states_nothing_is_cached(checkpoint):
    engine, prompt = stepper(checkpoint, HYBRID, max_state_checkpoints=0), random_prompt(40, 0)
    assert [computed_for(engine, checkpoint(HYBRID)[1], prompt)[0] for _ in "ab"] == [40, 40]


def test_a_windowed_layer_holds_no_more_blocks_as_the_context_grows(checkpoint):
    engine, held = stepper(checkpoint, WINDOWED, rows=1), []
    (windows,), record = engine.scheduler.kv.groups, engine.scheduler.record
    engine.scheduler.record = lambda result: record(result) or held.append(windows.pool.held)
    computed_for(engine, checkpoint(WINDOWED)[1], random_prompt(440, 0), 50)
    assert max(held) <= windows.lookback + 1 and windows.pool.size < 490 / BLOCK / 2


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        (HYBRID, {}),
        (HYBRID, {"async_scheduling": True}),
        ("mamba2", {"async_scheduling": True, "max_state_checkpoints": 3}),
        (WINDOWED, {"async_scheduling": True}),
    ],
)
def test_rejected_draft_tokens_are_taken_back(checkpoint, monkeypatch, architecture, options):
    requests = [(random_prompt(9 + 11 * i, "drafts"), 40) for i in range(2)]
    answers = [checkpoint(architecture)[1].greedy(*request) for request in requests]
    foresee(monkeypatch, [prompt for prompt, _ in requests], answers)
    sizes = {"speculative_tokens": 3, "capture_sizes": (1, 2, 4, 8)}
    engine = stepper(checkpoint, architecture, **sizes, **options)
    assert engine.generate(requests) == answers
    counters = engine.counters
    assert (
        0 < counters.spec_accepted_tokens < counters.spec_draft_tokens and not counters.eager_steps
    )


@pytest.mark.parametrize("architecture", [WINDOWED, "mistral"])
def test_only_the_window_is_handed_over(checkpoint, tmp_path, architecture):
    (folder, oracle), prompt = checkpoint(architecture), random_prompt(203, 0)

    # Decode has the next turn's prompt up to its last whole block, and the window there.
    next_turn = [*prompt, *oracle.greedy(prompt, 20), 1, 2]

    async def bytes_sent(client, prompt):
        before = workers[1][0].counters.transfer_bytes
        assert await generate(client, prompt, 20) == oracle.greedy(prompt, 20)
        return workers[1][0].counters.transfer_bytes - before

    async def ask():
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return [await bytes_sent(client, each) for each in (prompt, next_turn)]

    kv, windowed, window, _ = CacheSizes.of(describe_model(folder).cache_specs)
    with workers_of(folder, (1, 1), tmp_path) as workers:
        assert asyncio.run(ask()) == [203 * kv + (window - 1) * windowed, 9 * (kv + windowed)]


@pytest.mark.parametrize("architecture", [WINDOWED, HYBRID])
def test_a_resumed_answer_goes_through_the_handoff_to_the_same_tokens(
    checkpoint, tmp_path, architecture
):
    """Decode has no room for all the answers, so the router resumes one with its output so far."""
    folder, oracle = checkpoint(architecture)
    prompts = [random_prompt(110, seed) for seed in range(4)]

    async def ask(workers):
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return await asyncio.gather(*(generate(client, prompt, 50) for prompt in prompts))

    with workers_of(folder, (1, 1), tmp_path) as workers:
        assert asyncio.run(ask(workers)) == [oracle.greedy(prompt, 50) for prompt in prompts]
        counters = workers[1][0].counters
    assert counters.preemptions and not counters.prefill_tokens
