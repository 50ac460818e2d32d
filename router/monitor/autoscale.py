"""The metrics of `autoscale`. A cluster without the key has none of them."""

from collections.abc import Iterator, Mapping
from typing import get_args

from router.config import ScalingHold
from router.routing.autoscaler import Autoscaler

# Each is a metric's name, its help text, its label, and its values by that label.
_Family = tuple[str, str, str, Mapping[str, float]]


def autoscale_families(autoscaler: Autoscaler) -> Iterator[_Family]:
    if not ((limits := autoscaler.limits) and (decision := autoscaler.decision)):
        return
    progress = autoscaler.progress
    hold = progress.obstacle or decision.hold
    current, wanted = (
        {str(role): count for role, count in counts.items()}
        for counts in (decision.current, decision.wanted)
    )
    bounds = {"min": limits.min_workers, "max": limits.max_workers}
    scalings = {"up": progress.ups, "down": progress.downs}
    holds = {reason: reason == hold for reason in get_args(ScalingHold)}
    yield "kvbaton_autoscale_workers", "Replicas, with those that start.", "role", current
    yield "kvbaton_autoscale_wanted_workers", "Replicas that the load needs.", "role", wanted
    yield "kvbaton_autoscale_limit_workers", "The limits on all replicas.", "bound", bounds
    yield "kvbaton_autoscale_scalings_total", "Changes of size.", "direction", scalings
    yield "kvbaton_autoscale_held", "1 while this keeps it from growing.", "reason", holds
