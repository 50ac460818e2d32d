"""One layer of the decoder: its sublayers, and how their results join the residual."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from torch import Tensor

from engine.backends.arguments import Norm
from engine.backends.base import Ops
from engine.models.layers.attention import Attention
from engine.models.layers.base import FeedForward, Mixer
from engine.models.layers.builder import ModelBuilder, SublayerBuilder
from engine.models.layers.mla import Mla
from engine.models.layers.mlp import Mlp
from engine.models.layers.moe import FusedMoe, ParallelMoe
from engine.models.layers.short_conv import ShortConv
from engine.models.layers.ssm import Ssm
from engine.models.spec import (
    AttentionSpec,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    ParallelMoeSpec,
    ShortConvSpec,
    SsmSpec,
    SublayerSpec,
)

# The class that computes each kind of sublayer.
_SUBLAYERS: Mapping[type[SublayerSpec], Callable[[SublayerBuilder[Any]], Any]] = MappingProxyType(
    {
        AttentionSpec: Attention,
        MlaSpec: Mla,
        SsmSpec: Ssm,
        ShortConvSpec: ShortConv,
        MlpSpec: Mlp,
        MoeSpec: FusedMoe,
        ParallelMoeSpec: ParallelMoe,
    }
)


@dataclass
class Stream:
    """A step's residual stream. A result waits in `delta`, so that the next norm can add it."""

    ops: Ops
    residual: Tensor
    x: Tensor
    delta: Tensor
    has_delta: bool = False

    def normed(self, norm: Norm | None) -> Tensor:
        assert norm is not None
        self.ops.add_norm(self.x, self.residual, self.delta if self.has_delta else None, norm)
        self.has_delta = False
        return self.x

    def summed(self, scale: float = 1.0) -> Tensor:
        """Adds the waiting result without a norm, and multiplies the sum by `scale`."""
        self.ops.scale_add(self.residual, scale, self.delta if self.has_delta else None)
        self.has_delta = False
        return self.residual


class DecoderLayer:
    def __init__(self, builder: ModelBuilder, prefix: str, spec: LayerSpec) -> None:
        def sublayer(of: SublayerSpec | None) -> Any:
            return _SUBLAYERS[type(of)](SublayerBuilder(builder, prefix, of)) if of else None

        def norm(of: NormSpec | None) -> Norm | None:
            return builder.norm(prefix, of, builder.spec.hidden_size) if of else None

        self._collectives, self._output_scale = builder.collectives, spec.output_scale
        self.mixer: Mixer | None = sublayer(spec.mixer)
        self._mlp: FeedForward | None = sublayer(spec.mlp)
        self._parallel_moe: ParallelMoe | None = sublayer(spec.parallel_moe)
        self.mixer_norm, self._mlp_norm = norm(spec.mixer_norm), norm(spec.mlp_norm)
        self._mixer_output_norm = norm(spec.mixer_output_norm)
        self._mlp_output_norm = norm(spec.mlp_output_norm)
        self.scalar = 1.0
        if spec.scalar_name:
            self.scalar = float(builder.checkpoint.read_tensor(prefix + spec.scalar_name, (1,)))

    def add_mixed(self, stream: Stream, mixed: Tensor) -> None:
        """Takes what the mixer's `read` returned."""
        assert self.mixer is not None
        self._collectives.all_reduce(self.mixer.output(stream.delta, mixed))
        self._finish_delta(stream, self._mixer_output_norm)

    def add_mlp(self, stream: Stream) -> None:
        if not self._mlp:
            return
        self._mlp(stream.delta, stream.normed(self._mlp_norm))
        self._collectives.all_reduce(stream.delta)
        if self._parallel_moe:
            self._parallel_moe(stream.delta, stream.residual)
        self._finish_delta(stream, self._mlp_output_norm)

    def _finish_delta(self, stream: Stream, norm: Norm | None) -> None:
        if norm:
            stream.ops.add_norm(stream.delta, stream.delta, None, norm)
        if self._output_scale != 1:
            stream.ops.scale_add(stream.delta, self._output_scale)
        stream.has_delta = True
