"""A worker's other ranks, from both ends of their link with the first.

A follower decides nothing. It takes orders in the order given, so its cache keeps step with the
first rank's, block for block.
"""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec
import zmq

from engine.config import WorkerSettings
from engine.protocol import wire
from engine.protocol.messages import AttemptId, Message, SamplingParams
from engine.protocol.sockets import open_socket
from engine.scheduling.output import KVLocation, Row, SchedulerOutput
from engine.worker.rank import Rank

# Counted in pings, not seconds: a first rank that was itself held up must not blame the others.
_SILENT_PINGS = 8


class RowShape(msgspec.Struct, frozen=True, array_like=True):
    start: int
    tokens: int
    room: KVLocation
    is_prefill: bool
    samples: bool
    is_scored: bool
    drafted: int


class Step(Message, frozen=True):
    """All that a rank without the embedding and the output head needs of a plan."""

    rows: list[RowShape]

    @classmethod
    def of(cls, plan: SchedulerOutput) -> "Step":
        return cls(
            [
                RowShape(
                    r.start,
                    len(r.token_ids),
                    KVLocation(r.blocks, r.state),
                    r.is_prefill,
                    r.samples is not None,
                    bool(r.targets),
                    r.drafted,
                )
                for r in plan.rows
            ]
        )

    def plan(self) -> SchedulerOutput:
        blank = functools.partial(Row, key=AttemptId(""), params=SamplingParams(1))
        return SchedulerOutput(
            tuple(
                blank(
                    start=row.start,
                    token_ids=[0] * row.tokens,
                    blocks=row.room.blocks,
                    state=row.room.state,
                    is_prefill=row.is_prefill,
                    samples=0 if row.samples else None,
                    targets=[0] * row.is_scored,
                    drafted=row.drafted,
                )
                for row in self.rows
            )
        )


class Poison(Message, frozen=True):
    block: int


class Ping(Message, frozen=True):
    """A follower sends it back."""


class Ticketed(Message, frozen=True):
    """An order that is answered, or its answer."""

    ticket: int


class Followers:
    """The first rank's end."""

    def __init__(self, leader: Rank, answers: Any) -> None:
        self._leader, settings = leader, leader.settings
        self._decoder = wire.Decoder(answers | Ping, settings.secret)
        self._sockets: dict[int, zmq.Socket[bytes]] = {}
        self._unanswered = dict.fromkeys(range(1, settings.engine.shard.ranks), 0)
        self._tickets = itertools.count()
        self._awaited: dict[int, Callable[[Any], None]] = {}
        for rank in self._unanswered:
            # Without heartbeats: an order that a reconnection lost would hang the next step.
            socket = self._sockets[rank] = open_socket(leader.context, zmq.DEALER, settings.address)
            socket.connect(f"tcp://{settings.address.shifted(rank)}")
            leader.watch(socket, functools.partial(self._take, rank))

    def __len__(self) -> int:
        return len(self._sockets)

    def tell(self, rank: int, order: Message) -> None:
        self._sockets[rank].send(wire.encode(order, self._leader.settings.secret))

    def tell_all(self, order: Message) -> None:
        data = wire.encode(order, self._leader.settings.secret)
        for socket in self._sockets.values():
            socket.send(data)

    def ask(self, rank: int, order: Callable[[int], Ticketed], then: Callable[[Any], None]) -> None:
        """`order` is given a ticket, and `then` gets the answer that has it."""
        self._awaited[ticket := next(self._tickets)] = then
        self.tell(rank, order(ticket))

    def require_alive(self) -> None:
        """Once a second."""
        for rank, count in self._unanswered.items():
            if count >= _SILENT_PINGS:
                raise TimeoutError(f"its rank {rank} froze: it was silent for {count} s")
            self._unanswered[rank] += 1
        self.tell_all(Ping())

    def _take(self, rank: int, parts: list[zmq.Frame]) -> None:
        answer = self._decoder.decode(parts[0].bytes)  # Damage here ends the worker.
        self._unanswered[rank] = 0
        if isinstance(answer, Ticketed):
            self._awaited.pop(answer.ticket)(answer)


class Follower(Rank):
    def __init__(self, settings: WorkerSettings, accepted: Any) -> None:
        capacity = settings.engine.capacity
        most_ids = capacity.max_num_seqs * (8 + capacity.blocks_for(settings.engine.max_model_len))
        super().__init__(settings, accepted | Step | Poison | Ping, most_ids)

    @abstractmethod
    def _obey(self, peer: bytes, message: Message) -> None:
        """Takes one of this role's own messages."""

    def _take(self, peer: bytes, message: Message) -> None:
        match message:
            case Step():
                self._steps.put(functools.partial(self._step, message.plan()))
            case Poison(block):
                self.runner.cache.poison(block)
            case Ping():
                self.send(peer, message)
            case _:
                self._obey(peer, message)
