"""Finds the workers that could take a request, and says how long one without any may wait."""

from collections.abc import Set

from engine.protocol.messages import Role
from router.dispatch.link_health import LinkHealth
from router.dispatch.quarantine import Quarantine
from router.dispatch.request import Request
from router.dispatch.slot_waits import SlotWaits
from router.errors import ApiError, no_worker
from router.routing.autoscaler import Autoscaler
from router.routing.candidates import Routes
from router.routing.registry import WorkerRegistry
from router.routing.role_balancer import RoleBalancer
from router.routing.worker_state import WorkerState

# After this many failed handoffs in a row, a decode worker prefills the request itself.
_MAX_FAILED_HANDOFFS = 2
# One without the vision tower cannot do that for a prompt with images, which fails after this many.
_MAX_FAILED_IMAGE_HANDOFFS = 5
_NO_TOWER = "Only a prefill worker can encode this request's images"


class RouteFinder:
    def __init__(
        self,
        registry: WorkerRegistry,
        link_health: LinkHealth,
        roles: RoleBalancer,
        autoscaler: Autoscaler,
        quarantine: Quarantine,
        slot_waits: SlotWaits,
        failover_timeout_s: float,
    ) -> None:
        self.failover_timeout_s = failover_timeout_s
        self._registry, self._link_health = registry, link_health
        self._roles, self._autoscaler = roles, autoscaler
        self._quarantine, self._slot_waits = quarantine, slot_waits

    def routes(self, request: Request, closed: Set[str]) -> Routes:
        """A `closed` worker gets a request only if no other could ever take it."""
        barred = self._link_health.unchecked_workers
        if leaving := self._roles.leaving or self._autoscaler.leaving:
            barred = barred.union(leaving)
        if closed and (routes := self._routes_without(request, barred.union(closed))):
            return routes
        return self._routes_without(request, barred)

    def allowed_now(self, request: Request, routes: Routes) -> Routes:
        routes = self._quarantine.isolate(request, routes)
        return routes and self._slot_waits.with_slot(request, routes)

    def failover_error(self, request: Request, waited_s: float) -> ApiError | None:
        """Returns the error for a request that no worker can take, or None if it should wait."""
        registry, timeout_s = self._registry, self.failover_timeout_s
        role, version = registry.final_role, request.parent.model_version
        if request.record.images:
            decodes = self._answering("decode", version)
            if decodes and not any(worker.encodes_images for worker in decodes):
                return self._tower_error(request, waited_s)
        if not (timeout_s and registry.expected_workers(role, version)):
            return no_worker(role)
        if waited_s >= timeout_s:
            return ApiError(503, f"No {role} worker came back in {timeout_s:g} s.")
        return None

    def _routes_without(self, request: Request, barred: Set[str]) -> Routes:
        record, version = request.record, request.parent.model_version
        workers = self._registry.workers.items()
        return (Routes.find_for_images if record.images else Routes.find)(
            [w for name, w in workers if w.model_version == version and name not in barred],
            self._link_health.down_links,
            request.tokens,
            final_tokens=len(record.prompt_ids) + record.params.max_tokens,
            may_hand_off=request.failed_handoffs < _MAX_FAILED_HANDOFFS,
        )

    def _answering(self, role: Role, version: int) -> list[WorkerState]:
        return [w for w in self._registry.answering(role) if w.model_version == version]

    def _tower_error(self, request: Request, waited_s: float) -> ApiError | None:
        """It is for a request whose images the decode workers that answer cannot encode."""
        version, timeout_s = request.parent.model_version, self.failover_timeout_s
        prefills = self._answering("prefill", version)
        expected = self._registry.expected_workers("prefill", version)
        if not prefills:
            lack = "none is available"
        elif (most := max(worker.capacity.tokens for worker in prefills)) < request.tokens:
            lack = f"the largest holds only {most} of its {request.tokens} tokens"
            expected -= len(prefills)
        else:
            lack = "none has a working link to a decode worker"
        if not (timeout_s and expected):
            return ApiError(503, f"{_NO_TOWER}, and {lack}. See `cluster status`.")
        if waited_s >= timeout_s:
            return ApiError(503, f"{_NO_TOWER}, and {lack}. It has waited {timeout_s:g} s.")
        return None


def handoff_error(request: Request, failure: str) -> ApiError | None:
    """Returns the error for a request that is not to be tried again after this failed handoff."""
    if not request.record.images or request.failed_handoffs < _MAX_FAILED_IMAGE_HANDOFFS:
        return None
    times = f"its handoff has failed {request.failed_handoffs} times in a row"
    return ApiError(503, f"{_NO_TOWER}, and {times} ({failure}).")
