"""Times calls on a backend's device."""

import statistics
import time
from collections.abc import Callable

from engine.backends.runtime import Runtime

_ROUNDS = 3


class Timer:
    def __init__(self, runtime: Runtime, repeats: int) -> None:
        self._runtime, self._repeats = runtime, repeats
        # Graphs are kept, because their shared pool lasts only as long as one of them.
        self._graphs: list[Callable[[], None]] = []

    def time_s(self, call: Callable[[], object], repeats: int = 0) -> float:
        """Returns the median of a few rounds of calls back to back, after one to warm up."""
        times_s = []
        for calls in (1, *[repeats or self._repeats] * min(_ROUNDS, self._repeats)):
            started = time.perf_counter()
            for _ in range(calls):
                call()
            self._runtime.record_event()()
            times_s.append((time.perf_counter() - started) / calls)
        return statistics.median(times_s[1:])

    def replayed_s(self, call: Callable[[], object]) -> float:
        """Times a graph, because the host takes longer to launch a short kernel than it runs."""

        def calls() -> None:
            for _ in range(self._repeats):
                call()

        self._graphs.append(self._runtime.capture(calls))
        return self.time_s(self._graphs[-1], 1) / self._repeats
