"""The Ray actor that hosts a worker or the router. Ray only starts, watches and stops it."""

import contextlib
import gc
import logging
import os
import pkgutil
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from cluster.cards import VISIBLE_VARIABLE
from cluster.startup import keep_torch_from_transformers, start_logging
from engine.messages import Report
from engine.settings import WorkerSettings
from router.settings import RouterSettings

log = logging.getLogger(__name__)

_SERVICES = MappingProxyType(
    {
        "prefill": "prefill.worker:PrefillWorker",
        "decode": "decode.worker:DecodeWorker",
        "router": "router.server:Router",
    }
)


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    """Ray hands the error to the supervisor. Its traceback belongs in this process's log."""
    try:
        yield
    except Exception:
        log.exception("failed")
        raise


class Host:
    """`serve` blocks, so the actor needs a second thread for the calls that come during it."""

    def __init__(self, role: str, log_path: str, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        log_file = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for stream in (1, 2):  # Native libraries write there too.
            os.dup2(log_file, stream)
        start_logging()
        self._role = role
        self._make_service: Any = None
        self._service: Any = None

    def card(self) -> str:
        """The one that Ray has assigned."""
        return os.environ[VISIBLE_VARIABLE]

    def prepare(self) -> int:
        """Imports the role's code, which needs no plan yet. Returns the process id."""
        # Imports and loading make long-lived objects by the million, and no garbage to speak of.
        gc.disable()
        if self._role == "router":
            keep_torch_from_transformers()
        with _logged():
            self._make_service = pkgutil.resolve_name(_SERVICES[self._role])
        return os.getpid()

    def load(self, settings: WorkerSettings | RouterSettings) -> Report | None:
        with _logged():
            self._service = self._make_service(settings)
        # A full collection would otherwise walk them all, in the middle of someone's stream.
        gc.freeze()
        gc.enable()
        return self._service.report() if isinstance(settings, WorkerSettings) else None

    def serve(self) -> None:
        with _logged():
            self._service.serve()

    def compute_threads(self) -> list[int]:
        """For a worker that serves."""
        return list(self._service.compute_threads)

    def wait_until_ready(self) -> None:
        """For the router. If it fails first, `serve` says why."""
        self._service.ready.wait()

    def stop(self) -> None:
        self._service.stop()
