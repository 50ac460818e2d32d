"""The metrics of the routers, the dispatcher, the supervisor and `cluster apply`."""

from collections.abc import Iterator, Mapping

from router.config import ClusterView

# Each is a metric's name, its help text, its label if it has one, and its values by that label.
_Family = tuple[str, str, str | None, Mapping[str, float]]


def control_plane_families(cluster: ClusterView) -> Iterator[_Family]:
    routers, changes = cluster.routers, cluster.changes
    for name, text, value in (
        ("router_restarts_total", "The routers' restarts.", sum(r.restarts for r in routers)),
        ("dispatcher_restarts_total", "The dispatcher's restarts.", cluster.dispatcher_restarts),
        ("supervisor_restarts_total", "Supervisors replaced.", cluster.supervisor_restarts),
        ("apply_in_progress", "1 while `cluster apply` is at work.", changes.is_under_way),
    ):
        yield f"kvbaton_{name}", text, None, {"": value}
    ready = {router.name: router.is_ready for router in routers}
    outcomes = {"applied": changes.applied, "rolled_back": changes.rolled_back}
    yield "kvbaton_router_up", "1 while the router serves.", "router", ready
    yield "kvbaton_applies_total", "Changes that `cluster apply` has ended.", "outcome", outcomes
