"""Hashes the blocks of a trace's prompts, and counts the hits that one cache would have."""

import itertools
from collections.abc import Sequence

from cluster.bench.workloads import Request
from engine.scheduling.kv.block_pool import BlockPool


def block_hashes(request: Request, index: int, block_size: int) -> list[bytes]:
    """Returns a hash for each full block. Two are equal where `make_prompt`'s tokens would be."""
    chain = list(itertools.accumulate(request.hash_ids, lambda *pair: hash(pair), initial=0))
    hashes, run = [], 1  # The block ends in this run of shared tokens.
    for end in range(block_size, request.prompt_tokens + 1, block_size):
        while round(run * request.block_tokens) < end:
            run += 1
        value = hash((chain[run], end) if run < len(chain) else (index, end, 0))
        hashes.append(value.to_bytes(8, signed=True))
    return hashes


def single_cache_hits(requests: Sequence[Request], blocks: int, block_size: int) -> int:
    """Returns the cached tokens if each prompt were computed before the next one came."""
    pool, hits = BlockPool(blocks), 0
    for index, request in enumerate(requests):
        hashes = block_hashes(request, index, block_size)
        reusable = hashes[: (request.prompt_tokens - 1) // block_size]
        if allocated := pool.allocate(-(-request.prompt_tokens // block_size), reusable):
            for block, block_hash in zip(allocated[0], hashes, strict=False):
                pool.cache_block(block, block_hash)
            pool.free(allocated[0])
            hits += allocated[1] * block_size
    return hits
