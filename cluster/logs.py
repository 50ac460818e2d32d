"""`cluster logs`: the log files of a cluster's processes, each line marked with its source."""

import contextlib
import time
from collections import deque
from pathlib import Path

from cluster import display
from cluster.state import StateFolder
from engine.errors import ConfigError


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
        follow = folder.running() is not None  # One more round after its end.
        time.sleep(0.2)
        offsets = {name: _print_from(path, offsets[name], None) for name, path in files.items()}


def _print_from(path: Path, offset: int, last_lines: int | None) -> int:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # A new start removes it.
        file.seek(offset)
        for line in deque(file, last_lines):
            text = display.printable(line.decode(errors="replace").rstrip())
            print(f"{path.stem:<10} | {text}", flush=True)
        return file.tell()
    return 0
