"""Finds out whether a model can be served on transformers' modules, and makes its spec if so."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec
import torch

from engine.backends.base import BackendOptions
from engine.backends.reference.backend import reference_backend
from engine.errors import ConfigError
from engine.models.architectures.common import UnsupportedModelError, unsupported
from engine.models.native_config import one_line
from engine.models.pooling.describe import describe_pooling
from engine.models.spec import Dtype, ModelSpec, NormSpec, item_bytes
from engine.models.spec.transformers import TransformersSpec
from engine.models.transformers_impl.comparison import Comparison
from engine.models.transformers_impl.config import (
    build_config,
    model_class,
    quietly,
    read_config,
    stated_positions,
)
from engine.models.transformers_impl.launcher import Answer, Question
from engine.models.transformers_impl.modules import WITHOUT_MASKS, Modules
from engine.models.transformers_impl.probes import PROBE_TOKENS, Probes
from engine.models.transformers_impl.stand_in import LowRankProducts, stand_in_model
from engine.models.transformers_impl.tracing import Trace, trace_model

_SERVED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}
_GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_MAX_POSITIONS = 1 << 24  # Tracing asks each mask about every position.


def answer(question: Question) -> Answer:
    given = Path(question.folder), question.dtype, question.overrides
    try:
        if question.pooling:
            return Answer(describe_pooling(*given, question.pooling))
        return Answer(_describe(*given))
    except UnsupportedModelError as refusal:
        return Answer(needs=refusal.needs)
    except ConfigError as error:
        return Answer(error=str(error))


def _describe(folder: Path, dtype: Dtype | None, overrides: Mapping[str, Any]) -> ModelSpec:
    text = read_config(folder, overrides)
    whole = build_config(text)
    kind, config = model_class(whole)
    keys = json.loads(text)
    keys = (keys.get("text_config") or {}) | {k: v for k, v in keys.items() if v is not None}
    needs = list(_needs_of_checkpoint(keys, kind))
    if structural := list(_needs_of_layers(config)):
        raise unsupported(*structural, *needs)
    try:
        with quietly():
            modules = Modules(stand_in_model(kind, config))
            with LowRankProducts():
                trace = _examine(modules, config.get_text_config(), keys)
    except ImportError as error:
        needs.append(f"a package that is not installed ({one_line(error).partition('. ')[0]})")
        raise unsupported(*needs) from error
    except Exception as error:  # The model's own code may raise anything.
        reason = f"{type(error).__name__}: {one_line(error)[:200]}"
        raise unsupported(
            f"a forward pass on text alone, which fails ({reason})", *needs
        ) from error
    if trace.needs or needs:
        raise unsupported(*trace.needs, *needs)

    stored = keys.get("dtype") or keys.get("torch_dtype")
    dtype = dtype or next((each for each in get_args(Dtype) if each == stored), "float32")
    return ModelSpec(
        architecture=whole.model_type,
        identity="",
        folder=str(folder),
        dtype=dtype,
        vocab_size=trace.vocab_size,
        hidden_size=trace.hidden_size,
        max_positions=trace.max_positions,
        layers=(),
        final_norm=NormSpec("", 0),
        transformers=TransformersSpec(
            config=text,
            body=trace.body,
            unused_modules=trace.unused_modules,
            calls=tuple(trace.calls),
            kv_caches=tuple(trace.caches),
            weight_bytes=sum(each.numel() for each in modules.model.parameters())
            * item_bytes(dtype),
            token_values=max(trace.token_values, trace.hidden_size),
            vocab_size=trace.vocab_size,
            context_limit=trace.context_limit,
            max_step_tokens=trace.max_step_tokens,
        ),
    )


def _needs_of_checkpoint(keys: Mapping[str, Any], kind: Any) -> Iterator[str]:
    classes = keys.get("architectures") or [kind.__name__]
    if not any(name == kind.__name__ or name.endswith(_GENERATING_CLASSES) for name in classes):
        yield f"a head that generates text, which {classes[0]} does not have"
    if keys.get("quantization_config") or keys.get("compression_config"):
        yield "quantised weights (use the model's 16-bit checkpoint)"
    if named := keys.get("transformers_weights"):
        yield f"a file of weights that config.json names ({named})"


def _needs_of_layers(config: Any) -> Iterator[str]:
    """A model with any of these is not run, since a scan at full size would take long."""
    if config.is_encoder_decoder:
        yield "an encoder"
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ()) - _SERVED_LAYERS
    yield from (f"layers of type {each!r}" for each in sorted(kinds))


def _examine(modules: Modules, text_config: Any, keys: Mapping[str, Any]) -> Trace:
    """Each test relies on those before it, so the first that finds a need is the last."""
    positions = min(stated_positions(text_config), _MAX_POSITIONS)
    trace = trace_model(modules, positions)
    if trace.needs:
        return trace
    modules.split(trace.body, trace.unused_modules)
    modules.use_attention(WITHOUT_MASKS)
    probes = Probes(modules, _probe_ids(keys, trace.vocab_size))
    if need := probes.unmet_need():
        trace.needs.append(need)
        return trace
    reason = "a token's result depends on the length of any longer sequence"
    trace.limit(probes.longest_context(trace.max_positions, text_config), reason)
    if trace.max_positions < PROBE_TOKENS:
        trace.needs.append("results that depend on the length of the sequence")
        return trace
    if trace.context_limit and probes.reads_cache_length(positions):
        trace.max_step_tokens = trace.max_positions
    backend = reference_backend(BackendOptions(torch.float32))
    comparison = Comparison(modules, trace.vocab_size, backend)
    if difference := comparison.difference(trace.calls, trace.caches):
        trace.needs.append(f"attention of a kind of its own ({difference})")
    return trace


def _probe_ids(keys: Mapping[str, Any], vocab_size: int) -> torch.Tensor:
    """A prompt may hold any token, so those that the model could treat apart are tried too."""
    special = (keys[key] for key in keys if key.endswith(("_token_id", "_token_index")))
    chosen = [vocab_size - 1, *(i for i in special if isinstance(i, int) and 0 <= i < vocab_size)]
    ids = torch.randint(vocab_size, (PROBE_TOKENS,), generator=torch.Generator().manual_seed(0))
    chosen = list(dict.fromkeys(chosen))[: PROBE_TOKENS - 4]
    ids[3 : 3 + len(chosen)] = torch.tensor(chosen)
    return ids


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        result = answer(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Question))
    sys.stdout.buffer.write(msgspec.msgpack.encode(result))
