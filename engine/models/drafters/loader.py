"""Loads a drafter's model beside the one that it drafts for."""

from engine.backends.base import Backend
from engine.models.decoder import Decoder
from engine.models.drafters.draft_model import SmallDecoder
from engine.models.drafters.eagle3 import Eagle3
from engine.models.drafters.interface import DraftModel
from engine.models.drafters.mtp import Mtp
from engine.models.interface import Collectives, Model
from engine.models.layers.builder import ModelBuilder
from engine.models.spec import ModelSpec
from engine.models.spec.fusion import MtpSpec


def load_drafter(
    spec: ModelSpec,
    target: Model,
    backend: Backend,
    group: Collectives,
    max_positions: int,
    max_tokens: int,
    max_samples: int,
) -> DraftModel:
    """Its experts are never divided among groups, so it needs no ranks but those of `group`."""
    if spec.fusion is None:
        return SmallDecoder(Decoder(spec, backend, group, max_positions, max_tokens, max_samples))
    assert isinstance(target, Decoder)
    builder = ModelBuilder(spec, backend, group, max_positions, max_tokens)
    if isinstance(spec.fusion, MtpSpec):
        return Mtp(builder, spec.fusion, target, max_samples)
    return Eagle3(builder, spec.fusion, target, max_samples)
