"""A trace's prompts as named blocks, and the hits that one cache would have on them."""

import itertools
from collections.abc import Sequence

from cluster.bench.workloads import Request
from engine.scheduling.block_pool import BlockPool


def block_hashes(request: Request, index: int, block_size: int) -> list[bytes]:
    """Of its full blocks. They are equal where `make_prompt`'s tokens would be."""
    chain = list(itertools.accumulate(request.hash_ids, lambda *pair: hash(pair), initial=0))
    names, run = [], 1  # The run of shared tokens that the block ends in.
    for end in range(block_size, request.prompt_tokens + 1, block_size):
        while round(run * request.block_tokens) < end:
            run += 1
        name = hash((chain[run], end) if run < len(chain) else (index, end, 0))
        names.append(name.to_bytes(8, signed=True))
    return names


def single_cache_hits(requests: Sequence[Request], blocks: int, block_size: int) -> int:
    """In tokens, if each prompt were computed before the next came."""
    pool, hits = BlockPool(blocks), 0
    for index, request in enumerate(requests):
        hashes = block_hashes(request, index, block_size)
        reusable = hashes[: (request.prompt_tokens - 1) // block_size]
        if claimed := pool.claim(-(-request.prompt_tokens // block_size), reusable):
            for block, name in zip(claimed[0], hashes, strict=False):
                pool.publish(block, name)
            pool.release(claimed[0])
            hits += claimed[1] * block_size
    return hits
