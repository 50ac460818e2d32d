"""The kernels that carry a state along a row. A program owns a part of one row's state, which it
reads before the row's first token and writes after its last.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.rowwise import silu


@triton.jit
def _row(
    query_starts: tl.tensor, lengths: tl.tensor, states: tl.tensor, first_states: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns its first token, count of tokens and first position, and its first and own states."""
    row = tl.program_id(0)
    start = tl.load(query_starts + row)
    count = tl.load(query_starts + row + 1) - start
    state = tl.load(states + row).to(tl.int64)
    first_state = tl.load(first_states + row).to(tl.int64)
    return start.to(tl.int64), count, tl.load(lengths + row) - count, first_state, state


@triton.jit
def _has_past(position: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Returns a whole mask: Triton 3.9's interpreter cannot broadcast a comparison of scalars."""
    return tl.full(like.shape, 0, tl.int32) < position


@triton.jit
def _inputs(
    new: tl.tensor,
    kept_end: tl.tensor,
    token: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:
    """A token counts from the step's first, so a negative one is in the state."""
    at = token.to(tl.int64) * channels
    kept = tl.load(kept_end + at, inside & (token < 0) & _has_past(position, token), 0.0)
    return kept + tl.load(new + at, inside & (token >= 0), 0.0).to(tl.float32)


@triton.jit
def convolve(
    out: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,  # It may be None.
    pool: tl.tensor,  # [states, TAPS - 1, channels]
    query_starts: tl.tensor,
    lengths: tl.tensor,
    states: tl.tensor,
    first_states: tl.tensor,
    saved_states: tl.tensor,  # It may be None.
    channels: tl.int32,
    HAS_SILU: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,  # A turn of the loop takes so many, and at least TAPS - 1.
    BLOCK: tl.constexpr,  # A program takes so many channels.
) -> None:
    start, count, position, first_state, state = _row(query_starts, lengths, states, first_states)
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_channel = channel < channels
    lanes = tl.arange(0, TOKENS)[:, None]
    new = x + start * channels + channel
    kept_end = pool + (first_state + 1) * (TAPS - 1) * channels + channel
    for first in range(0, count, TOKENS):
        token = first + lanes
        inside = is_channel & (token < count)
        mixed = tl.zeros([TOKENS, BLOCK], tl.float32)
        if saved_states is not None:
            saved = tl.load(saved_states + start + token, token < count, 0).to(tl.int64)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(new, kept_end, token + (tap + 1 - TAPS), channels, inside, position)
            mixed += inputs * tl.load(taps + tap * channels + channel, is_channel, 0.0)
            if saved_states is not None and tap > 0:
                place = (saved * (TAPS - 1) + tap - 1) * channels + channel
                tl.store(pool + place, inputs, inside & (saved != 0))
        if bias is not None:
            mixed += tl.load(bias + channel, is_channel, 0.0)
        result = (silu(mixed) if HAS_SILU else mixed).to(out.dtype.element_ty)
        tl.store(out + (start + token) * channels + channel, result, inside)

    back = lanes + (1 - TAPS)
    is_kept = is_channel & (back < 0)
    last = _inputs(new, kept_end, count + back, channels, is_kept, position)
    tl.debug_barrier()  # The state shifts, so one warp writes what another reads.
    tl.store(pool + ((state + 1) * (TAPS - 1) + back) * channels + channel, last, is_kept)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Steps are often near 0.001, of which 1 + small would keep only four digits.
    series = small * (1 - small * (1 / 2 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def _load_few(start: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Loads fewer values than a warp has threads. Only loads of whole words can be pipelined."""
    if start.dtype.element_ty == tl.float32:
        values = tl.load(start + lanes)
    else:
        words = tl.load(start.to(tl.pointer_type(tl.int32)) + lanes // 2)
        values = (words >> lanes % 2 * 16).to(tl.int16).to(start.dtype.element_ty, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def scan(
    out: tl.tensor,
    x: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,  # It is None under the delta rule.
    pool: tl.tensor,  # [states, HEADS, KEY_SIZE, VALUE_SIZE]
    query_starts: tl.tensor,
    lengths: tl.tensor,
    states: tl.tensor,
    first_states: tl.tensor,
    saved_states: tl.tensor,  # It may be None.
    least_step: tl.float32,
    most_step: tl.float32,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUES: tl.constexpr,  # A program takes so many of a memory's columns. It divides VALUE_SIZE.
) -> None:
    """Under both rules a column of the memory depends on no other, so it stays in registers."""
    GROUP_VALUES: tl.constexpr = HEADS // GROUPS * VALUE_SIZE
    GROUP_WIDTH: tl.constexpr = 2 * KEY_SIZE + GROUP_VALUES
    STATE_SIZE: tl.constexpr = HEADS * KEY_SIZE * VALUE_SIZE
    start, count, position, first_state, state = _row(query_starts, lengths, states, first_states)
    first = tl.program_id(1) * VALUES  # This counts among all heads' values.
    head = first // VALUE_SIZE
    depth, lanes = tl.arange(0, triton.next_power_of_2(KEY_SIZE)), tl.arange(0, VALUES)
    is_key = depth < KEY_SIZE
    cells = pool + head * (KEY_SIZE * VALUE_SIZE) + first % VALUE_SIZE
    cells += depth[:, None] * VALUE_SIZE + lanes[None, :]
    has_past = (is_key & _has_past(position, depth))[:, None]
    memory = tl.load(cells + first_state * STATE_SIZE, has_past, 0.0)
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)

    # In stages, the next tokens' inputs load while this one computes.
    for index in tl.range(count, num_stages=3):
        token = start + index
        group = x + (token * GROUPS + first // GROUP_VALUES) * GROUP_WIDTH
        query = tl.load(group + depth, is_key, 0.0).to(tl.float32)
        key = tl.load(group + KEY_SIZE + depth, is_key, 0.0).to(tl.float32)
        value = _load_few(group + 2 * KEY_SIZE + first % GROUP_VALUES, lanes)
        gate = gates + token * (2 * HEADS if skips is None else HEADS) + head
        step = tl.minimum(tl.maximum(_softplus(tl.load(gate) + step_bias), least_step), most_step)
        memory *= tl.exp(-rate * step)
        if skips is None:
            key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
            query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_SIZE)
            change = tl.sigmoid(tl.load(gate + HEADS)) * (value - tl.sum(key[:, None] * memory, 0))
        else:
            change = step * value
        memory += key[:, None] * change[None, :]
        result = tl.sum(query[:, None] * memory, 0)
        if skips is not None:
            result += tl.load(skips + head) * value
        at = token * (HEADS * VALUE_SIZE) + first + lanes
        tl.store(out + at, result.to(out.dtype.element_ty))
        if saved_states is not None:
            saved = tl.load(saved_states + token).to(tl.int64)
            if saved != 0:
                tl.store(cells + saved * STATE_SIZE, memory, is_key[:, None])
    tl.debug_barrier()
    tl.store(cells + state * STATE_SIZE, memory, is_key[:, None])
