"""`cluster logs`: the log files of a cluster's processes, each line marked with its source."""

import contextlib
import re
import time
from collections import deque
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from cluster.cli import display
from cluster.host.log_files import Position, files_of, logs_in, read_after
from cluster.planning.node.slots import GROUP_MARK, generation_of, without_generation
from cluster.planning.routers import DISPATCHER, ROUTER
from cluster.supervisor.run_logs import run_folders
from cluster.supervisor.state import ClusterError, StateFolder
from engine.errors import ConfigError

_REQUEST_LINE = re.compile(
    rb"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}) \w+ \S+: request ([0-9a-f]{32}) (.*)"
)
# The dashboard shows the first eight digits. A reply's body has a prefix, such as `cmpl-`.
_OWN_ID = re.compile(r"(?:[a-z]+[-_](?=[0-9a-f]{32}))?([0-9a-f]{8,32})[0-9a-f]*")
_CLOSING_STAGE = re.compile(r'ended|\S+ "')  # The second is the access line.


class _Stage(NamedTuple):
    at: datetime
    source: str
    text: str


def show_logs(folder: StateFolder, run: int, worker: str | None, lines: int, follow: bool) -> None:
    logs = _run_folder(folder, run)
    names = [path.stem for path in logs_in(logs)]

    def is_chosen(name: str) -> bool:
        """A replica of several attention groups has no log but those of its ranks."""
        names = name, without_generation(name), ROUTER if _is_router(name) else name
        return worker in (None, *names) or any(n.startswith(f"{worker}{GROUP_MARK}") for n in names)

    if worker is not None and not any(map(is_chosen, names)):
        raise ConfigError(
            f"--worker: {folder.name} has no {worker!r}. Use one of: {', '.join(names)}"
        )

    def chosen() -> list[Path]:  # A log may appear at any time, as after `cluster scale`.
        paths = (path for path in logs_in(logs) if is_chosen(path.stem))
        return sorted(paths, key=lambda path: generation_of(path.stem) or 0)

    positions = {path: _print_last(path, lines) for path in chosen()}
    while follow:
        follow = folder.running() is not None  # One more round follows the cluster's end.
        time.sleep(0.2)
        positions |= {path: _print_after(path, positions.get(path)) for path in chosen()}


def show_request(folder: StateFolder, run: int | None, wanted: str) -> None:
    """Takes our id, its start, or the caller's own id. Each time is by its host's clock."""
    if not re.fullmatch(r"[!-~]{1,128}", wanted := wanted.strip()):
        raise ConfigError(
            "--request: expected a reply's id or X-Request-Id, which has at most 128 ASCII"
            " characters and no spaces"
        )
    runs = run_folders(folder.logs) if run is None else [_run_folder(folder, run)]
    requests = {key: stages for logs in runs for key, stages in _find(logs, wanted).items()}
    if not requests:
        raise ClusterError(f"{folder.name}'s logs have no request {wanted}")
    for request_id, stages in sorted(requests.items(), key=lambda request: min(request[1])):
        stages.sort(key=_order)
        print(f"request {request_id} at {stages[0].at.isoformat(' ', 'milliseconds')}")
        for at, source, text in stages:
            offset_ms = 1000 * (at - stages[0].at).total_seconds()
            print(f"{offset_ms:8.0f} ms  {source:<10} {display.printable(text)}")


def _is_router(name: str) -> bool:
    return name.partition("-")[0] == ROUTER


def _order(stage: _Stage) -> tuple[datetime, int]:
    """Within one millisecond, lines follow the request's way to a worker and back."""
    depth = 0 if _is_router(stage.source) else 1 if stage.source == DISPATCHER else 2
    return stage.at, 5 - depth if _CLOSING_STAGE.match(stage.text) else depth


def _run_folder(folder: StateFolder, run: int) -> Path:
    runs = run_folders(folder.logs)
    if run >= len(runs):
        raise ConfigError(f"--run: the oldest run of {folder.name} with logs is {len(runs) - 1}")
    return runs[run]


def _find(logs: Path, wanted: str) -> dict[str, list[_Stage]]:
    """A caller's id may look like one of ours, so `wanted` is tried as both."""
    ending = f" caller_id={wanted}".encode()
    routers = (path for path in logs_in(logs) if _is_router(path.stem))
    lines = (line for path in routers for line in _request_lines(path, ending))
    ids = {line[2] for line in lines if line[3].endswith(ending)}
    if own := _OWN_ID.fullmatch(wanted.lower()):
        start = own[1].encode()
        lines = (line for path in logs_in(logs) for line in _request_lines(path, start))
        ids |= {line[2] for line in lines if line[2].startswith(start)}
    requests: dict[str, list[_Stage]] = {}
    for path in logs_in(logs) if ids else ():
        for line in _request_lines(path, min(ids) if len(ids) == 1 else b""):
            if line[2] in ids:
                at = datetime.fromisoformat(line[1].decode().replace(",", "."))
                stage = _Stage(at, path.stem, line[3].decode(errors="replace"))
                requests.setdefault(line[2].decode(), []).append(stage)
    return requests


def _request_lines(path: Path, containing: bytes) -> Iterator[re.Match[bytes]]:
    data, position = read_after(path, Position())
    while data:
        if containing in data:
            lines = (line for line in data.splitlines() if containing in line)
            yield from filter(None, map(_REQUEST_LINE.search, lines))
        data, position = read_after(path, position)


def _print_last(path: Path, count: int) -> Position:
    lines: list[bytes] = []
    end = Position()
    for name, status in reversed(files_of(path)):
        with contextlib.suppress(FileNotFoundError), name.open("rb") as file:
            lines[:0] = deque(file, count - len(lines))
            if not end.offset:  # The writer may not have moved on to an empty file yet.
                end = Position(status.st_ino, file.tell())
        if len(lines) == count and end.offset:
            break
    _print(path, lines)
    return end


def _print_after(path: Path, position: Position | None) -> Position:
    data, position = read_after(path, position or Position())
    while data:
        _print(path, data.splitlines())
        data, position = read_after(path, position)
    return position


def _print(path: Path, lines: list[bytes]) -> None:
    for line in lines:
        text = display.printable(line.decode(errors="replace").rstrip())
        print(f"{path.stem:<10} | {text}", flush=True)
