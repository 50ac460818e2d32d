"""One frame's way into the caches of the decode ranks that hold its heads.

The frame crosses to each host once. One rank there fetches it, and the others read its copy.
"""

import functools
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from engine.protocol.address import Address
from engine.scheduling.core import EngineCore
from engine.scheduling.events import Call, Op
from kvtransfer.handoff.ops import FetchFrame, ForwardFrame, ReleaseFrame, UnpackFrame
from kvtransfer.handoff.protocol import Frame, Remote
from kvtransfer.transports.registry import WITHIN_HOST

_LOST = "a frame's bytes did not arrive"


class Landing:
    def __init__(
        self,
        core: EngineCore,
        fetch_id: int,
        source: Address,
        is_wanted: Callable[[], bool],
        on_end: Callable[[str | None], None],
    ) -> None:
        """`on_end` is given the failure, if there was one, once no rank uses the frame any more."""
        self._scheduler, self._outbox = core.scheduler, core.outbox
        self._fetch_id, self._source = fetch_id, source
        self._is_wanted, self._on_end = is_wanted, on_end
        self._fetchers: list[int] = []
        self._calls = 0
        self._failure: str | None = None

    def fetch(self, frame: Frame, ranks: list[int], inline: Any = None) -> None:
        """Has the first of these ranks fetch the frame, and pass it on to the others."""
        self._fetchers.append(ranks[0])
        op = FetchFrame(self._fetch_id, self._source, frame, inline)
        self._call(ranks[0], op, functools.partial(self._fetched, frame, ranks))

    def _fetched(self, frame: Frame, ranks: list[int], has_arrived: bool) -> None:
        def forwarded(remote: Remote) -> None:
            self._unpack(frame, ranks[0])
            for rank in ranks[1:]:
                self.fetch(replace(frame, remote=remote, transport=WITHIN_HOST.name), [rank])

        if not has_arrived:
            self._failure = _LOST
        elif len(ranks) > 1:
            self._call(ranks[0], ForwardFrame(self._fetch_id), forwarded)
        else:
            self._unpack(frame, ranks[0])

    def _unpack(self, frame: Frame, rank: int) -> None:
        if not self._is_wanted():  # Its blocks may have another owner by now.
            self._failure = _LOST
            return
        sequence = self._scheduler.pin(frame.key)

        def unpacked(is_intact: bool) -> None:
            self._scheduler.unpin(sequence)
            if not is_intact:
                self._failure = "a frame failed its checksum"

        self._call(rank, UnpackFrame(self._fetch_id, sequence.location), unpacked)

    def _call(self, rank: int, op: Op, then: Callable[[Any], None]) -> None:
        def ended(result: Any, now: float) -> None:
            then(result)
            self._calls -= 1
            if not self._calls:
                self._outbox += [Call(r, ReleaseFrame(self._fetch_id)) for r in self._fetchers]
                self._on_end(self._failure)

        self._calls += 1
        self._outbox.append(Call(rank, op, ended))
