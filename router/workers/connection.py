"""The dispatcher's connection to one worker. It also notices when that worker is gone."""

import asyncio
import secrets
from collections.abc import Callable

import zmq

from engine.protocol.address import Address
from engine.protocol.messages import Message, Poll, Report, Request, Returned, Tokens
from router.sockets import Connection

_POLL_INTERVAL_S = 0.25


class WorkerConnection:
    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        address: Address,
        on_message: Callable[[Message], None],
        on_loss: Callable[[str], None],
        silence_timeout_s: float,
        secret: str = "",
    ) -> None:
        self._context, self._address, self._secret = context, address, secret
        self._on_message = on_message
        self._on_loss = on_loss
        # Silence is counted in polls, so a process that was itself held up loses no worker for it.
        self._silent_polls = max(2, round(silence_timeout_s / _POLL_INTERVAL_S))
        self._unanswered = self._losses = 0

    @property
    def is_silent(self) -> bool:
        return self._unanswered >= self._silent_polls

    def send(self, message: Message) -> None:
        file_bytes = message.record.file_bytes if isinstance(message, Request) else 0
        self._connection.send(message, file_bytes)

    def poll(self) -> None:
        self.send(Poll(self._losses))

    async def run(self) -> None:
        self._connection = Connection(
            self._context,
            self._address,
            f"dispatcher-{secrets.token_hex(8)}",
            Tokens | Returned | Report,
            self._secret,
            self._take,
            self._lose,
        )
        await self._connection.run(self._poll())

    def _take(self, message: Message) -> None:
        self._unanswered = 0
        self._on_message(message)

    def _lose(self, reason: str) -> None:
        self._on_loss(reason)
        # A worker that is still alive sees the count rise, and drops its requests.
        self._losses += 1
        self.poll()

    async def _poll(self) -> None:
        while True:
            self._unanswered += 1
            if self._unanswered == self._silent_polls:
                self._lose(f"it has been silent for {self._silent_polls * _POLL_INTERVAL_S:g} s")
            # Polls queue up for a worker that is away, so it gets few of them.
            if self._unanswered == 1 or self._unanswered % (self._silent_polls // 2) == 0:
                self.poll()
            await asyncio.sleep(_POLL_INTERVAL_S)
