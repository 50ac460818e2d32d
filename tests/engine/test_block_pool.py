from engine.scheduling.kv.block_pool import SCRATCH_BLOCK, BlockPool, chain_hash, root_hash


def cache(pool, *hashes):
    blocks, _ = pool.allocate(len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.cache_block(block, block_hash)
    return blocks


def test_a_claim_takes_all_or_nothing_and_never_the_scratch_block():
    pool = BlockPool(4)
    first, _ = pool.allocate(3)
    assert pool.allocate(2) is None
    last, _ = pool.allocate(1)
    assert sorted([SCRATCH_BLOCK, *first, *last]) == [0, 1, 2, 3, 4]


def test_a_shared_block_is_held_until_its_last_holder_lets_go():
    pool = BlockPool(3)
    first = cache(pool, b"a", b"b")
    second, hits = pool.allocate(3, [b"a", b"b"])
    assert (second[:2], hits, pool.held) == (first, 2, 3)
    pool.free(first)
    assert pool.held == 3
    pool.free(second)
    assert pool.held == 0


def test_a_match_stops_at_the_first_miss():
    pool = BlockPool(6)
    cache(pool, b"a", b"b", b"c")
    assert pool.allocate(3, [b"a", b"x", b"c"])[1] == 1


def test_cached_blocks_that_a_claim_revives_do_not_also_count_as_free():
    pool = BlockPool(2)
    pool.free(cache(pool, b"a", b"b"))
    assert pool.allocate(3, [b"a", b"b"]) is None
    assert pool.allocate(2, [b"a", b"b"])[1] == 2


def test_eviction_takes_the_oldest_prefix_tail_first_and_scrubs_it():
    scrubbed = []
    pool = BlockPool(4, scrubbed.append)
    old, new = cache(pool, b"a", b"b"), cache(pool, b"c", b"d")
    pool.free(old)
    pool.free(new)
    assert scrubbed == []
    taken, _ = pool.allocate(1)
    assert taken == scrubbed == [old[1]]
    assert pool.allocate(1, [b"a"]) == ([old[0]], 1)


def test_a_hash_covers_the_model_the_salt_and_everything_before():
    roots = [root_hash("m", ""), root_hash("m", "tenant"), root_hash("n", "")]
    parents = [*roots, chain_hash(roots[0], [1, 2]), chain_hash(roots[0], [2, 1])]
    assert len({chain_hash(parent, [3, 4]) for parent in parents}) == 5
