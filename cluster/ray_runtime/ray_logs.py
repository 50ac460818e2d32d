"""What Ray logs: the bounds of a private Ray's own files, and what goes into our logs."""

import contextlib
import logging
import os
import re
from pathlib import Path
from types import MappingProxyType
from typing import Any

import psutil

from cluster.host.log_files import append

log = logging.getLogger(__name__)

ROTATION = MappingProxyType(
    {"RAY_ROTATION_MAX_BYTES": str(4 << 20), "RAY_ROTATION_BACKUP_COUNT": "1"}
)
PRUNING_S = 60
_FILES_OF_ENDED_PROCESSES = 50
_KEPT_BYTES = 16 << 10
_WORKERS_FILE = re.compile(r"(?:python-core-worker-|worker-|event_).*[-_](\d{1,9})\.[\w.]+")


def folder_for_ray(ray_folder: str) -> str:
    """Ray gets a subfolder, because Ray opens its own folder to every user."""
    return os.path.join(ray_folder, "r")


def _logs(ray_folder: str) -> Path:
    return Path(folder_for_ray(ray_folder), "session_latest/logs")


def log_ray_notices() -> None:
    """Ray prints its notices with no time, and guesses at the OOM killer whenever we end a worker.

    A process's supervisor logs the real cause of a death, so those guesses are dropped.
    """
    from ray._private import worker

    def log_notice(data: dict[str, Any], ignore_prefix: bool) -> None:
        for line in data["lines"]:
            if "Worker unexpectedly exits with a connection error" not in line:
                log.warning("Ray says: %s", line)

    worker.print_to_stdstream = log_notice


def prune_ray_logs(ray_folder: str) -> None:
    """Ray opens new files for each process, and never removes those of one that has ended."""
    with contextlib.suppress(OSError):
        ended = [
            path
            for path in _logs(ray_folder).rglob("*")
            if (match := _WORKERS_FILE.fullmatch(path.name))
            and not psutil.pid_exists(int(match[1]))
        ]
        for path in sorted(ended, key=os.path.getmtime)[:-_FILES_OF_ENDED_PROCESSES]:
            path.unlink()


def keep_ray_logs(ray_folder: str, log: Path) -> None:
    """Copies the last lines of Ray's servers to a log of ours, since Ray's folder is removed."""
    for name in ("gcs_server.out", "raylet.out", "gcs_server.err", "raylet.err"):
        with contextlib.suppress(OSError):
            lines = (_logs(ray_folder) / name).read_bytes()[-_KEPT_BYTES:].splitlines()
            append(log, b"".join(b"%s: %s\n" % (name.encode(), line) for line in lines))
