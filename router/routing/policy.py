"""The table of routing policies, and the two baselines that ignore caches."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from router.routing.cache_aware import cache_aware
from router.routing.candidates import Routes
from router.routing.decision import Decision, Policy, RoutingContext, lowest
from router.routing.request import RoutingRequest
from router.routing.worker_state import WorkerState


def round_robin(request: RoutingRequest, routes: Routes, context: RoutingContext) -> Decision:
    """Chooses the workers that have waited longest for a request."""
    return _by_score(routes, lambda worker: 0)


def least_loaded(request: RoutingRequest, routes: Routes, context: RoutingContext) -> Decision:
    """Chooses the workers whose requests hold the fewest blocks."""
    return _by_score(routes, lambda worker: worker.blocks)


def _by_score(routes: Routes, score: Callable[[WorkerState], float]) -> Decision:
    target = lowest(routes.targets, score)
    if not routes.sources:
        return Decision((target,))
    return Decision((lowest(routes.sources_for(target), score), target))


# The keys are the values of `router.policy` in a cluster file.
POLICIES: Mapping[str, Policy] = MappingProxyType(
    {"cache_aware": cache_aware, "least_loaded": least_loaded, "round_robin": round_robin}
)
