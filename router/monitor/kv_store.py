"""The metrics of a worker's use of the KV store. Their names follow the key `kv_pool`."""

from collections.abc import Iterator

from engine.protocol.kv_store import StoreCounters


def store_samples(counts: StoreCounters) -> Iterator[tuple[str, str, dict[str, str], float]]:
    yield "prefix_hit_tokens_total", "Cache hits.", {"source": "pool"}, counts.hit_tokens
    yield "pool_up", "1 while the worker can use the KV store.", {}, int(counts.is_up)
    yield "pool_pending_blocks", "Blocks yet to be published.", {}, counts.pending_blocks
    yield "pool_published_bytes_total", "KV bytes put into the store.", {}, counts.published_bytes
    yield "pool_fetched_bytes_total", "KV bytes read from the store.", {}, counts.fetched_bytes
    yield "pool_dropped_blocks_total", "Blocks left unpublished.", {}, counts.dropped_blocks
    for cause, count in counts.failures.items():
        yield "pool_failures_total", "Failed calls to the store.", {"cause": cause}, count
    for reason, count in (("down", counts.skipped_as_down), ("slower", counts.skipped_as_slower)):
        yield "pool_skips_total", "Prompts that skipped the store.", {"reason": reason}, count
