"""`cluster logs`: the log files of a cluster's processes, each line marked with its source."""

import contextlib
import re
import time
from collections import deque
from datetime import datetime
from pathlib import Path

from cluster.cli import display
from cluster.supervisor.state import ClusterError, StateFolder
from engine.errors import ConfigError

_STAMP = re.compile(rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}")


def show_logs(folder: StateFolder, worker: str | None, lines: int, follow: bool) -> None:
    files = {path.stem: path for path in sorted(folder.logs.glob("*.log"))}
    if worker is not None:
        if worker not in files:
            raise ConfigError(
                f"--worker: {folder.name} has no {worker!r}. Use one of: {', '.join(files)}"
            )
        files = {worker: files[worker]}
    offsets = {name: _print_from(path, 0, lines) for name, path in files.items()}
    while follow:
        follow = folder.running() is not None  # One more round follows the cluster's end.
        time.sleep(0.2)
        offsets = {name: _print_from(path, offsets[name], None) for name, path in files.items()}


def show_request(folder: StateFolder, request_id: str) -> None:
    """Takes the X-Request-Id, or the id in the reply's body. Each time is by its host's clock."""
    found = re.fullmatch(r"(?:[a-z]+[-_])?([0-9a-f]{32})", request_id.strip().lower())
    if not found:
        raise ConfigError("--request: expected a reply's X-Request-Id, which has 32 hex digits")
    marker, stages = f": request {found[1]} ".encode(), []
    for path in folder.logs.glob("*.log"):
        with path.open("rb") as file:
            for line in file:
                if marker in line and (stamp := _STAMP.search(line)):
                    at = datetime.fromisoformat(stamp[0].decode().replace(",", "."))
                    text = line.partition(marker)[2].decode(errors="replace").rstrip()
                    stages.append((at, path.stem, text))
    if not stages:
        raise ClusterError(f"{folder.name}'s logs have no request {found[1]}")
    # Within one millisecond, the router's line comes first unless it is the last.
    stages.sort(key=lambda s: (s[0], s[2].startswith("ended"), s[1] != "router"))
    print(f"request {found[1]} at {stages[0][0].isoformat(' ', 'milliseconds')}")
    for at, source, text in stages:
        offset_ms = 1000 * (at - stages[0][0]).total_seconds()
        print(f"{offset_ms:8.0f} ms  {source:<10} {display.printable(text)}")


def _print_from(path: Path, offset: int, last_lines: int | None) -> int:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # A new start removes it.
        file.seek(offset)
        for line in deque(file, last_lines):
            text = display.printable(line.decode(errors="replace").rstrip())
            print(f"{path.stem:<10} | {text}", flush=True)
        return file.tell()
    return 0
