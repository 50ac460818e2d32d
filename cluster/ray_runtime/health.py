"""Noticing that a cluster's Ray is lost. Left alone, Ray ends us a minute later without a cause."""

import asyncio

from cluster.ray_runtime.bootstrap import PrivateRay
from cluster.ray_runtime.nodes import Nodes

_GCS_SILENCE_S = 40  # This leaves time to finish the running requests within Ray's minute.


async def until_ray_is_lost(nodes: Nodes, private: PrivateRay | None) -> str:
    """Keeps `nodes` up to date, and returns the cause once Ray can place no more processes.

    The head of somebody else's Ray may come back with its state, so that Ray's own timeout decides
    how long it may be silent.
    """
    silent_s = 0
    asking = asyncio.create_task(nodes.refresh())
    try:
        while not private or silent_s < _GCS_SILENCE_S:
            await asyncio.sleep(1)
            if private and (loss := private.loss()):
                return loss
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
