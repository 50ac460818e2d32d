"""deploy/colocated.yaml behind an API key, with a block pool that is smaller than the context."""

import re

import pytest

from tests.support.clusters import ROOT
from tests.support.models import random_prompt
from tests.support.plain import PlainCluster


@pytest.fixture(scope="module")
def colocated(tiny, tmp_path_factory):
    settings = {
        "model": tiny,
        "router.api_key": "s3cret",
        "decode.kv_cache_memory_bytes": 160 * 1536,
    }
    home = tmp_path_factory.mktemp("colocated")
    with PlainCluster(home, ROOT / "deploy/colocated.yaml", settings).up() as cluster:
        yield cluster


def test_requests_take_turns_in_the_block_pool_and_nothing_is_handed_off(colocated, oracle):
    requests = [(random_prompt(size, 0), 30) for size in (66, 98, 130, 1)]
    assert colocated.tokens_at_once(requests) == [oracle.greedy(*r) for r in requests]
    assert colocated.settled("kvbaton_kv_transfer_bytes_total") == 0


def test_a_request_that_exceeds_the_block_pool_is_too_long(colocated):
    reply = colocated.http.post("/v1/completions", json={"prompt": [1] * 131, "max_tokens": 30})
    assert reply.json()["error"]["code"] == "context_length_exceeded"


def test_choices_are_scored_and_follow_a_grammar(colocated):
    fields = {"n": 2, "echo": True, "logprobs": 0, "guided_regex": "[a-f]{4}"}
    for choice in colocated.complete("ab" * 20, 9, **fields)["choices"]:
        assert re.fullmatch("(ab){20}[a-f]{4}", choice["text"])
        assert len(choice["logprobs"]["tokens"]) == 46


def test_only_the_monitoring_routes_need_no_key(colocated):
    def statuses(*paths):
        wrong = {"Authorization": "Bearer s3cre"}
        return {colocated.http.get(path, headers=wrong).status_code for path in paths}

    assert statuses("/v1/models", "/openapi.json", "/tokenize") == {401}
    assert statuses("/health", "/ready", "/metrics", "/dashboard", "/dashboard/data") == {200}
