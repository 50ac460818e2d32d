"""Chooses and loads the implementation of a model."""

from engine.backends.base import Backend
from engine.distributed.expert_parallel import ExpertParallel
from engine.errors import ConfigError
from engine.models.decoder import Decoder
from engine.models.interface import Collectives, Model
from engine.models.spec import ModelSpec


def load_model(
    spec: ModelSpec,
    backend: Backend,
    group: Collectives,
    max_positions: int,
    max_tokens: int,
    max_samples: int,
    experts: ExpertParallel | None = None,
) -> Model:
    """`max_tokens` and `max_samples` bound one step, and `max_positions` one sequence."""
    if missing := spec.features - backend.features:
        raise ConfigError(
            f"backend: it lacks what a {spec.architecture} model needs"
            f" ({', '.join(sorted(missing))}). Write `backend: auto`"
        )
    if spec.transformers:
        # The import takes seconds, which our own models are spared.
        from engine.models.transformers_impl.model import TransformersModel

        return TransformersModel(spec, backend, max_positions, max_tokens, max_samples)
    return Decoder(spec, backend, group, max_positions, max_tokens, max_samples, experts)
