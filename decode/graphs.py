"""FULL_DECODE_ONLY: a batch of decode rows alone replays one captured step; others run eagerly."""

import functools
from collections.abc import Iterable, Sequence

from decode.buckets import Bucket, Buckets
from engine.backends.runtime import Graph
from engine.protocol.messages import Counters
from engine.runner.model_runner import ModelRunner, PendingResult
from engine.runner.recorded_steps import OnLayerCached, ignore_layer
from engine.scheduling.output import SchedulerOutput, StepSize


def _can_capture(runner: ModelRunner) -> bool:
    model, runtime = runner.settings.own_model, runner.runtime
    if model.makes_host_calls and not runtime.can_capture_host_calls:
        return False
    return model.can_be_captured and runtime.can_capture


class GraphRunner:
    def __init__(
        self, runner: ModelRunner, capture_sizes: Iterable[int], counters: Counters
    ) -> None:
        self._runner, self._runtime = runner, runner.runtime
        self._counters = counters
        self._buckets = Buckets(runner.settings, capture_sizes if _can_capture(runner) else ())
        self._drafter_graphs = 0
        # The largest comes first, so that the smaller graphs fit in the memory that it has claimed.
        self._graphs = {bucket: self._capture(bucket) for bucket in reversed(self._buckets.all)}
        self._runtime.record_event()()

    def __len__(self) -> int:
        return len(self._graphs) + self._drafter_graphs

    def start(
        self, output: SchedulerOutput, layer_cached: OnLayerCached = ignore_layer
    ) -> PendingResult:
        """Queues one step. Only a step with a prompt in it reports its layers."""
        if not output.decode_only:
            return self._runner.start(output, layer_cached)
        step, rows = output.model_input, len(output.model_input.starts)
        bucket = self._bucket(step.sizes or [output.size])
        if not step.is_dummy:
            self._count(rows, bucket)
        if bucket is None:
            return self._runner.start(output)
        self._runner.fill(output, bucket.rows, bucket.width)
        self._runtime.replay(self._graphs[bucket], output.tokens)
        return self._runner.finish(output)

    def _bucket(self, sizes: Sequence[StepSize]) -> Bucket | None:
        """`sizes` has the step of each group in lockstep."""
        if not all(size.decode_only for size in sizes):
            return None
        # Which group has which step does not matter, so it is kept out of the cache's key.
        return self._buckets.holding(*sorted({(size.rows, size.tokens) for size in sizes}))

    def _count(self, rows: int, bucket: Bucket | None) -> None:
        self._counters.decode_rows += rows
        if bucket is None:
            self._counters.eager_steps += 1
        else:
            self._counters.graph_steps += 1
            self._counters.padding_rows += bucket.rows - rows

    def _capture(self, bucket: Bucket) -> Graph:
        padding_alone = SchedulerOutput.of((), self._runner.capacity.block_size)
        shape = self._runner.fill(padding_alone, bucket.rows, bucket.width)
        step = functools.partial(self._runner.launch, shape)
        graph = self._runtime.capture(step, tokens_per_row=bucket.width)
        graph()  # A bucket that cannot replay should fail the start, not a request.
        if self._runner.drafter:
            self._drafter_graphs += self._runner.drafter.capture(shape)
        return graph
