"""Works out how each of a model's matrices is quantised, before any weights are fetched."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.errors import ConfigError
from engine.models.hub import read_json
from engine.models.inventory import uncalled_for
from engine.models.spec import MatrixSpec, ModelSpec
from engine.quantization.configs.common import Rules, unsupported
from engine.quantization.layouts import LAYOUTS, ON_LOAD, names_of, parse_rules
from engine.quantization.scheme import Quantization, Scheme


def describe_quantization(
    spec: ModelSpec, folder: Path, config: Any, stored_dtype: str, wanted: str | None
) -> Quantization | None:
    """`config` is config.json's quantization_config, and `wanted` the file's `quantization`."""
    if not (config := _with_side_file(folder, config)):
        return on_load(spec, wanted) if wanted else None
    if isinstance(config, dict):  # Some layouts store their scales in the checkpoint's dtype.
        config = config | {"dtype": stored_dtype}
    method, rules = parse_rules(config)
    # The rest of an MTP layer's checkpoint is the model's, and has been checked with that.
    if not spec.fusion and (extra := uncalled_for(spec, rules.listed_tensors)):
        raise unsupported(f"{method} with tensors that the model does not have, such as {extra[0]}")

    def scheme_of(name: str, matrix: MatrixSpec) -> Scheme | None:
        """Where there is no fallback, a config that spells a name otherwise must still be heard."""
        names = spec.spellings(name) if rules.is_mixed else [name]
        return next(filter(None, map(rules.scheme_of, names)), None)

    try:
        schemes = _assign(spec, scheme_of)
        if rules.is_mixed:
            _refuse_unlike_experts(spec, method, rules)
    except re.error as error:
        raise unsupported(f"{method} with the pattern {error.pattern!r}: {error}") from error
    if wanted and wanted not in (*names_of(method), *(scheme.format for scheme, _ in schemes)):
        raise ConfigError(
            f"quantization: the checkpoint is already quantised with {method}, and not {wanted}."
            " Remove the key, or use the model's 16-bit checkpoint"
        )
    return Quantization(method, schemes, rules.fallback)


def on_load(spec: ModelSpec, format: str) -> Quantization:
    if format not in ON_LOAD:
        raise ConfigError(
            f"quantization: the checkpoint is not quantised, so it cannot be read as {format}."
            f" To quantise it as it loads, write one of: {', '.join(ON_LOAD)}"
        )
    usual, sensitive = ON_LOAD[format]

    def scheme_of(name: str, matrix: MatrixSpec) -> Scheme | None:
        # A step reads only a row of the embedding, unless that is also the head.
        if matrix.is_dense or (name == spec.embedding_name and not spec.tied_embeddings):
            return None
        return sensitive if matrix.is_sensitive else usual

    return Quantization(format, _assign(spec, scheme_of), is_stored=False)


def _assign(
    spec: ModelSpec, scheme_of: Callable[[str, MatrixSpec], Scheme | None]
) -> tuple[tuple[Scheme, tuple[str, ...]], ...]:
    names = defaultdict(list)
    for name, matrix in spec.matrices():
        if scheme := scheme_of(name, matrix):
            names[scheme].append(name)
    return tuple((scheme, tuple(each)) for scheme, each in names.items())


def _refuse_unlike_experts(spec: ModelSpec, method: str, rules: Rules) -> None:
    for name, matrix in spec.matrices():
        experts = (name.replace(".experts.0.", f".experts.{i}.") for i in range(matrix.copies))
        if matrix.copies > 1 and len(set(map(rules.scheme_of, experts)) - {None}) > 1:
            raise unsupported(f"{method} with experts in other formats than {name}")


def _sets_any(side: dict[str, Any], keys: tuple[str, ...]) -> bool:
    inner = side["quantization"] if isinstance(side.get("quantization"), dict) else side
    return not keys or any(map(inner.get, keys))


def _with_side_file(folder: Path, config: Any) -> Any:
    """A layout's own file counts unless config.json names a method."""
    named = config.get("quant_method") if isinstance(config, dict) else None
    for method, layout in LAYOUTS.items():
        if named in (None, *layout.aliases) and layout.side_file:
            side = read_json(path) if (path := folder / layout.side_file).is_file() else None
            if side is not None and _sets_any(side, layout.side_keys):
                return {"quant_method": method} | side
    return config
