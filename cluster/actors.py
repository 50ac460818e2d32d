"""The Ray actor that hosts a worker or the router. Ray only starts, watches and stops it."""

import gc
import importlib
import logging
import os
from typing import Any

from cluster.startup import keep_torch_from_transformers, start_logging
from engine.messages import Report
from engine.settings import WorkerSettings
from router.settings import RouterSettings

log = logging.getLogger(__name__)

_SERVICES = (
    ("prefill", "prefill.worker", "PrefillWorker"),
    ("decode", "decode.worker", "DecodeWorker"),
    ("router", "router.server", "Router"),
)


class Host:
    """`serve` blocks, so the actor needs a second thread for the calls that come during it."""

    def __init__(self, role: str, log_path: str, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        log_file = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for stream in (1, 2):  # Native libraries write there too.
            os.dup2(log_file, stream)
        start_logging()
        # Imports and loading make long-lived objects by the million, and no garbage to speak of.
        gc.disable()
        if role == "router":
            keep_torch_from_transformers()
        module, name = next(service[1:] for service in _SERVICES if service[0] == role)
        self._make_service = getattr(importlib.import_module(module), name)
        self._service: Any = None

    def pid(self) -> int:
        return os.getpid()

    def load(self, settings: WorkerSettings | RouterSettings) -> Report | None:
        try:
            self._service = self._make_service(settings)
        except Exception:
            log.exception("the start failed")
            raise
        # A full collection would otherwise walk them all, in the middle of someone's stream.
        gc.freeze()
        gc.enable()
        return self._service.report() if isinstance(settings, WorkerSettings) else None

    def serve(self) -> None:
        try:
            self._service.serve()
        except Exception:
            log.exception("serving failed")
            raise

    def wait_until_ready(self) -> None:
        """For the router. If it fails first, `serve` says why."""
        self._service.ready.wait()

    def stop(self) -> None:
        self._service.stop()
