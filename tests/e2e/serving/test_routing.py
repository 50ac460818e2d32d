"""Routing by what the workers cache, as a client and the metrics show it."""

import pytest

from tests.support.clusters import ROOT
from tests.support.models import random_prompt
from tests.support.plain import PlainCluster

PREFILLED = "kvbaton_prefill_tokens_total"
TOKEN_BYTES = 1536


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def follow(cluster, oracle, prompt):
    """Returns how many of a prompt's tokens were cached, computed by decode, and sent to decode."""

    def totals():
        sent_bytes = cluster.settled("kvbaton_kv_transfer_bytes_total")
        return cluster.metric(PREFILLED, role="decode"), sent_bytes / TOKEN_BYTES

    before, reply = totals(), cluster.complete(prompt, 8)
    assert reply["choices"][0]["token_ids"] == oracle.greedy(prompt, 8)
    computed, sent = (after - earlier for after, earlier in zip(totals(), before, strict=True))
    return cached(reply), computed, sent


def test_each_conversation_returns_to_the_worker_that_has_it(cluster, oracle):
    starts = [random_prompt(96, f"conversation {index}") for index in range(4)]
    before = cluster.settled(PREFILLED, role="prefill")
    assert [cached(cluster.complete(start, 1)) for start in starts] == [0] * 4
    # In this order, round-robin routing would miss the cache.
    for index in (1, 1, 0, 2, 2, 3):
        prompt = starts[index] + random_prompt(15, f"turn {index}")
        reply = cluster.complete(prompt, 1)
        assert (cached(reply), reply["choices"][0]["token_ids"]) == (96, oracle.greedy(prompt, 1))
    assert cluster.settled(PREFILLED, role="prefill") - before == 4 * 96 + 6 * 15
    assert cached(cluster.complete(starts[0], 1, cache_salt="another tenant")) == 0


@pytest.mark.runs_on("ipc", "mooncake")
def test_decode_finishes_a_chats_next_turn_if_that_is_cheap_enough(cluster, oracle):
    prompt = random_prompt(96, "a chat")
    prompt += cluster.tokens(prompt, 20) + random_prompt(4, "its next turn")
    # Decode has the answer's blocks too. Prefill has only the first prompt's.
    expected = (112, 8, 0) if cluster.decode_finishes else (96, 0, 8)
    assert follow(cluster, oracle, prompt) == expected


def test_by_default_decode_hands_off_a_turn_that_would_cost_it_many_steps(tiny, oracle, tmp_path):
    settings = {"model": tiny, "prefill.replicas": 1, "router.local_prefill_steps": None}
    with PlainCluster(tmp_path, ROOT / "deploy/2p1d.yaml", settings).up() as cluster:
        chat = random_prompt(3200, "a long chat")
        cluster.tokens(chat, 100)  # Now the router has timed both kinds of step.
        # Decode holds four fifths of this prompt, so only the cost speaks against it.
        assert follow(cluster, oracle, chat + random_prompt(800, "a long turn")) == (3200, 0, 800)
        # One token costs about one step, so this machine's timings decide. Both ways must be whole.
        assert follow(cluster, oracle, [*chat[:320], 7]) in [(320, 1, 0), (320, 0, 1)]
