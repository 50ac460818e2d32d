"""A prefill worker's metrics of the shared KV pool."""

from collections.abc import Iterator

from engine.protocol.kv_store import StoreCounters


def pool_samples(counts: StoreCounters) -> Iterator[tuple[str, str, dict[str, str], float]]:
    yield "prefix_hit_tokens_total", "Cache hits.", {"source": "pool"}, counts.hit_tokens
    yield "pool_up", "1 while the worker can use the shared pool.", {}, int(counts.is_up)
    yield "pool_pending_blocks", "Blocks yet to be published.", {}, counts.pending_blocks
    yield "pool_published_bytes_total", "KV bytes put into the pool.", {}, counts.published_bytes
    yield "pool_fetched_bytes_total", "KV bytes taken from the pool.", {}, counts.fetched_bytes
    yield "pool_dropped_blocks_total", "Blocks left unpublished.", {}, counts.dropped_blocks
    for cause, count in counts.failures.items():
        yield "pool_failures_total", "Failed calls to the pool.", {"cause": cause}, count
    for reason, count in (("down", counts.skipped_as_down), ("slower", counts.skipped_as_slower)):
        yield "pool_skips_total", "Prompts that did without the pool.", {"reason": reason}, count
