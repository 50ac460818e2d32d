"""Noticing that a cluster's Ray is lost. Left alone, Ray ends us a minute later without a cause."""

import asyncio
import contextlib

import psutil

from cluster.host.processes import ProcessId
from cluster.ray_runtime.nodes import Nodes

_GCS_SILENCE_S = 40  # This leaves time to stop the cluster within Ray's minute.


def _own_ray_processes() -> dict[str, ProcessId]:
    """Returns the processes that a private Ray cannot do without. Another's Ray has none here."""
    found = {}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() in ("gcs_server", "raylet"):
                found[child.name()] = ProcessId.of(child)
    return found


async def until_ray_is_lost(nodes: Nodes) -> str:
    """Keeps `nodes` up to date, and returns the cause once Ray can place no more processes."""
    processes, silent_s = _own_ray_processes(), 0
    asking = asyncio.create_task(nodes.refresh())
    try:
        while silent_s < _GCS_SILENCE_S:
            await asyncio.sleep(1)
            for name, process in processes.items():
                if not process.find():
                    return f"Ray's {name} (pid {process.pid}) died"
            # Silence is counted in rounds, so that a supervisor that was paused blames nobody.
            silent_s += 1
            if asking.done():
                silent_s = silent_s if asking.exception() else 0
                asking = asyncio.create_task(nodes.refresh())
            if not nodes.local.is_alive:
                return "Ray has given up this host's node"
        return f"Ray's head (its gcs_server) has not answered for {_GCS_SILENCE_S} s"
    finally:
        asking.cancel()
