"""vLLM's /v1/score and /v1/rerank. A model that embeds scores a pair by its vectors' cosine."""

import time
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from router.api.pooling.embeddings import PoolingUsage, normalized
from router.api.pooling.handler import Outcome, Plan
from router.errors import ApiError
from router.executor import Checkpoint
from router.frontend.pooling.processor import PoolingProcessor
from router.frontend.pooling.request import ScoringOptions

Texts = str | list[str]

_ENTRY_BYTES = 256
# vLLM takes the two sides of /v1/score under any of these pairs of names.
_SIDES = (
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
    ("text_1", "text_2"),
)


class ScoreBody(ScoringOptions, frozen=True, kw_only=True):
    """With `queries` and `documents`, or with one of vLLM's other pairs of names for them."""

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None


class RerankBody(ScoringOptions, frozen=True, kw_only=True):
    query: str
    documents: Texts
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 returns all.


class Score(Struct):
    index: int
    object: Literal["score"]
    score: float


class ScoreList(Struct):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Score]
    usage: PoolingUsage


class RankedDocument(Struct):
    text: str


class Ranked(Struct):
    index: int
    document: RankedDocument
    relevance_score: float


class Ranking(Struct):
    id: str
    model: str
    usage: PoolingUsage
    results: list[Ranked]


def plan_scores(body: ScoreBody, processor: PoolingProcessor, check: Checkpoint) -> Plan:
    given = (names for names in _SIDES if all(getattr(body, name) is not None for name in names))
    if not (names := next(given, None)):
        raise ApiError(400, "Give `queries` and `documents`, or `text_1` and `text_2`.", "queries")
    queries, documents = (_listed(getattr(body, name)) for name in names)
    if not queries or len(queries) not in (1, len(documents)):
        message = f"`{names[0]}` must have one text, or one for each in `{names[1]}`."
        raise ApiError(400, message, names[0])
    try:
        inputs = processor.scoring_inputs(queries, documents, body, check)
    except ApiError as error:
        raise error.renamed({"query": names[0], "documents": names[1]}) from None
    scores_of = _scorer(processor, len(queries), body.use_activation)

    def reply(outcome: Outcome) -> ScoreList:
        data = [Score(index, "score", score) for index, score in enumerate(scores_of(outcome))]
        name, usage = f"score-{outcome.request_id}", PoolingUsage(outcome.tokens, outcome.tokens)
        return ScoreList(name, "list", int(time.time()), outcome.model, data, usage)

    return Plan(inputs, reply, _ENTRY_BYTES * len(documents))


def plan_ranking(body: RerankBody, processor: PoolingProcessor, check: Checkpoint) -> Plan:
    documents, top_n = _listed(body.documents), body.top_n
    inputs = processor.scoring_inputs([body.query], documents, body, check)
    scores_of = _scorer(processor, 1, body.use_activation)

    def reply(outcome: Outcome) -> Ranking:
        ranked = sorted(enumerate(scores_of(outcome)), key=lambda entry: -entry[1])[: top_n or None]
        results = [Ranked(at, RankedDocument(documents[at]), score) for at, score in ranked]
        usage = PoolingUsage(outcome.tokens, outcome.tokens)
        return Ranking(f"score-{outcome.request_id}", outcome.model, usage, results)

    # The reply repeats the documents, so each is held twice.
    return Plan(inputs, reply, sum(_ENTRY_BYTES + 2 * len(text.encode()) for text in documents))


def _listed(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _scorer(
    processor: PoolingProcessor, queries: int, use_activation: bool | None
) -> Callable[[Outcome], list[float]]:
    spec = processor.spec
    activation = "Identity" if use_activation is False else spec.activation

    def scores_of(outcome: Outcome) -> list[float]:
        if spec.task == "embed":
            vectors = normalized(outcome.results)
            return list((vectors[:queries] * vectors[queries:]).sum(axis=1).tolist())
        scores = outcome.results[:, 0].astype(float)
        if activation == "Sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))  # This form cannot overflow.
        elif activation == "Tanh":
            scores = np.tanh(scores)
        return list(scores.tolist())

    return scores_of
