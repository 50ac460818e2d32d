"""Makes a pooling model's spec, from transformers' modules on the meta device."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from engine.errors import ConfigError
from engine.models.architectures.common import unsupported
from engine.models.native_config import one_line
from engine.models.spec import Dtype, ModelSpec, NormSpec, item_bytes
from engine.models.spec.pooling import PoolingSpec
from engine.models.spec.transformers import TransformersSpec
from engine.models.transformers_impl.config import (
    build_config,
    pooling_class,
    quietly,
    read_config,
    stated_positions,
)
from engine.models.transformers_impl.stand_in import meta_model

# With any of these, a logit is not just a final state times a row of the output head.
_LOGIT_KEYS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


def describe_pooling(
    folder: Path, dtype: Dtype | None, overrides: Mapping[str, Any], pooling: PoolingSpec
) -> ModelSpec:
    text = read_config(folder, overrides)
    config, keys = build_config(text), json.loads(text)
    if keys.get("quantization_config") or keys.get("compression_config"):
        raise unsupported("quantised weights (use the model's 16-bit checkpoint)")
    kind = pooling_class(config, pooling.head)
    try:
        with quietly():
            model = meta_model(kind, config)
        vocab_size, width = model.get_input_embeddings().num_embeddings, config.hidden_size
    except Exception as error:  # The model's own code may raise anything.
        reason = f"{type(error).__name__}: {one_line(error)[:200]}"
        raise unsupported(f"a model of text that transformers can build ({reason})") from error
    _require_head(config, pooling, vocab_size)
    stored = keys.get("dtype") or keys.get("torch_dtype")
    dtype = dtype or next((each for each in get_args(Dtype) if each == stored), "float32")
    dimensions = _dimensions(pooling, width)
    values = sum(each.numel() for each in model.parameters())
    widths = [getattr(module, "out_features", 0) for module in model.base_model.modules()]
    return ModelSpec(
        architecture=config.model_type,
        identity="",
        folder=str(folder),
        dtype=dtype,
        vocab_size=vocab_size,
        hidden_size=width,
        max_positions=_steady_positions(config) - first_position(model),
        layers=(),
        final_norm=NormSpec("", 0),
        transformers=TransformersSpec(
            config=text,
            body="",
            # BERT's own pooler serves only its classifier, so a checkpoint may lack it.
            unused_modules=("pooler",) if pooling.head == "pooler" else (),
            calls=(),
            kv_caches=(),
            weight_bytes=values * item_bytes(dtype),
            token_values=max(width, *widths),
            vocab_size=0,  # It computes no logits.
        ),
        pooling=replace(pooling, dimensions=dimensions),
    )


def first_position(model: Any) -> int:
    """RoBERTa and its kin number their positions from just after the padding's id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_id = getattr(table, "padding_idx", None)
    return 0 if padding_id is None else int(padding_id) + 1


def _steady_positions(config: Any) -> int:
    """With `longrope`, one longer input would change the frequencies for its whole batch."""
    rope, positions = getattr(config, "rope_parameters", None) or {}, stated_positions(config)
    if rope.get("rope_type") != "longrope":
        return positions
    return int(rope.get("original_max_position_embeddings") or positions)


def _require_head(config: Any, pooling: PoolingSpec, vocab_size: int) -> None:
    if pooling.head == "classifier" and config.num_labels != 1:
        raise unsupported(f"a route that classifies, since it has {config.num_labels} labels")
    if pooling.head == "answers":
        if keys := [key for key in _LOGIT_KEYS if getattr(config, key, None) not in (None, 1)]:
            raise unsupported(f"a score from logits that have {keys[0]}")
        if not all(0 <= token_id < vocab_size for token_id in pooling.answer_ids):
            raise ConfigError(f"model: it has no tokens {pooling.answer_ids} to score by")


def _dimensions(pooling: PoolingSpec, width: int) -> int:
    size = width * len(pooling.modes) or 1
    for module in pooling.modules:
        if module.kind != "Normalize":
            if module.in_features != size:
                raise ConfigError(
                    f"model: its module in {module.path} takes {module.in_features} numbers, but"
                    f" is given {size}"
                )
            size = module.out_features
    if pooling.task == "score" and size != 1:
        raise unsupported(f"a route that classifies, since it has {size} labels")
    return size
