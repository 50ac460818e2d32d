"""The table of checkpoint layouts, and the formats that a 16-bit checkpoint can be rounded to.

A new layout is a parser in configs/ and a row in `LAYOUTS`. If its tensors are arranged in a new
way, it also needs a function in readers.py. Planning reads this module, so it imports no torch.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec

from engine.quantization.configs import compressed_tensors, fp8, gptq, modelopt, modelslim, mxfp4
from engine.quantization.configs.common import Config, Rules, unsupported
from engine.quantization.scheme import Activations, Scheme


class Layout(NamedTuple):
    parse: Callable[[Config], Rules]
    side_file: str | None = None  # Its config may be in this file instead of in config.json.
    aliases: tuple[str, ...] = ()  # These are vLLM's other names for it.
    # A side file that sets none of these keys is about something else, such as the KV cache.
    side_keys: tuple[str, ...] = ()


# The keys are values of `quant_method`.
LAYOUTS: Mapping[str, Layout] = MappingProxyType(
    {
        "fp8": Layout(fp8.parse),
        "fbgemm_fp8": Layout(fp8.parse),
        "compressed-tensors": Layout(compressed_tensors.parse),
        "gptq": Layout(
            gptq.parse_gptq,
            "quantize_config.json",
            ("auto_gptq", "gptq_marlin", "moe_wna16"),
            ("bits",),
        ),
        "awq": Layout(
            gptq.parse_awq,
            "quant_config.json",
            ("auto_awq", "awq_marlin", "moe_wna16"),
            ("bits", "w_bit"),
        ),
        "auto-round": Layout(gptq.parse_auto_round, aliases=("inc",)),
        "modelopt": Layout(
            modelopt.parse,
            "hf_quant_config.json",
            ("modelopt_fp4", "modelopt_mixed"),
            ("quant_algo",),
        ),
        "modelslim": Layout(modelslim.parse, "quant_model_description.json", ("ascend",)),
        "mxfp4": Layout(mxfp4.parse, aliases=("gpt_oss_mxfp4",)),
    }
)
SIDE_FILES = tuple(layout.side_file for layout in LAYOUTS.values() if layout.side_file)

_INT8 = Scheme("int8", 64, scale_dtype="bfloat16", activations=Activations("int8", 64))
_INT4 = Scheme("int4", 32, True, "bfloat16", Activations("int8", 32))
_FP8 = Scheme("fp8", activations=Activations("fp8"))
# For each value of `quantization`, this has the scheme of most matrices and that of the sensitive
# ones. With those in 4 bits too, SmolLM2-360M is twice as far from its float32 answers.
ON_LOAD: Mapping[str, tuple[Scheme, Scheme]] = MappingProxyType(
    {"int8": (_INT8, _INT8), "fp8": (_FP8, _FP8), "int4": (_INT4, _INT8)}
)


def names_of(method: str) -> tuple[str, ...]:
    """Returns the values of `quantization` that name a layout."""
    return method.replace("-", "_"), *LAYOUTS[method].aliases


def parse_rules(config: Any) -> tuple[str, Rules]:
    """Returns a quantisation config's method and its rules."""
    method = str(config.get("quant_method") if isinstance(config, dict) else None).lower()
    if method in LAYOUTS["modelopt"].aliases:
        method = "modelopt"
    if method not in LAYOUTS:
        raise unsupported(f"quant_method {method}")
    try:
        return method, LAYOUTS[method].parse(config)
    except msgspec.ValidationError as error:
        raise unsupported(f"{method}: {error}") from error
