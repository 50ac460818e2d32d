"""FULL_DECODE_ONLY: a batch of decode rows alone replays one captured step; others run eagerly."""

import functools
from collections.abc import Callable, Iterable

from engine.messages import Counters
from engine.plan import StepPlan
from engine.runner import ModelRunner, Sampled


class GraphRunner:
    def __init__(
        self, runner: ModelRunner, capture_sizes: Iterable[int], counters: Counters
    ) -> None:
        self._runner = runner
        self._counters = counters
        # By (rows, tokens per row).
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}
        backend = runner.backend
        if backend.can_capture and (runner.group.size == 1 or backend.can_capture_host_calls):
            # Largest first, so that the smaller graphs fit in the memory that it has claimed.
            for rows in sorted(set(capture_sizes), reverse=True):
                self._capture(rows)
            runner.streams.mark()()

    def __len__(self) -> int:
        return len(self._graphs)

    def start(self, plan: StepPlan) -> Sampled:
        if not plan.decode_only:
            return self._runner.start(plan)
        count = len(plan.rows)
        self._counters.decode_rows += count
        bucket = min((rows for rows, _ in self._graphs if rows >= count), default=None)
        if bucket is None:
            self._counters.eager_steps += 1
            return self._runner.start(plan)
        self._runner.inputs.fill(plan, bucket)
        self._runner.backend.replay(self._graphs[bucket, 1], count)
        self._counters.graph_steps += 1
        self._counters.padding_rows += bucket - count
        return self._runner.finish(plan)

    def _capture(self, rows: int) -> None:
        counts = self._runner.inputs.fill(StepPlan(()), rows)
        graph = self._runner.backend.capture(functools.partial(self._runner.launch, *counts))
        graph()  # A bucket that cannot replay should fail the start, not a request.
        self._graphs[rows, 1] = graph
