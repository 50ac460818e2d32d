"""A start for an attention backend that replaces only some of a backend's attention kernels."""

from typing import Any

from engine.backends.arguments import AttentionOptions, LayerCache
from engine.backends.base import Attention


class WrappedAttention(Attention):
    """Passes every call on to `inner`. A subclass so keeps that one's layout of the cache."""

    def __init__(self, inner: Attention) -> None:
        self.inner = inner

    def prepare_layer(self, *arguments: Any, **named: Any) -> AttentionOptions:
        return self.inner.prepare_layer(*arguments, **named)

    def allocate_cache(self, *arguments: Any, **named: Any) -> LayerCache:
        return self.inner.allocate_cache(*arguments, **named)

    def read_cache(self, *arguments: Any, **named: Any) -> None:
        self.inner.read_cache(*arguments, **named)

    def write_cache(self, *arguments: Any, **named: Any) -> None:
        self.inner.write_cache(*arguments, **named)

    def rotary_write(self, *arguments: Any, **named: Any) -> None:
        self.inner.rotary_write(*arguments, **named)

    def paged_attention(self, *arguments: Any, **named: Any) -> None:
        self.inner.paged_attention(*arguments, **named)

    def latent_write(self, *arguments: Any, **named: Any) -> None:
        self.inner.latent_write(*arguments, **named)

    def latent_attention(self, *arguments: Any, **named: Any) -> None:
        self.inner.latent_attention(*arguments, **named)

    def index_write(self, *arguments: Any, **named: Any) -> None:
        self.inner.index_write(*arguments, **named)

    def choose_tokens(self, *arguments: Any, **named: Any) -> None:
        self.inner.choose_tokens(*arguments, **named)

    def sparse_attention(self, *arguments: Any, **named: Any) -> None:
        self.inner.sparse_attention(*arguments, **named)
