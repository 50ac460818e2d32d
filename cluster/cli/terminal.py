"""Keeping a foreground command alive when its terminal closes."""

import io
import signal
import sys
from typing import Any, TextIO


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _lossy(stream: TextIO) -> TextIO:
    file = io.BufferedWriter(_LossyFile(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)


def outlive_terminal() -> None:
    """Neither SIGHUP nor output that can no longer be written will end this process.

    The processes that it starts ignore SIGHUP too.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if sys.stdout and sys.stderr:
        sys.stdout, sys.stderr = _lossy(sys.stdout), _lossy(sys.stderr)
