"""Routing by what the workers cache, as a client and the metrics show it."""

from tests.support.models import random_prompt

PREFILLED = "kvbaton_prefill_tokens_total"


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_conversation_returns_to_the_worker_that_has_it(cluster, oracle):
    starts = [random_prompt(96, f"conversation {index}") for index in range(4)]
    before = cluster.settled(PREFILLED, role="prefill")
    assert [cached(cluster.complete(start, 1)) for start in starts] == [0] * 4
    # In an order in which taking turns would miss.
    for index in (1, 1, 0, 2, 2, 3):
        prompt = starts[index] + random_prompt(15, f"turn {index}")
        reply = cluster.complete(prompt, 1)
        assert (cached(reply), reply["choices"][0]["token_ids"]) == (96, oracle.greedy(prompt, 1))
    assert cluster.settled(PREFILLED, role="prefill") - before == 4 * 96 + 6 * 15
    assert cached(cluster.complete(starts[0], 1, cache_salt="another tenant")) == 0


def test_decode_finishes_a_chats_next_turn_if_that_is_cheap_enough(cluster, oracle):
    prompt = random_prompt(96, "a chat")
    prompt += cluster.tokens(prompt, 20) + random_prompt(4, "its next turn")
    names = [(PREFILLED, {"role": "decode"}), ("kvbaton_kv_transfer_bytes_total", {})]

    def totals():
        cluster.settled(PREFILLED)
        return [cluster.metric(name, **labels) for name, labels in names]

    before, reply = totals(), cluster.complete(prompt, 8)
    computed, sent = (after - earlier for after, earlier in zip(totals(), before, strict=True))
    assert reply["choices"][0]["token_ids"] == oracle.greedy(prompt, 8)
    # Decode has the answer's blocks too. Prefill has only the first prompt's.
    expected = (112, 8, 0) if cluster.decode_finishes else (96, 0, 8 * 1536)
    assert (cached(reply), computed, sent) == expected
