"""What each of a cluster's processes does first."""

import contextlib
import logging
import os
import resource
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cluster.host.log_files import redirect_output

# Ray runs with a HOME of its own. This variable keeps the real one for our processes.
USERS_HOME_VARIABLE = "KVBATON_USERS_HOME"
_LOG_LINE = "%(asctime)s %(levelname)s %(name)s: %(message)s"


def return_home() -> None:
    """Restores the user's HOME, where the model cache is."""
    if home := os.environ.get(USERS_HOME_VARIABLE):
        os.environ["HOME"] = home


def environment_for_other_folder() -> dict[str, str]:
    """Returns the environment for a child that runs in another working folder."""
    environment = dict(os.environ)
    if paths := environment.get("PYTHONPATH"):
        absolute = (os.path.abspath(path) for path in paths.split(os.pathsep) if path)
        environment["PYTHONPATH"] = os.pathsep.join(absolute)
    return environment


def raise_file_limit() -> None:
    """Each connection takes a file, and the usual soft limit is only 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def start_logging(path: Path | None = None, handles_text: bool = False) -> Callable[[], None]:
    """`handles_text` is for a process that sees prompts and answers as text.

    Call the result before logging starts again, at another path.
    """
    leave_file = redirect_output(path) if path else lambda: None
    handler = logging.StreamHandler()
    handler.setFormatter((_WithoutMessages if handles_text else logging.Formatter)(_LOG_LINE))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    return leave_file


class _WithoutMessages(logging.Formatter):
    """Shows an exception's type and frames, but not its message, which may quote a prompt."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        # After its first line, asyncio shows the failed task with its exception or arguments.
        return line.partition("\n")[0] if record.name == "asyncio" else line

    def formatException(self, exc_info: Any) -> str:
        errors, parts = [exc_info[1]], []
        for error in errors:  # The list grows by the errors behind each one.
            if error is not None:
                frames = "".join(traceback.format_tb(error.__traceback__))
                number = error.errno if isinstance(error, OSError) else None
                reason = os.strerror(number) if isinstance(number, int) else "(message withheld)"
                name = type(error).__name__
                parts.append(f"Traceback (most recent call last):\n{frames}{name}: {reason}")
                members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
                behind = (error.__cause__ or error.__context__, *members)
                errors += [other for other in behind if other not in errors]
        return "\nIt came from this error:\n".join(parts)


def keep_torch_from_transformers() -> None:
    """Configs and tokenizers need no torch, but transformers imports it if it can.

    That would cost the process seconds and 200 MB.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
