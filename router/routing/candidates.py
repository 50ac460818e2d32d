"""The ways open to a request, kept as two lists: 128 workers would make 4,096 pairs."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from router.routing.worker_state import WorkerState

# A prefill and a decode worker.
Pair = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Routes:
    lasts: list[WorkerState]  # Where it can end.
    firsts: list[
        WorkerState
    ]  # Who can hand off to those. With none, they compute the prompt themselves.
    broken: Set[Pair] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.lasts)

    @classmethod
    def pairs(
        cls, decodes: list[WorkerState], prefills: list[WorkerState], broken: Set[Pair]
    ) -> "Routes":
        """Without the decode workers that none of the prefill workers reaches."""
        reached = [
            decode
            for decode in decodes
            if not broken or any((p.engine_id, decode.engine_id) not in broken for p in prefills)
        ]
        return cls(reached if prefills else [], prefills, broken)

    def sources(self, last: WorkerState) -> list[WorkerState]:
        if not self.broken:
            return self.firsts
        return [p for p in self.firsts if (p.engine_id, last.engine_id) not in self.broken]

    def among(self, allows: Callable[[WorkerState], bool]) -> "Routes":
        lasts = list(filter(allows, self.lasts))
        if not self.firsts:
            return Routes(lasts, [])
        return Routes.pairs(lasts, list(filter(allows, self.firsts)), self.broken)

    def preferring(self, engine_id: str | None) -> "Routes":
        """Those through one worker, if there are any."""
        if own := [load for load in self.lasts if load.engine_id == engine_id]:
            return Routes(own, self.firsts, self.broken)
        own = [load for load in self.firsts if load.engine_id == engine_id]
        return Routes.pairs(self.lasts, own, self.broken) or self
