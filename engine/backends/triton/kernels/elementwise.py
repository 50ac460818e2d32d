"""The feature "elementwise". As in rowwise.py, a barrier precedes each write in place."""

import triton
import triton.language as tl

from engine.backends.triton.kernels.rowwise import silu


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.where(x < -80.0, 80.0, -x)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * _sigmoid(2 * x) - 1


@triton.jit
def _input(x: tl.tensor, bias: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    value = tl.load(x + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + column, inside, 0.0)
    return value


@triton.jit
def activate(
    out: tl.tensor,  # [rows, width]
    x: tl.tensor,  # [rows, INPUTS * width]
    bias: tl.tensor,  # [experts, INPUTS * width]. It may be None...
    ids: tl.tensor,  # ...and otherwise this has each row's expert.
    width: tl.int32,
    alpha: tl.float32,
    limit: tl.float32,
    FUNCTION: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    x += row * INPUTS * width
    if bias is not None:
        bias += tl.load(ids + row).to(tl.int64) * INPUTS * width
    gate = _input(x, bias, column, inside)
    up = _input(x, bias, width + column, inside) if INPUTS == 2 else 1.0
    if FUNCTION == "gelu_tanh":
        result = gate * _sigmoid(1.59576912 * (gate + 0.044715 * gate * gate * gate)) * up
    elif FUNCTION == "relu2":
        result = tl.where(gate < 0, 0.0, gate * gate) * up
    elif FUNCTION == "clamped_silu":
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        result = gate * _sigmoid(alpha * gate) * (up + 1)
    else:
        result = silu(gate) * up
    tl.store(out + row * width + column, result.to(out.dtype.element_ty), inside)


@triton.jit
def update(
    x: tl.tensor,
    y: tl.tensor,  # It may be None.
    width: tl.int32,
    scalar: tl.float32,
    RULE: tl.constexpr,  # It is the name of the method of `Ops`.
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    other = 0.0 if y is None else tl.load(y + at, inside, 0.0).to(tl.float32)
    if RULE == "multiply":
        value *= other
    elif RULE == "soft_cap":
        value = scalar * tanh(value / scalar)
    else:
        value = scalar * (value + other)
    tl.debug_barrier()
    tl.store(x + at, value.to(x.dtype.element_ty), inside)


@triton.jit
def sum_squares(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.int32,
    first: tl.int32,
    width: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        value = tl.load(x + token * stride + first + column, column < width, 0.0).to(tl.float32)
        sums += value * value
    tl.store(out + token, tl.sum(sums, 0))


@triton.jit
def norm_by_squares(
    x: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    stride: tl.int32,
    first: tl.int32,
    width: tl.int32,
    count: tl.int32,
    epsilon: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = x + token * stride + first + column, column < width
    value = tl.load(at, inside, 0.0).to(tl.float32)
    value *= tl.rsqrt(tl.load(squares + token) / count + epsilon)
    value *= tl.load(weight + column, inside, 0.0).to(tl.float32)
    tl.debug_barrier()
    tl.store(at, value.to(x.dtype.element_ty), inside)
