"""Turns a checkpoint's config.json into a ModelSpec, and refuses what we would compute wrongly.

transformers takes seconds to import, so each function imports it only when it is called.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from engine.errors import ConfigError
from engine.models.architectures.common import UnsupportedModelError, unsupported
from engine.models.hub import module_weight_files, read_json, weight_files
from engine.models.limits import shape_problem
from engine.models.native_config import load_config, one_line, refuse_unsupported
from engine.models.quantization import describe_quantization
from engine.models.spec import Dtype, ModelSpec
from engine.models.spec.transformers import TransformersSpec
from engine.models.transformers_impl.launcher import Question, describe_on_transformers

ModelImpl = Literal["auto", "native", "transformers"]


class GenerationDefaults(msgspec.Struct, frozen=True):
    eos_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0


def describe_model(
    folder: Path,
    dtype: Dtype | None = None,
    overrides: Mapping[str, Any] | None = None,
    dummy_weights: bool = False,
    quantization: str | None = None,
    has_fp8_cache: bool = False,
    model_impl: ModelImpl = "native",
) -> ModelSpec:
    """With no `dtype` or no `quantization`, the checkpoint's own is used."""
    overrides, spec, native_needs = overrides or {}, None, tuple[str, ...]()
    if model_impl != "transformers":
        try:
            spec = _describe_native(folder, dtype, overrides, dummy_weights, quantization)
        except UnsupportedModelError as refusal:
            if model_impl == "native":
                raise
            native_needs = refusal.needs
    if spec is None:
        spec = _describe_on_transformers(folder, dtype, overrides, quantization, native_needs)
    weights = None if dummy_weights else spec.folder
    spec = msgspec.structs.replace(spec, folder=weights, has_fp8_cache=has_fp8_cache)
    return msgspec.structs.replace(spec, identity=identity_of(spec, folder))


def _describe_on_transformers(
    folder: Path,
    dtype: Dtype | None,
    overrides: Mapping[str, Any],
    quantization: str | None,
    native_needs: tuple[str, ...],
) -> ModelSpec:
    ours = [f"model: our own layers lack {'; '.join(native_needs)}"] if native_needs else []
    try:
        spec = describe_on_transformers(Question(str(folder), dtype, dict(overrides)))
    except UnsupportedModelError as refusal:
        theirs = f"model: on transformers, it would need {'; '.join(refusal.needs)}"
        raise UnsupportedModelError(
            "\n".join([*ours, f"{theirs}. Use another model"]), refusal.needs
        ) from refusal
    if quantization:
        raise ConfigError(
            "quantization: this model runs on transformers, where nothing is quantised."
            " Remove the key"
        )
    assert spec.transformers
    own = msgspec.structs.replace(spec.transformers, native_needs=native_needs)
    return msgspec.structs.replace(spec, transformers=own)


def _describe_native(
    folder: Path,
    dtype: Dtype | None,
    overrides: Mapping[str, Any],
    dummy_weights: bool,
    quantization: str | None,
) -> ModelSpec:
    architecture, keys, config = load_config(folder, overrides)
    refuse_unsupported(config)
    stored = str(keys.get("dtype") or keys.get("torch_dtype"))
    spec = ModelSpec(
        architecture=config.model_type,
        identity="",
        folder=None if dummy_weights else str(folder),
        dtype=dtype or next((d for d in get_args(Dtype) if d == stored), "float32"),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        tied_embeddings=config.tie_word_embeddings,
        prediction_layers=keys.get("num_nextn_predict_layers") or 0,
        **architecture.describe(config)._asdict(),
    )
    if problem := shape_problem(spec):
        raise unsupported(problem)
    # The first releases of compressed-tensors used another key.
    stored_rules = keys.get("quantization_config") or keys.get("compression_config")
    described = describe_quantization(spec, folder, stored_rules, stored, quantization)
    return msgspec.structs.replace(spec, quantization=described)


def generation_defaults(
    folder: Path,
    overrides: Mapping[str, Any],
    tokenizer_eos_id: int | None = None,
    on_transformers: TransformersSpec | None = None,
) -> GenerationDefaults:
    """A fine-tune's configs may name only the end of a document, so the tokenizer's EOS counts."""
    from transformers import GenerationConfig

    path = folder / "generation_config.json"
    stored = read_json(path) if path.is_file() else {}
    if on_transformers:
        keys, vocab_size = json.loads(on_transformers.config), on_transformers.vocab_size
        keys = keys if keys.get("eos_token_id") is not None else keys.get("text_config") or keys
    else:
        _, keys, config = load_config(folder, overrides)
        vocab_size = config.vocab_size
    # transformers would refuse the file for a fault in any key, even in one that we never read.
    used = stored.keys() & {"eos_token_id", *GenerationDefaults.__struct_fields__}
    try:
        generation = GenerationConfig(**{key: stored[key] for key in used})
        given = generation.to_diff_dict()
        eos = overrides.get("eos_token_id", generation.eos_token_id)
        eos = keys.get("eos_token_id") if eos is None else eos
        ids = dict.fromkeys([*(eos if isinstance(eos, list) else [eos]), tokenizer_eos_id])
        # The model can never produce an id outside its vocabulary, and no mask has room for one.
        given["eos_token_ids"] = [i for i in ids if i is not None and 0 <= i < vocab_size]
        return msgspec.convert(given, GenerationDefaults)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise ConfigError(f"model: {path}: {one_line(error)}") from error


def identity_of(spec: ModelSpec, folder: Path) -> str:
    digest = hashlib.sha256(msgspec.json.encode(spec))
    # A hub snapshot's folder names its commit. Elsewhere a file can change in place.
    if spec.folder and folder.parent.name != "snapshots":
        for path in filter(Path.is_file, (*weight_files(folder), *module_weight_files(folder))):
            # A copy can keep a file's time of modification, but not its ctime.
            digest.update(f"{path.name} {path.stat().st_size} {path.stat().st_ctime_ns}".encode())
    return digest.hexdigest()[:16]
