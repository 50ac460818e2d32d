"""A process's log as files: writing and rotating it, and reading it across rotations.

A log rotates by renaming, so no line is lost. Its writer notices any rename, whoever made it.
"""

import contextlib
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

MAX_FILE_BYTES = 32 << 20
ROTATED_FILES = 3
_CHECK_S = 1.0
_READ_BYTES = 4 << 20
# A rotated file has a number as its suffix, or a date if logrotate has named it.
_FILE_NAME = re.compile(r"(.+\.log)([.-][\d-]+)?")


class Position(NamedTuple):
    """A place in a log. It names the file by its inode, which a rename does not change."""

    inode: int = 0
    offset: int = 0


def redirect_output(path: Path) -> Callable[[], None]:
    """Sends all that this process prints to the log, the output of native code included.

    Call the result before the output is redirected again.
    """
    is_replaced = threading.Event()

    def reopen() -> None:
        with contextlib.suppress(OSError):  # A full disk costs lines, and not the process.
            descriptor = _open(path)
            for stream in (1, 2):
                os.dup2(descriptor, stream)
            os.close(descriptor)

    def keep_current() -> None:
        while not is_replaced.wait(_CHECK_S):
            with contextlib.suppress(OSError):
                status = path.stat()
                if os.path.samestat(status, os.fstat(2)) and status.st_size < MAX_FILE_BYTES:
                    continue
            reopen()

    reopen()
    threading.Thread(target=keep_current, name="log rotation", daemon=True).start()
    return is_replaced.set


def append(path: Path, data: bytes) -> None:
    """Writes on behalf of another process. What does not fit on the disk is dropped."""
    with contextlib.suppress(OSError), open(_open(path), "ab") as file:
        file.write(data)


def pipe_to(path: Path) -> IO[bytes]:
    """Returns a pipe's end for a child that cannot reopen its log."""
    source, sink = os.pipe()

    def copy() -> None:
        with open(source, "rb") as pipe:
            while line := pipe.readline(_READ_BYTES):
                append(path, line)

    threading.Thread(target=copy, name=path.name, daemon=True).start()
    return open(sink, "wb")


def logs_in(folder: Path) -> list[Path]:
    """Returns each log's path, even if only its rotated files exist at the moment."""
    matches = (_FILE_NAME.fullmatch(path.name) for path in folder.glob("*.log*"))
    return sorted({folder / match[1] for match in matches if match})


def files_of(path: Path) -> list[tuple[Path, os.stat_result]]:
    """Returns a log's files, from the oldest to the current one."""
    files = []
    for file in sorted(path.parent.glob("*.log*"), reverse=True):
        if (match := _FILE_NAME.fullmatch(file.name)) and match[1] == path.name:
            with contextlib.suppress(FileNotFoundError):
                files.append((file, file.stat()))
    return sorted(files, key=lambda entry: (entry[0] == path, entry[1].st_mtime_ns))


def end_of(path: Path) -> Position:
    files = files_of(path)
    return Position(files[-1][1].st_ino, files[-1][1].st_size) if files else Position()


def read_after(path: Path, position: Position) -> tuple[bytes, Position]:
    """Returns the log's next whole lines, up to 4 MiB of them, and the position after them."""
    files = files_of(path)
    inodes = [status.st_ino for _, status in files]
    if position.inode in inodes:
        files = files[inodes.index(position.inode) :]
    elif position.inode:  # That file has been moved away, and the older ones have been read.
        files = [entry for entry in files if entry[0] == path]
    for index, (name, status) in enumerate(files):
        # A file that has shrunk was truncated by someone, and starts anew.
        continues = status.st_ino == position.inode and status.st_size >= position.offset
        offset = position.offset if continues else 0
        # A writer may add to a renamed file until it has written to the next.
        is_finished = any(later.st_size for _, later in files[index + 1 :])
        if is_finished and offset == status.st_size:
            continue
        with contextlib.suppress(FileNotFoundError), name.open("rb") as file:
            if os.path.samestat(status, os.fstat(file.fileno())):
                data = os.pread(file.fileno(), _READ_BYTES, offset)
                if whole := data[: data.rfind(b"\n") + 1]:
                    data = whole
                elif len(data) < _READ_BYTES and not is_finished:
                    data = b""
                return data, Position(status.st_ino, offset + len(data))
        break  # It has just been rotated. The next call finds it under its new name.
    return b"", position


def _open(path: Path) -> int:
    """Rotates the log first, if its file is full."""
    path.parent.mkdir(mode=0o700, exist_ok=True)  # Someone may have removed it to make room.
    if path.exists() and path.stat().st_size >= MAX_FILE_BYTES:
        names = [str(path), *(f"{path}.{age}" for age in range(1, ROTATED_FILES + 1))]
        for age in reversed(range(ROTATED_FILES)):
            with contextlib.suppress(FileNotFoundError):
                os.replace(names[age], names[age + 1])
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
