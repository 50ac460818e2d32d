"""Puts images' features into a step's residual stream. Only the first rank has the features."""

import functools

from torch import Tensor

from engine.backends.arguments import BatchImages
from engine.models.layers.builder import ModelBuilder


class ImageInputs:
    def __init__(self, builder: ModelBuilder) -> None:
        assert builder.spec.vision
        self._collectives, self._mrope = builder.collectives, builder.mrope
        self._host_call = builder.backend.runtime.host_call
        self.deepstack_layers = builder.spec.vision.deepstack_layers

    def resize(self, max_tokens: int) -> None:
        if self._mrope:
            self._mrope.resize(max_tokens)

    def embed(self, residual: Tensor, images: BatchImages) -> None:
        """Replaces the embeddings of the images' tokens, and gives those tokens their angles."""
        if (features := images.features) is not None:
            self._host_call(
                lambda: residual.index_copy_(0, images.tokens, features[0].to(residual))
            )
        self._collectives.broadcast(residual)
        if self._mrope and images.coordinates is not None:
            self._host_call(functools.partial(self._mrope.write, images.tokens, images.coordinates))

    def add_to_output(self, residual: Tensor, images: BatchImages, layer: int) -> None:
        """Comes after each of the first `deepstack_layers`."""
        if images.features is not None:
            own = images.features[1 + layer]
            self._host_call(lambda: residual.index_add_(0, images.tokens, own.to(residual)))
        self._collectives.broadcast(residual)
