"""`quant_method: mxfp4`, in which gpt-oss is published. It quantises only the experts."""

from fnmatch import fnmatchcase

import msgspec

from engine.quantization.configs.common import Config, Rules
from engine.quantization.scheme import Scheme

_SCHEME = Scheme("fp4", 32, scale_dtype="bfloat16", reader="mxfp4_blocks")


class _Keys(msgspec.Struct, frozen=True):
    modules_to_not_convert: list[str] | None = None


def parse(config: Config) -> Rules:
    ignored = msgspec.convert(config, _Keys).modules_to_not_convert or ()

    def scheme_of(name: str) -> Scheme | None:
        is_ignored = any(fnmatchcase(name, f"{pattern}.*") for pattern in ignored)
        return _SCHEME if ".experts." in name and not is_ignored else None

    return Rules(scheme_of, _SCHEME)
