"""Divides a model's experts among a replica's ranks, and sizes the buffers that this takes.

Planning reads this, so it imports no torch. engine/distributed/ allocates what it declares.
"""

import math
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from engine.backends.registry import backend_info
from engine.config import EngineSettings
from engine.errors import ConfigError
from engine.models.spec import ModelSpec, MoeSpec, item_bytes

Sublayer = TypeVar("Sublayer")

# So many rows keep a GPU's matrix products busy, so a larger round would only take memory.
_MOST_ROUND_ROWS = 1 << 15
_INDEX_BYTES = 64  # Each row has a few indices beside it, and a backend sorts the rows by expert.


def divide_experts(model: ModelSpec, ranks: int, redundant: int) -> ModelSpec:
    """Gives each of `ranks` ranks an equal number of whole experts, `redundant` copies included.

    The result counts one rank's experts among its weights, at any TP size.
    """
    counts = {each.count for each in model.sublayers if isinstance(each, MoeSpec)}
    if not counts:
        has_none = "runs on transformers' modules" if model.transformers else "has no experts"
        raise ConfigError(
            f"enable_expert_parallel: this {model.architecture} model {has_none}. Remove the key"
        )
    if ranks == 1:
        return model
    for count in sorted(counts):
        _require_equal_shares(count, ranks, redundant)

    def divided(sublayer: Sublayer) -> Sublayer:
        if not isinstance(sublayer, MoeSpec):
            return sublayer
        return replace(sublayer, slots_per_rank=(sublayer.count + redundant) // ranks)

    layers = tuple(
        replace(layer, mlp=divided(layer.mlp), parallel_moe=divided(layer.parallel_moe))
        for layer in model.layers
    )
    return replace(model, layers=layers)


def _require_equal_shares(count: int, ranks: int, redundant: int) -> None:
    key, most = "eplb_config.num_redundant_experts", count * (ranks - 1)
    if redundant > most:
        raise ConfigError(
            f"{key}: with {most}, each of the {ranks} ranks already holds all {count} experts."
            " Lower it"
        )
    if missing := -(count + redundant) % ranks:
        if redundant:
            raise ConfigError(
                f"{key}: {ranks} ranks cannot divide {count} experts and {redundant} copies."
                f" Write {redundant + missing}"
            )
        raise ConfigError(
            f"enable_expert_parallel: {ranks} ranks cannot divide {count} experts. Change"
            " data_parallel_size or tensor_parallel_size, or write `enable_eplb: true` and"
            f" `eplb_config: {{num_redundant_experts: {missing}}}`"
        )


def require_movable_experts(backend: str) -> None:
    if "movable_experts" not in backend_info(backend).features:
        raise ConfigError(
            f"enable_eplb: the backend {backend} cannot move experts. Remove the key, or write"
            " `backend: auto`"
        )


class DispatchSizes(NamedTuple):
    """One rank's buffers for a kind of layer. A row is one token's input to one expert."""

    rows: int  # A rank sends, and its experts take, at most so many rows at a time.
    values: dict[str, int]  # Each buffer of activations holds so many.


def dispatch_sizes(engine: EngineSettings, spec: MoeSpec) -> DispatchSizes:
    tp_size = engine.shard.ranks
    ranks, width = engine.replica.groups * tp_size, spec.latent_size or engine.model.hidden_size
    own_rows = math.ceil(engine.max_step_tokens / tp_size) * spec.chosen
    # Up to twice its share reaches a rank in one round. More than that takes further rounds.
    rows = max(min(2 * own_rows, _MOST_ROUND_ROWS), 2 * ranks)
    if engine.capture_sizes and backend_info(engine.backend).is_async:
        # A graph has one round, in which every choice of every rank might be for this one.
        bucket_tokens = min(max(engine.capture_sizes), engine.max_samples)
        rows = max(rows, ranks * math.ceil(bucket_tokens / tp_size) * spec.chosen)
    inner = spec.expert.inner_size
    values = {
        "inputs": rows * width,
        "gate_up": rows * spec.expert.activation.inputs * inner,
        "gated": rows * inner,
        "outputs": rows * width,
        "results": own_rows * width,
    }
    return DispatchSizes(rows, values)


def dispatch_bytes(engine: EngineSettings) -> int:
    """Returns what a rank needs for divided experts, beyond its weights and `activation_bytes`."""
    model = engine.model
    divided = [s for s in model.sublayers if isinstance(s, MoeSpec) and s.slots_per_rank]
    if not divided:
        return 0
    sizes = [dispatch_sizes(engine, spec) for spec in divided]
    values = {name: max(each.values[name] for each in sizes) for name in sizes[0].values}
    if backend_info(engine.backend).device == "cuda":
        total = item_bytes(model.dtype) * sum(values.values())
        if model.quantization:  # Inputs may be rounded to bytes, in up to twice the space.
            total += 2 * max(values["inputs"], values["gated"])
    else:  # `Matmul.run_choices` holds the outputs twice for a moment.
        total = 4 * (sum(values.values()) + values["outputs"])
    total += _INDEX_BYTES * max(each.rows for each in sizes)
    return total + (_moving_bytes(model) if engine.replica.eplb else 0)


def _moving_bytes(model: ModelSpec) -> int:
    """A rank may take in all of its experts of one layer, while it sends one at a time."""
    most = 0
    for prefix, layer in zip(model.layer_prefixes, model.layers, strict=True):
        for spec in layer.sublayers:
            if not (isinstance(spec, MoeSpec) and spec.slots_per_rank):
                continue
            size_bytes, first = 0, f"{prefix}{spec.prefix}{spec.expert.name}.0."
            for name, matrix in spec.expert.matrices(spec.latent_size or model.hidden_size).items():
                scheme = model.quantization and model.quantization.scheme(first + name)
                if scheme and scheme.format in model.held_formats:
                    size_bytes += scheme.size_bytes(matrix.rows, matrix.columns)
                else:
                    size_bytes += matrix.rows * matrix.columns * item_bytes(model.dtype)
            most = max(most, (spec.slots_per_rank + 1) * size_bytes)
    return most
