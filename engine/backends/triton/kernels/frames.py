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


@triton.jit
def _hashed(words: tl.tensor, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Returns a hash of each 64-bit word and its place, or 0 outside the frame.

    The hash (SplitMix64's) is one to one, so a change within one word always changes the sum.
    """
    x = words.to(tl.uint64, bitcast=True)
    x += (places + 1).to(tl.uint64, bitcast=True) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    x = (x ^ (x >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return tl.where(inside, (x ^ (x >> 31)).to(tl.int64, bitcast=True), 0)


@triton.jit(do_not_specialize=["count"])
def checksum(total: tl.tensor, words: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    hashes = _hashed(tl.load(words + place, place < count, 0), place, place < count)
    tl.atomic_add(total, tl.sum(hashes, 0), sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def copy_frame(
    total: tl.tensor,
    frame: tl.tensor,  # Its int64 words are each plane's [tokens, width] in turn.
    planes: tl.tensor,  # [planes, 4]: an address, a stride, a width, and the widths before it.
    slots: tl.tensor,
    tokens: tl.int32,
    INTO_CACHE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies all of a frame's layers, and adds the checksum of what it copied to `total`."""
    plane = planes + 4 * tl.program_id(1)
    cache = tl.load(plane).to(tl.pointer_type(tl.int64))
    stride, width = tl.load(plane + 1), tl.load(plane + 2).to(tl.int32)
    first_place, count = tl.load(plane + 3) * tokens, width * tokens
    hashes = tl.zeros([BLOCK], tl.int64)
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        word = first + tl.arange(0, BLOCK)
        inside, token, place = word < count, word // width, first_place + word
        cached = cache + tl.load(slots + token, inside, 0) * stride + (word - token * width)
        if INTO_CACHE:
            words = tl.load(frame + place, inside, 0)
            tl.store(cached, words, inside)
        else:
            words = tl.load(cached, inside, 0)
            tl.store(frame + place, words, inside)
        hashes += _hashed(words, place, inside)
    tl.atomic_add(total, tl.sum(hashes, 0), sem="relaxed")
