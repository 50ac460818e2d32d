"""The routes that are open to a request.

They are kept as two lists of workers, because 128 workers would make 4,096 pairs.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from router.routing.worker_state import WorkerState

# A link is named by the engine ids of its prefill worker and its decode worker.
Link = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Routes:
    targets: list[WorkerState]  # The request can finish on any of these workers.
    # These prefill workers can hand off to a target. With none, the target computes the prompt.
    sources: list[WorkerState]
    down_links: Set[Link] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.targets)

    @classmethod
    def find(
        cls,
        workers: Sequence[WorkerState],
        down_links: Set[Link],
        tokens: int,
        final_tokens: int,
        may_hand_off: bool,
    ) -> "Routes":
        """Returns the routes that could take a request if no worker were busy."""
        prefills = [w for w in workers if not w.decodes and tokens <= w.capacity.tokens]
        if prefills and tokens + 1 >= final_tokens:  # The next token is the last.
            return cls(prefills, [])
        decodes = [w for w in workers if w.decodes and final_tokens <= w.capacity.tokens]
        handoffs = cls._handoffs(decodes, prefills if may_hand_off else [], down_links)
        return handoffs or cls(decodes, [])

    @classmethod
    def find_for_images(
        cls,
        workers: Sequence[WorkerState],
        down_links: Set[Link],
        tokens: int,
        final_tokens: int,
        may_hand_off: bool,
    ) -> "Routes":
        """As `find`, but only a worker with the vision tower computes the prompt.

        If no decode worker has one, the request is handed off whatever `may_hand_off` says.
        """
        encoders = [worker for worker in workers if worker.encodes_images]
        if not may_hand_off and (
            own := cls.find(encoders, down_links, tokens, final_tokens, False)
        ):
            return own
        usable = [worker for worker in workers if worker.decodes or worker.encodes_images]
        routes = cls.find(usable, down_links, tokens, final_tokens, may_hand_off=True)
        return routes if routes.sources else routes.among(lambda worker: worker.encodes_images)

    def sources_for(self, target: WorkerState) -> list[WorkerState]:
        if not self.down_links:
            return self.sources
        return [s for s in self.sources if (s.engine_id, target.engine_id) not in self.down_links]

    def among(self, allows: Callable[[WorkerState], bool]) -> "Routes":
        targets = list(filter(allows, self.targets))
        if not self.sources:
            return Routes(targets, [])
        return self._handoffs(targets, list(filter(allows, self.sources)), self.down_links)

    def preferring(self, engine_id: str | None) -> "Routes":
        """Returns the routes through one worker if there are any, and otherwise all routes."""
        if targets := [worker for worker in self.targets if worker.engine_id == engine_id]:
            return Routes(targets, self.sources, self.down_links)
        sources = [worker for worker in self.sources if worker.engine_id == engine_id]
        return self._handoffs(self.targets, sources, self.down_links) or self

    @classmethod
    def _handoffs(
        cls, decodes: list[WorkerState], prefills: list[WorkerState], down_links: Set[Link]
    ) -> "Routes":
        """Leaves out the decode workers that none of the prefill workers can reach."""
        reached = [
            decode
            for decode in decodes
            if not down_links
            or any((prefill.engine_id, decode.engine_id) not in down_links for prefill in prefills)
        ]
        return cls(reached if prefills else [], prefills, down_links)
