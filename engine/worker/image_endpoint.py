"""Encodes images on a thread beside the steps, so that no step ever waits for an image."""

import functools
import logging
import os
import sys
import threading
import time
from typing import TYPE_CHECKING

import torch

from engine.errors import ImageError
from engine.scheduling.events import EncodeImage, ImageEncoded
from engine.worker.rank import Endpoint, Operations, Rank, Reply
from engine.worker.serial_executor import SerialExecutor

if TYPE_CHECKING:
    from engine.vision.tower import VisionTower

log = logging.getLogger(__name__)

# On a core that it shares with a step or a router, the tower then gets a quarter of the time.
_NICENESS = 5


class _ClosedError(Exception):
    pass


def attach_image_endpoint(rank: Rank) -> None:
    """Does nothing for a rank without a vision tower."""
    if rank.runner.tower:
        rank.attach(_ImageEndpoint(rank, rank.runner.tower))


class _ImageEndpoint(Endpoint):
    def __init__(self, rank: Rank, tower: "VisionTower") -> None:
        self._tower, self._timeout_s = tower, rank.settings.step_timeout_s
        self._progressed_at: float | None = None  # It is None between images.
        self._is_closed = False
        self._encoder = SerialExecutor("images", rank.loop_queue, may_wait=True)
        self._encoder.submit(self._start)

    @property
    def operations(self) -> Operations:
        return {EncodeImage: self._submit}

    def on_tick(self, now: float) -> None:
        limit_s, since = self._timeout_s, self._progressed_at
        if limit_s and since is not None and now - since > limit_s:
            raise TimeoutError(f"the vision tower has stalled for {limit_s:g} s (step_timeout_s)")

    def close(self) -> None:
        self._is_closed = True
        self._encoder.close()

    def _start(self) -> None:
        if (
            sys.platform == "linux"
        ):  # There a thread has its own priority, which later ones inherit.
            thread = threading.get_native_id()
            niceness = os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS
            os.setpriority(os.PRIO_PROCESS, thread, niceness)
        self._tower.start(self._note_progress)

    def _submit(self, op: EncodeImage, reply: Reply) -> None:
        self._encoder.submit(functools.partial(self._encode, op), reply)

    def _encode(self, op: EncodeImage) -> ImageEncoded | str:
        self._progressed_at = started_at = time.monotonic()
        try:
            return ImageEncoded(self._tower.encode(op.image), time.monotonic() - started_at)
        except _ClosedError:
            return "the worker is stopping"
        except ImageError as error:
            log.error("cannot encode an image: %s", error)
            return str(error)
        except (torch.OutOfMemoryError, MemoryError):
            log.error("no memory is left for an image of %d tokens", op.image.tokens)
            return f"no memory is left for its {op.image.tokens} tokens"
        except (RuntimeError, ValueError, IndexError) as error:
            # A tower may not take every size that its processor does. If the device itself has
            # failed, the next step ends the worker.
            log.exception("the vision tower has failed on an image of %d tokens", op.image.tokens)
            return f"the vision tower fails on it ({type(error).__name__})"
        finally:
            self._progressed_at = None

    def _note_progress(self) -> None:
        if self._is_closed:
            raise _ClosedError
        self._progressed_at = time.monotonic()
