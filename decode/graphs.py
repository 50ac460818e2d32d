"""FULL_DECODE_ONLY: a batch of decode rows alone replays one captured step; others run eagerly."""

import functools
from collections.abc import Callable, Iterable

from decode.buckets import Bucket, Buckets
from engine.protocol.messages import Counters
from engine.runner.model_runner import ModelRunner, Sampled
from engine.scheduling.output import SchedulerOutput


class GraphRunner:
    def __init__(
        self, runner: ModelRunner, capture_sizes: Iterable[int], counters: Counters
    ) -> None:
        self._runner = runner
        self._counters = counters
        backend = runner.backend
        captures = backend.can_capture and (
            runner.group.size == 1 or backend.can_capture_host_calls
        )
        self._buckets = Buckets(runner.settings, capture_sizes if captures else ())
        # Largest first, so that the smaller graphs fit in the memory that it has claimed.
        self._graphs = {bucket: self._capture(bucket) for bucket in reversed(self._buckets.all)}
        runner.streams.mark()()

    def __len__(self) -> int:
        return len(self._graphs)

    def start(self, plan: SchedulerOutput) -> Sampled:
        if not plan.decode_only:
            return self._runner.start(plan)
        rows, tokens, backend = len(plan.rows), plan.tokens, self._runner.backend
        self._counters.decode_rows += rows
        bucket = self._buckets.holding(rows, tokens)
        if bucket is None:
            self._counters.eager_steps += 1
            return self._runner.start(plan)
        self._runner.inputs.fill(plan, *bucket)
        replay = backend.replay if bucket.width == 1 else backend.replay_drafts
        replay(self._graphs[bucket], tokens)
        self._counters.graph_steps += 1
        self._counters.padding_rows += bucket.rows - rows
        return self._runner.finish(plan)

    def _capture(self, bucket: Bucket) -> Callable[[], None]:
        counts = self._runner.inputs.fill(SchedulerOutput(()), *bucket)
        graph = self._runner.backend.capture(functools.partial(self._runner.launch, *counts))
        graph()  # A bucket that cannot replay should fail the start, not a request.
        return graph
