"""NVIDIA's ModelOpt, from config.json or from hf_quant_config.json."""

from fnmatch import fnmatchcase

import msgspec

from engine.quantization.configs import fp8
from engine.quantization.configs.common import Config, Rules, is_within, spellings, unsupported
from engine.quantization.scheme import Scheme

_NVFP4 = Scheme("fp4", 16, scale_dtype="float8_e4m3fn", reader="fp4")
_ALGORITHMS = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": fp8.BY_MATRIX,
    "FP8_PER_CHANNEL_PER_TOKEN": fp8.BY_ROW,
    "FP8_PB_WO": fp8.by_block(128, 128),
}


class _Layer(msgspec.Struct, frozen=True):
    quant_algo: str


class _Keys(_Layer, frozen=True):
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    quantized_layers: dict[str, _Layer] = {}  # These are listed under MIXED_PRECISION.


def _scheme(layer: _Layer) -> Scheme:
    if not (scheme := _ALGORITHMS.get(layer.quant_algo.upper())):
        raise unsupported(f"ModelOpt's {layer.quant_algo}")
    return scheme


def parse(config: Config) -> Rules:
    keys = msgspec.convert(config.get("quantization", config), _Keys)
    if keys.quant_algo.upper() == "MIXED_PRECISION":
        schemes = {name: _scheme(layer) for name, layer in keys.quantized_layers.items()}

        def listed(name: str) -> Scheme | None:
            """One entry may stand for all of a layer's experts."""
            names = (*spellings(name), *spellings(name.rsplit(".", 2)[0]))
            return next((schemes[each] for each in names if each in schemes), None)

        return Rules(listed, is_mixed=True)
    scheme, ignored = _scheme(keys), [*(keys.exclude_modules or ()), *(keys.ignore or ())]
    wildcards = [pattern for pattern in ignored if "*" in pattern]

    def scheme_of(name: str) -> Scheme | None:
        is_excluded = any(fnmatchcase(each, p) for p in wildcards for each in spellings(name))
        return None if "embed" in name or is_excluded or is_within(name, ignored) else scheme

    return Rules(scheme_of, scheme)
