"""The table of a pooling model's routes. On any other cluster, they give 400."""

from router.api.openapi import ApiRoute
from router.api.pooling.embeddings import EmbeddingBody, EmbeddingList, plan_embeddings
from router.api.pooling.handler import PoolingHandler
from router.api.pooling.scores import (
    Ranking,
    RerankBody,
    ScoreBody,
    ScoreList,
    plan_ranking,
    plan_scores,
)
from router.frontend.generation import Services


def pooling_routes(services: Services) -> list[ApiRoute]:
    embed = PoolingHandler(EmbeddingBody, plan_embeddings, services)
    score = PoolingHandler(ScoreBody, plan_scores, services)
    rerank = PoolingHandler(RerankBody, plan_ranking, services)
    embedding = embed, "Texts to vectors.", EmbeddingList, EmbeddingBody, {"input": "Hi"}
    pairs = {"queries": "Who?", "documents": ["Me.", "Rain."]}
    scoring = score, "A score for each pair of texts.", ScoreList, ScoreBody, pairs
    search = {"query": "Who?", "documents": ["Me.", "Rain."]}
    ranking = rerank, "Documents, by how well they answer a query.", Ranking, RerankBody, search
    return [
        ApiRoute("/v1/embeddings", *embedding, operation_id="create_embedding"),
        ApiRoute("/v1/score", *scoring, operation_id="score_v1"),
        ApiRoute("/score", *scoring, operation_id="score"),
        ApiRoute("/v1/rerank", *ranking, operation_id="rerank_v1"),
        ApiRoute("/v2/rerank", *ranking, operation_id="rerank_v2"),
        ApiRoute("/rerank", *ranking, operation_id="rerank"),
    ]
