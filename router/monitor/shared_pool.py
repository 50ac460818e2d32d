"""A prefill worker's metrics of the shared KV pool."""

from collections.abc import Iterator

from engine.shared_pool import PoolCounters


def pool_samples(counts: PoolCounters) -> Iterator[tuple[str, str, dict[str, str], float]]:
    yield "prefix_hit_tokens_total", "Cache hits.", {"source": "pool"}, counts.hit_tokens
