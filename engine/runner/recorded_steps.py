"""Keeps the kernel calls of recent eager steps, so that one of the same shape needs no Python.

On a CPU, making a step's calls takes as long as several prompt tokens, and only one core can do it.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable

from engine.backends.runtime import Graph, Runtime

# It hears of each layer once that layer's KV has been queued.
OnLayerCached = Callable[[int], None]

_KEPT_SHAPES = 64


def ignore_layer(layer: int) -> None:
    """Stands for an OnLayerCached when nobody listens."""


class RecordedSteps:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._recordings: OrderedDict[Hashable, Graph] = OrderedDict()
        self._layer_cached: OnLayerCached = ignore_layer

    def run(
        self, shape: Hashable, launch: Callable[[OnLayerCached], None], layer_cached: OnLayerCached
    ) -> None:
        """`shape` must hold all that the calls of `launch` depend on."""
        if shape not in self._recordings:
            self._recordings[shape] = self._runtime.capture(lambda: launch(self._record_layer))
            if len(self._recordings) > _KEPT_SHAPES:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(shape)
        self._layer_cached = layer_cached
        self._recordings[shape]()

    def _record_layer(self, layer: int) -> None:
        self._runtime.host_call(functools.partial(self._report_layer, layer))

    def _report_layer(self, layer: int) -> None:
        self._layer_cached(layer)
