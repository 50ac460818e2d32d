"""Why a supervisor cannot go on, and whether the cluster then ends or gets another."""

from cluster.supervisor.restarts import MAX_FAILED_STARTS
from cluster.supervisor.state import ClusterError


class Stopped(Exception):
    """The cluster was told to stop."""


class RayLost(Exception):
    """Ray can place no more processes. The argument says why."""


def leaves_to_standby(error: BaseException, phase: str, failed_starts: int) -> bool:
    """Decides for a cluster that has served, has `failover`, and has not been told to stop."""
    if isinstance(error, Stopped):
        return False
    if phase == "starting":
        return failed_starts + 1 < MAX_FAILED_STARTS
    # A ClusterError is a verdict on the cluster, such as that its router cannot start. Anything
    # else is a fault of this process, which must not cost the streams that are running.
    return not isinstance(error, ClusterError)
