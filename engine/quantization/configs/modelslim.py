"""Ascend's ModelSlim, whose quant_model_description.json gives every tensor's type."""

from engine.quantization.configs.common import FINE_INT8, Config, Rules, spellings, unsupported
from engine.quantization.scheme import Activations, Scheme

_BY_TOKEN = Activations("int8")
_TYPES = {
    "FLOAT": None,
    "W8A16": Scheme("int8", reader="modelslim"),
    "W8A8": Scheme("int8", activations=FINE_INT8, reader="modelslim"),
    "W8A8_DYNAMIC": Scheme("int8", activations=_BY_TOKEN, reader="modelslim"),
    "W8A8_MIX": Scheme("int8", activations=_BY_TOKEN, reader="modelslim"),
    "W4A8_DYNAMIC": Scheme("int4", activations=_BY_TOKEN, reader="modelslim"),
}
# These types hold the calibrated scales of an int8 KV cache, which we do not use.
_OF_THE_CACHE = ("C8", "FAQuant")


def parse(config: Config) -> Rules:
    types = {
        name: kind for name, kind in config.items() if "." in name and kind not in _OF_THE_CACHE
    }
    if other := [kind for kind in types.values() if str(kind) not in _TYPES]:
        raise unsupported(f"ModelSlim's {other[0]}")
    if config.get("group_size"):
        raise unsupported("ModelSlim with a group_size")
    if "W4A8_DYNAMIC" in types.values() and config.get("version") != "1.0.0":
        raise unsupported("ModelSlim's W4A8_DYNAMIC before version 1.0.0")
    if isinstance(metadata := config.get("metadata"), dict) and "quarot" in metadata:
        raise unsupported("ModelSlim with a QuaRot that rotates activations")

    def scheme_of(name: str) -> Scheme | None:
        kinds = (types.get(f"{each}.weight") for each in spellings(name))
        return _TYPES[next(filter(None, kinds), "FLOAT")]

    # Its outlier methods may add biases, scales or rotations to the model, all of the type FLOAT.
    floats = [name for name in types if types[name] == "FLOAT"]
    return Rules(scheme_of, listed_tensors=floats, is_mixed=True)
