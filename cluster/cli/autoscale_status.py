"""The line about `autoscale` in `cluster status`."""

from cluster.supervisor.state import AutoscaleStatus

_HOLDS = {
    "max_workers": "it is held at max_workers",
    "shared_hardware": "more would only share this host's cores or GPUs",
    "no_room": "no host has room for more",
    "failed_start": "a new worker failed to start",
}


def describe_autoscale(status: AutoscaleStatus) -> str:
    text = f"autoscale keeps {status.min_workers} to {status.max_workers} workers"
    if wanted := [f"{count} {role}" for role, count in status.wanted.items() if count]:
        text += f". The load needs {' and '.join(wanted)}"
    if status.held_by:
        text += f", but {_HOLDS[status.held_by]}"
    return f"{text}: {status.detail}" if status.detail else text
