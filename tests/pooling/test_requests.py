"""What the pooling routes make of their bodies: formats, truncation, limits and errors."""

import base64

import numpy as np
import pytest
import torch

from router.api.pooling.embeddings import EmbeddingBody, plan_embeddings
from router.api.pooling.scores import ScoreBody, plan_scores
from router.errors import ApiError
from tests.support.pooling import POSITIONS, TEXTS, Pooling, write_pooling_model


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    write_pooling_model(folder := tmp_path_factory.mktemp("embedder"))
    cuts = "hf_overrides={matryoshka_dimensions: [8, 16]}"
    return Pooling(folder, cuts, "max_model_len=128", "prefill.max_num_batched_tokens=256")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return *write_pooling_model(folder, kind="AutoModelForSequenceClassification"), Pooling(folder)


def test_base64_holds_the_same_numbers_and_usage_counts_special_tokens(embedder):
    reply = embedder.post(EmbeddingBody, plan_embeddings, input=TEXTS[:2], encoding_format="base64")
    decoded = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]]
    np.testing.assert_array_equal(decoded, embedder.embed(TEXTS[:2]))
    assert [(each["object"], each["index"]) for each in reply["data"]] == [
        ("embedding", 0),
        ("embedding", 1),
    ]
    assert reply["usage"] == {"prompt_tokens": 16, "total_tokens": 16}


def test_token_ids_are_taken_as_they_are(embedder, classifier):
    ids = classifier[1](TEXTS).input_ids
    np.testing.assert_array_equal(embedder.embed(ids), embedder.embed(TEXTS))
    bare = embedder.embed(TEXTS[0], add_special_tokens=False)
    np.testing.assert_array_equal(embedder.embed(ids[0][1:-1]), bare)


def test_a_request_may_ask_for_normalising(embedder):
    vectors = embedder.embed(TEXTS, use_activation=True, dimensions=8)
    cut = torch.tensor(embedder.embed(TEXTS)[:, :8])
    np.testing.assert_allclose(vectors, torch.nn.functional.normalize(cut), atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": -1}, slice(126)),
        ({"truncate_prompt_tokens": 12}, slice(10)),
        ({"truncate_prompt_tokens": 12, "truncation_side": "left"}, slice(-10, None)),
    ],
)
def test_truncation_keeps_the_special_tokens(embedder, fields, kept):
    text = "every word differs " * 50
    np.testing.assert_array_equal(embedder.embed(text, **fields), embedder.embed(text[kept]))


@pytest.mark.parametrize("lengths", [(3, 60), (60, 3), (40, 40), (40, 41), (41, 40), (5, 5)])
@pytest.mark.parametrize("limit", [30, 31])
def test_a_pair_is_cut_as_transformers_cuts_it(classifier, lengths, limit):
    model, tokenizer, served = classifier
    query, document = ("abcdefg" * 9)[: lengths[0]], ("tuvwxyz" * 9)[: lengths[1]]
    inputs = tokenizer(query, document, truncation=True, max_length=limit, return_tensors="pt")
    ours = served.score(query, document, truncate_prompt_tokens=limit, use_activation=False)
    np.testing.assert_allclose(ours, model(**inputs).logits[0].detach(), atol=1e-5)


def test_each_side_of_a_pair_may_have_a_limit(classifier):
    ours = classifier[2].score("abcdef", "uvwxyz", max_tokens_per_query=2, max_tokens_per_doc=3)
    assert ours == classifier[2].score("ab", "uvw")


def test_a_ranking_has_the_best_documents_first(classifier):
    served = classifier[2]
    scores = served.score("who?", TEXTS)
    assert served.rerank(query="who?", documents=TEXTS, top_n=3)["results"] == [
        {"index": at, "document": {"text": TEXTS[at]}, "relevance_score": scores[at]}
        for at in np.argsort(-scores)[:3]
    ]


@pytest.mark.parametrize(
    "names", [("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items")]
)
def test_lists_of_equal_length_are_scored_pair_by_pair(classifier, embedder, names):
    for served in (classifier[2], embedder):
        reply = served.post(ScoreBody, plan_scores, **{names[0]: TEXTS[:2], names[1]: TEXTS[2:4]})
        alone = [served.score(TEXTS[at], TEXTS[at + 2])[0] for at in range(2)]
        np.testing.assert_allclose([each["score"] for each in reply["data"]], alone, atol=1e-5)


def test_short_inputs_share_a_prompt_and_prompts_share_a_step(embedder):
    embedder.steps.clear()
    vectors = embedder.embed(["x" * 30] * 10)
    assert sorted(map(sum, embedder.steps)) == [128, 192]
    np.testing.assert_allclose(vectors, np.repeat(embedder.embed("x" * 30), 10, 0), atol=1e-5)


def test_an_input_longer_than_a_step_gets_one_of_its_own(tmp_path):
    write_pooling_model(tmp_path)
    served = Pooling(tmp_path, "prefill.max_num_batched_tokens=16")
    served.embed(["x" * (POSITIONS - 2), "y"])
    assert served.steps == [[3], [POSITIONS]]


@pytest.mark.parametrize(
    ("texts", "fields", "param", "message"),
    [
        ([], {}, "input", "`input` is empty"),
        ([[]], {}, "input", "Input 0 has no tokens"),
        (["a", [1]], {}, "input", "only texts, or only lists"),
        ([1, 10**6], {}, "input", "1000000"),
        ([-1], {}, "input", "-1"),
        (["a"] * 2049, {}, "input", "more than 2,048"),
        (["a", "b" * 127], {}, "input", "length is 128 tokens. However, input 1 has 129"),
        ("b" * 10**6, {}, "input", "length is 128 tokens"),
        ("a", {"truncate_prompt_tokens": 129}, "truncate_prompt_tokens", "from 1 to 128"),
        ("a", {"truncate_prompt_tokens": 1}, "truncate_prompt_tokens", "own tokens"),
        ("a", {"dimensions": 33}, "dimensions", "vectors have 32"),
        ("a", {"dimensions": 9}, "dimensions", "one of: 8, 16"),
        ("a", {"dimensions": 0}, "dimensions", ">= 1"),
        ("a", {"encoding_format": "bytes"}, "encoding_format", "bytes"),
        ("a", {"prompt_name": "query"}, "prompt_name", "no prompt `query`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_for_embeddings_is_refused_by_its_field(
    embedder, texts, fields, param, message
):
    with pytest.raises(ApiError, match=message) as refusal:
        embedder.embed(texts, **fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"text_1": "a"}, "queries"),
        ({"text_1": [], "text_2": []}, "text_1"),
        ({"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "text_1"),
        ({"text_1": "a", "text_2": []}, "text_2"),
        ({"text_1": "a", "text_2": "b" * POSITIONS}, "text_2"),
    ],
)
def test_a_bad_request_for_scores_is_refused_by_its_field(classifier, fields, param):
    with pytest.raises(ApiError) as refusal:
        classifier[2].post(ScoreBody, plan_scores, **fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_a_reranker_gives_no_embeddings(classifier):
    with pytest.raises(ApiError, match=r"does not give embeddings\. Use /v1/rerank"):
        classifier[2].embed("a")
