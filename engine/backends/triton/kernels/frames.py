"""The kernels that pack tokens into a frame, unpack them, and take a frame's checksum."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def copy_tokens(
    flat: tl.tensor,  # [2, tokens, WIDTH]: keys, then values.
    keys: tl.tensor,  # [slots, WIDTH]
    values: tl.tensor,
    slots: tl.tensor,
    tokens: tl.int32,
    INTO_CACHE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (token < tokens) & (column < WIDTH)
    cached = tl.load(slots + token, token < tokens, 0).to(tl.int64) * WIDTH + column
    flat_key = flat + token * WIDTH + column
    flat_value = flat + (token + tokens) * WIDTH + column
    if INTO_CACHE:
        tl.store(keys + cached, tl.load(flat_key, inside), inside)
        tl.store(values + cached, tl.load(flat_value, inside), inside)
    else:
        tl.store(flat_key, tl.load(keys + cached, inside), inside)
        tl.store(flat_value, tl.load(values + cached, inside), inside)


@triton.jit(do_not_specialize=["count"])
def checksum(total: tl.tensor, words: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    """Adds to `total` a hash of each 64-bit word and its place, modulo 2**64.

    The hash (SplitMix64's) is one to one, so a change within one word always changes the sum.
    """
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(words + place, place < count, 0).to(tl.uint64, bitcast=True)
    x += (place + 1).to(tl.uint64, bitcast=True) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    x = (x ^ (x >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    hashes = (x ^ (x >> 31)).to(tl.int64, bitcast=True)
    tl.atomic_add(total, tl.sum(tl.where(place < count, hashes, 0), 0), sem="relaxed")
