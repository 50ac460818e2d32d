"""Conversions to and from FP8 (E4M3), for the KV cache, weights and inputs.

A GPU without FP8 has no such type, so its kernels get the same bytes as uint8.
"""

import triton
import triton.language as tl


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts loaded values, which may be FP8."""
    if x.dtype == tl.uint8:
        # In the bits of a float16, a code is that of a value 256 times smaller. Bit 14 gets a copy
        # of the sign, which is cleared unless a NaN's carry arrives there.
        bits = x.to(tl.int8, bitcast=True).to(tl.int16) << 7
        bits ^= (bits + 0x80) & 0x4000
        result = (bits.to(tl.float16, bitcast=True) * 256).to(dtype)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds values that are to be stored. In FP8, those beyond 448 become it."""
    if dtype.primitive_bitwidth == 8:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        # Beside 2^14, a float32's last place is 2^-9: the addition rounds as a denormal code does.
        denormal = (size.to(tl.float32, bitcast=True) + 16384).to(tl.int32, bitcast=True) & 15
        normal = (size - (120 << 23) + 0x7FFFF + (size >> 20 & 1)) >> 20
        code = tl.where(size < 121 << 23, denormal, tl.minimum(normal, 0x7E))
        code = tl.where(size > 0x7F800000, 0x7F, code) | (bits >> 24 & 0x80)
        result = code.to(tl.uint8).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result
