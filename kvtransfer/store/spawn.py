"""Starts one of the KV store's processes, with none of the user's settings for Mooncake."""

import os
from typing import IO

import msgspec

from engine.child_process import ChildProcess, start_child


def spawn(
    module: str,
    settings: msgspec.Struct,
    log: IO[bytes] | None = None,
    files: tuple[int, ...] = (),
    stall_timeout_s: float | None = None,
) -> ChildProcess:
    # Mooncake takes hundreds of variables, and some would open ports that are in no plan.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MC_", "MOONCAKE_"))}
    environment["MC_LOG_LEVEL"] = "WARNING"
    return start_child(
        module,
        settings,
        stall_timeout_s=stall_timeout_s,
        environment=environment,
        log=log,
        files=files,
    )
