"""What MTP and EAGLE-3 share: one decoder layer, whose input fuses a state with an embedding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine.backends.arguments import Batch, Cache
from engine.models.layers.base import Linear, resize
from engine.models.layers.builder import ModelBuilder
from engine.models.layers.decoder_layer import DecoderLayer, Stream


class FusedLayer:
    def __init__(self, builder: ModelBuilder, max_samples: int) -> None:
        spec = builder.spec
        self.own = own = spec.shard(builder.rank, builder.ranks)
        self._builder, self._backend = builder, builder.backend
        self._layer = DecoderLayer(builder, spec.layer_prefixes[0], spec.layers[0])
        self.mixer_norm = self._layer.mixer_norm
        self._final_norm = builder.norm("", spec.final_norm, spec.hidden_size)
        self._buffers = {name: builder.buffer(name, b) for name, b in own.token_buffers.items()}
        self._by_sample = {
            n: builder.allocate(max_samples, b) for n, b in own.sample_buffers.items()
        }
        self._token = torch.zeros(1, device=builder.backend.device)

    def resize_buffers(self, max_tokens: int, max_samples: int, *by_sample: Tensor) -> None:
        resize(self._builder.token_buffers, max_tokens)
        resize([*self._by_sample.values(), *by_sample], max_samples)

    def projection(self, name: str) -> Linear:
        """Loads one of the fusion's matrices, which every rank holds whole."""
        assert self.own.fusion
        matrix = self.own.fusion.matrices(self.own.hidden_size, 1)[name]
        weight = self._builder.checkpoint.read_weight(
            f"{name}.weight", (matrix.rows, matrix.columns), range(matrix.rows), matrix.is_dense
        )
        return Linear(self._backend.matmul, self._builder.prepare(weight), None)

    def stream(self, tokens: int) -> Stream:
        residual, x, delta = (self._buffers[name][:tokens] for name in ("residual", "x", "delta"))
        return Stream(self._backend.ops, residual, x, delta)

    def side_by_side(self, embedded: Tensor, states: Tensor) -> Tensor:
        fused = self._buffers["fused"][: len(states)]
        self._backend.runtime.host_call(lambda: torch.cat((embedded, states), 1, out=fused))
        return fused

    def last_states(self, rows: int, is_normed: bool) -> Tensor:
        """Returns the states from which the last pass sampled, after the final norm or before."""
        return self._by_sample["normed" if is_normed else "residual"][:rows]

    def run(
        self,
        stream: Stream,
        x: Tensor,
        caches: Sequence[Cache],
        batch: Batch,
        layer_cached: Callable[[int], None],
    ) -> Tensor | None:
        """Takes the mixer's input. Returns the normed states of the tokens that sample, if any."""
        layer, ops, rows = self._layer, self._backend.ops, len(batch.logit_tokens)
        assert layer.mixer
        layer.mixer.write(x, caches, batch)
        if batch.has_prompts:
            # Only a collective proves that every rank has written its part.
            self._builder.collectives.all_reduce(self._token)
            for index in range(len(caches)):
                layer_cached(index)
        if not rows:
            return None
        residual, mixed, normed = (
            self._by_sample[n][:rows] for n in ("residual", "mixed", "normed")
        )
        ops.select_rows(mixed, layer.mixer.read(x, caches, batch), batch.logit_tokens)
        ops.select_rows(residual, stream.residual, batch.logit_tokens)
        kept = Stream(ops, residual, normed, stream.delta[:rows])
        layer.add_mixed(kept, mixed)
        layer.add_mlp(kept)
        return kept.normed(self._final_norm)
