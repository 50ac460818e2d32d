"""The readers of quantised tensors. Each returns the wanted rows of one stored matrix.

A Scheme names its reader. Shapes in comments have O for outputs, D for depth and G for groups.
"""

import dataclasses

import torch
from torch import Tensor

from engine.quantization.quantized import QuantizedWeight
from engine.quantization.scheme import Scheme, code_bits
from engine.quantization.stored import StoredMatrix
from engine.quantization.tensor_files import FLOATS

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # A word holds its eight outputs in these nibbles.
_NUMBERS = (*FLOATS, torch.int8)


def unpacked(stored: StoredMatrix, scheme: Scheme) -> QuantizedWeight:
    """Reads a byte for each value: all FP8, and compressed-tensors' `int-quantized`."""
    dtype = torch.float8_e4m3fn if scheme.format == "fp8" else torch.int8
    values = stored.read_rows("weight", stored.depth, [dtype])
    if scheme.format == "int4" and (values.min() < -8 or values.max() > 7):
        raise stored.refusal("its values do not fit in 4 bits")
    # Despite its name, DeepSeek's scale multiplies as the others do.
    part = "weight_scale_inv" if "weight_scale_inv" in stored else "weight_scale"
    scales, zeros = _by_row(stored, scheme, part, (*FLOATS, torch.float8_e8m0fnu)), None
    if scheme.has_zeros or "weight_zero_point" in stored:
        zeros = _by_row(stored, scheme, "weight_zero_point", (dtype,)).view(torch.int8)
        if scheme.format == "fp8" and zeros.any():
            raise stored.refusal("its weight_zero_point is not 0")
    return _weight(stored, scheme, values, scales, zeros, "weight_g_idx")


def packed(stored: StoredMatrix, scheme: Scheme) -> QuantizedWeight:
    """Reads compressed-tensors' `pack-quantized`. Its zeros are packed along the outputs."""
    bits, zeros = code_bits(scheme.format), None
    words = stored.read_rows("weight_packed", _words(stored.depth, bits), [torch.int32])
    values = _signed(_unpack(words, bits)[:, : stored.depth], bits)
    scales = _by_row(stored, scheme, "weight_scale")
    # Only an asymmetric matrix with a zero for each row has them packed.
    if not (scheme.has_zeros and scheme.block_rows) and (
        scheme.has_zeros or "weight_zero_point" in stored
    ):
        zeros = _by_row(stored, scheme, "weight_zero_point", (torch.int8,))
    elif scheme.has_zeros:
        shape = (_words(stored.outputs, bits), _groups(stored, scheme))
        words = stored.read("weight_zero_point", shape, dtypes=[torch.int32])
        zeros = _signed(_wanted(_unpack(words.T, bits), stored), bits)
    return _weight(stored, scheme, values, scales, zeros, "weight_g_idx")


def fp4(stored: StoredMatrix, scheme: Scheme) -> QuantizedWeight:
    """Reads MXFP4 and NVFP4, as compressed-tensors and ModelOpt store them."""
    part = "weight_packed" if "weight_packed" in stored else "weight"
    values = _unpack(stored.read_rows(part, stored.depth // 2, [torch.uint8]), 4)
    if scheme.scale_dtype != "float8_e4m3fn":
        exponents = _by_row(stored, scheme, "weight_scale", (torch.uint8,))
        return _weight(stored, scheme, values, _powers_of_two(exponents))
    scales = _by_row(stored, scheme, "weight_scale", (torch.float8_e4m3fn,))
    if "weight_scale_2" in stored:  # ModelOpt stores the reciprocal of the other's global scale.
        factor = stored.read("weight_scale_2", ()).float()
    else:
        factor = 1 / stored.read("weight_global_scale", ()).float()
    weight = _weight(stored, scheme, values, scales)
    return dataclasses.replace(weight, row_scales=factor.expand(len(values)))


def mxfp4_blocks(stored: StoredMatrix, scheme: Scheme) -> QuantizedWeight:
    """Reads gpt-oss's experts: blocks are [O, G, 16], with two values in each byte."""
    shape = (stored.outputs, _groups(stored, scheme), scheme.group_size // 2)
    blocks = stored.read("weight_blocks", shape, [stored.rows], [torch.uint8])
    values = _unpack(blocks, 4)[:, : stored.depth]
    exponents = _by_row(stored, scheme, "weight_scales", (torch.uint8,))
    return _weight(stored, scheme, values, _powers_of_two(exponents))


def _powers_of_two(exponents: Tensor) -> Tensor:
    """MXFP4's scale is an exponent, with the same bias as a bfloat16's."""
    return (exponents.short() << 7).view(torch.bfloat16)


def gptq(stored: StoredMatrix, scheme: Scheme) -> QuantizedWeight:
    """Version 1 stores each zero less 1, modulo its range."""
    return _gptq(stored, scheme, zero_offset=1)


def gptq_v2(stored: StoredMatrix, scheme: Scheme) -> QuantizedWeight:
    return _gptq(stored, scheme, zero_offset=0)


def _gptq(stored: StoredMatrix, scheme: Scheme, zero_offset: int) -> QuantizedWeight:
    """qweight is [D / 8, O] for 4 bits, qzeros is [G, O / 8], and scales is [G, O]."""
    bits, groups = code_bits(scheme.format), _groups(stored, scheme)
    shape = (_words(stored.depth, bits), stored.outputs)
    words = stored.read("qweight", shape, [range(shape[0]), stored.rows], [torch.int32])
    values = _signed(_unpack(words.T, bits)[:, : stored.depth], bits)
    words = stored.read("qzeros", (groups, _words(stored.outputs, bits)), dtypes=[torch.int32])
    codes = (_wanted(_unpack(words, bits), stored) + zero_offset) & (1 << bits) - 1
    scales = _wanted(stored.read("scales", (groups, stored.outputs)), stored)
    return _weight(stored, scheme, values, scales, _signed(codes, bits), "g_idx")


def awq(stored: StoredMatrix, scheme: Scheme) -> QuantizedWeight:
    """qweight is [D, O / 8], qzeros is [G, O / 8], and scales is [G, O]."""
    groups, (first, skipped) = _groups(stored, scheme), divmod(stored.rows.start, 8)

    def read(part: str, count: int) -> Tensor:
        cuts = [range(count), range(first, _words(stored.rows.stop, 4))]
        words = stored.read(part, (count, _words(stored.outputs, 4)), cuts, [torch.int32])
        codes = _unpack(words, 4).unflatten(1, (-1, 8))[..., list(_AWQ_PLACES)].flatten(1)
        return _signed(codes[:, skipped : skipped + len(stored.rows)].T, 4)

    scales = _wanted(stored.read("scales", (groups, stored.outputs)), stored)
    return _weight(stored, scheme, read("qweight", stored.depth), scales, read("qzeros", groups))


def modelslim(stored: StoredMatrix, scheme: Scheme) -> QuantizedWeight:
    """Reads Ascend's W8A8, W8A16 and W4A8. The last has two outputs in a byte, the even one low."""
    if scheme.format == "int8":
        values = stored.read_rows("weight", stored.depth, [torch.int8])
    else:
        first, skipped = divmod(stored.rows.start, 2)
        shape, cuts = (stored.outputs // 2, stored.depth), [range(first, -(-stored.rows.stop // 2))]
        pairs = stored.read("weight", shape, cuts, [torch.int8])
        values = torch.stack([pairs << 4 >> 4, pairs >> 4], 1).flatten(0, 1)
        values = values[skipped : skipped + len(stored.rows)]
    scales = _static_scales(stored, values) if "deq_scale" in stored else None
    if "weight_scale" in stored or scales is None:
        scales = _by_row(stored, scheme, "weight_scale")
    if "weight_offset" in stored and _by_row(stored, scheme, "weight_offset").any():
        raise stored.refusal("its weight_offset is not 0")
    return _weight(stored, scheme, values, scales)


def _static_scales(stored: StoredMatrix, values: Tensor) -> Tensor:
    """A static W8A8 matrix stores only the product of its own scale and its input's."""
    product = stored.read_rows("deq_scale", 1, (torch.float32, torch.int64))
    if product.dtype == torch.int64:  # For a float16 model, these are a float32's bits.
        product = product.int().view(torch.float32)
    # The kernel's bias makes up for the input's offset. Any more is a bias that we would miss.
    correction = values.sum(1, keepdim=True) * stored.read("input_offset", (), (), _NUMBERS).float()
    rest = stored.read_rows("quant_bias", 1, [torch.int32]) + correction
    if "bias" not in stored and (rest.abs() > 1 + correction.abs() / 2**20).any():
        raise stored.refusal("it has a bias only within its quant_bias")
    return product / stored.read("input_scale", ()).float()


def _weight(
    stored: StoredMatrix,
    scheme: Scheme,
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    order_part: str | None = None,
) -> QuantizedWeight:
    if zeros is not None and not scheme.has_zeros and zeros.min() == zeros.max():
        if zeros.any():  # This is what a mix-up of GPTQ's two versions looks like.
            raise stored.refusal(f"it should be symmetric, but all of its zeros are {zeros.max()}")
        zeros = None
    if scheme.format == "fp8" or scales.dtype in (torch.float64, torch.float8_e8m0fnu):
        scales = scales.float()
    size = scheme.group_size or stored.depth
    weight = QuantizedWeight(
        scheme.format, values, scales, size, zeros=zeros, activations=scheme.activations
    )
    if not order_part or order_part not in stored:
        return weight
    groups = stored.read(order_part, (stored.depth,), dtypes=(torch.int32, torch.int64)).long()
    if groups.equal(weight.column_groups) or (groups == -1).all():  # -1 stands for no order.
        return weight
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise stored.refusal(f"its {order_part} names a group that it does not have")
    return dataclasses.replace(weight, scattered_groups=groups)


def _groups(stored: StoredMatrix, scheme: Scheme) -> int:
    return -(-stored.depth // (scheme.group_size or stored.depth))


def _by_row(
    stored: StoredMatrix, scheme: Scheme, part: str, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> Tensor:
    """Reads [O / block_rows, G] scales or zeros, and gives each wanted row its own."""
    groups, block_rows = _groups(stored, scheme), scheme.block_rows or stored.outputs
    if block_rows == 1:
        return stored.read_rows(part, groups, dtypes)
    blocks = stored.read(part, (-(-stored.outputs // block_rows), groups), dtypes=dtypes)
    return blocks[torch.arange(stored.rows.start, stored.rows.stop) // block_rows]


def _wanted(by_column: Tensor, stored: StoredMatrix) -> Tensor:
    return by_column[:, stored.rows.start : stored.rows.stop].T


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Returns the unsigned codes in each row's words, the lowest bits first."""
    codes = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], 2).flatten(1)


def _signed(codes: Tensor, bits: int) -> Tensor:
    return (codes - (1 << bits - 1)).view(torch.int8)
