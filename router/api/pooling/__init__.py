"""The routes of a pooling model: embeddings, scores and reranking."""
