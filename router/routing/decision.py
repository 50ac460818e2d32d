"""What a routing policy is given and what it returns."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from router.config import RoutingSettings
from router.routing.candidates import Routes
from router.routing.latency_model import LatencyModel
from router.routing.prefix_index import BlockHasher
from router.routing.request import RoutingRequest
from router.routing.worker_state import PromptCost, WorkerState


class RoutingContext(NamedTuple):
    settings: RoutingSettings
    latency: LatencyModel
    hasher: BlockHasher
    now: float

    def encode_s(self, request: RoutingRequest, worker: WorkerState, cached_tokens: int) -> float:
        """Predicts the time of a worker's vision tower for a prompt."""
        tokens = worker.images.tokens_to_encode(request.record, cached_tokens)
        return tokens * self.latency.images.token_s


class Decision(NamedTuple):
    workers: tuple[WorkerState, ...]  # This is one worker, or a prefill and a decode worker.
    # The first worker computes the prompt at this cost. A policy that predicts nothing gives None.
    cost: PromptCost | None = None
    handoff_s: float | None = None  # An offloaded prompt would have taken this long otherwise.


# A policy gets at least one route, and every worker in the routes has capacity for the request.
# It changes nothing: `WorkerRegistry.record` applies its decision.
Policy = Callable[[RoutingRequest, Routes, RoutingContext], Decision]


def lowest(workers: Iterable[WorkerState], score: Callable[[WorkerState], float]) -> WorkerState:
    """Returns the worker with the lowest score. A tie goes to the one that has waited longest."""
    return min(workers, key=lambda worker: (score(worker), worker.last_decision))
