"""Prefill computes a drafter's KV and hands it over, so decode drafts as a lone worker would."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from decode.speculation.model_drafter import Acceptance
from decode.speculation.planner import DecodeDraftPlanner
from engine.protocol.messages import Capacity
from tests.kvtransfer.test_kv_store import pool  # noqa: F401
from tests.support import replicas
from tests.support.clusters import eventually
from tests.support.drafters import patterned_text, with_method
from tests.support.engine_client import connected_client, generate
from tests.support.models import engine_settings
from tests.support.ranks import workers_of
from tests.support.stepping import Stepper

pytestmark = pytest.mark.usefixtures("drafts_always")
# One token, one chunk, and several. The last finds the one before it in both prefix caches.
PROMPTS = [
    patterned_text(size, seed) for size, seed in [(1, 0), (17, 1), (32, 2), (50, 3), (61, 3)]
]
TOKENS = 40


@pytest.fixture
def drafts(monkeypatch):
    """Maps a sequence's tokens to the draft that followed them."""
    seen, offer = {}, DecodeDraftPlanner.offer

    def note(planner, sequence, draft):
        seen[tuple(sequence.tokens)] = draft
        offer(planner, sequence, draft)

    monkeypatch.setattr(DecodeDraftPlanner, "offer", note)
    return seen


def answers(workers, prompts=PROMPTS):
    async def ask():
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return [await generate(client, prompt, TOKENS) for prompt in prompts]

    return asyncio.run(ask())


def acceptance(counters):
    return counters.spec_accepted_tokens / counters.spec_draft_tokens


@pytest.mark.parametrize(
    ("method", "tp_sizes"),
    [("mtp", (1, 1)), ("mtp", (1, 2)), ("eagle3", (2, 2)), ("draft_model", (2, 2))],
    ids=str,
)
def test_drafts_through_the_handoff_equal_a_colocated_runs_even_after_the_roles_swap(
    trained, tmp_path, drafts, method, tp_sizes
):
    folder, *drafter = trained(method)
    settings = engine_settings(folder, Capacity(64, 8, 4), capture_sizes=(1, 4))
    colocated, requests = Stepper(with_method(settings, *drafter)), [(p, TOKENS) for p in PROMPTS]
    expected = Stepper(settings).generate(requests)
    assert [colocated.generate([request])[0] for request in requests] == expected
    expected_drafts, loaded = drafts.copy(), None
    for swaps in range(2 if tp_sizes[0] == tp_sizes[1] else 1):
        drafts.clear()
        (scratch := tmp_path / str(swaps)).mkdir()
        options = {"drafter": drafter, "async_scheduling": bool(swaps)}
        with workers_of(folder, tp_sizes, scratch, loaded, **options) as (prefill, decode):
            assert answers((prefill, decode)) == expected
        loaded, counters = [rank.loaded_model for rank in (*decode, *prefill)], decode[0].counters
        assert counters.prefix_hit_tokens and not (counters.prefill_tokens or counters.eager_steps)
        print(
            f"{method}: {acceptance(counters):.1%}, colocated {acceptance(colocated.counters):.1%}"
        )
        assert acceptance(counters) > 0.7
        assert acceptance(counters) == pytest.approx(acceptance(colocated.counters), abs=0.02)
        assert drafts.keys() == expected_drafts.keys()
        for tokens, draft in drafts.items():
            assert draft.token_ids == expected_drafts[tokens].token_ids
            assert draft.probabilities == pytest.approx(expected_drafts[tokens].probabilities, 1e-3)


def test_the_kv_store_keeps_the_drafters_kv_too(trained, tmp_path, drafts, pool):  # noqa: F811
    (folder, *drafter), runs = trained("eagle3"), []
    access = replace(pool.settings(None).kv_pool, always_fetch=True)
    for name in ("first", "second"):
        drafts.clear()
        (scratch := tmp_path / name).mkdir()
        with workers_of(folder, (1, 1), scratch, kv_pool=access, drafter=drafter) as workers:
            answers(workers, PROMPTS[-1:])
            counters = workers[0][0].counters.kv_store
            eventually(lambda: not counters.pending_blocks)  # noqa: B023
        runs.append(drafts.copy())
    assert counters.hit_tokens == 48 and runs[0] == runs[1] != {}


@pytest.mark.parametrize(("method", "decode"), [("mtp", (2, 1)), ("draft_model", (2, 2))], ids=str)
def test_groups_in_lockstep_start_and_stop_drafting_each_by_itself(
    trained, tmp_path, monkeypatch, method, decode
):
    def settings(folder, capacity, speculative_tokens, **options):
        return with_method(
            engine_settings(folder, capacity, **options), *drafter, speculative_tokens
        )

    (folder, *drafter), chance = trained(method), random.Random(0)
    monkeypatch.setattr(replicas, "engine_settings", settings)
    monkeypatch.setattr(Acceptance, "rate", property(lambda _: chance.choice((0.0, 0.97, 0.97))))
    plain = Stepper(engine_settings(folder, Capacity(64, 8, 4)))
    options = {"speculative_tokens": 3, "async_scheduling": True}
    with replicas.deployed(folder, tmp_path, (1, 2), decode, **options) as cluster:
        assert cluster.generate(PROMPTS, 24) == plain.generate([(p, 24) for p in PROMPTS])
    assert all(acceptance(group) > 0.7 for group in replicas.counters(cluster.decode))
