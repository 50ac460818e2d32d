"""The dispatcher's end of the routers' sessions, as a state machine.

It hands the routers' requests to the dispatcher, and sorts its events by the router that waits for
them. The dispatcher's actions must be carried out after each call.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from engine.protocol.messages import Message, ResumeRecord, Token
from router.dispatch.actions import Action, Failed, Send
from router.dispatch.dispatcher import Dispatcher
from router.errors import ApiError
from router.session.messages import (
    Admitted,
    Ended,
    Error,
    EventItem,
    Events,
    Expired,
    Hello,
    ModelRoom,
    Pause,
    Refused,
    Submit,
    Withdraw,
)

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Session:
    peer: bytes  # It names the connection.
    hello: Hello
    request_ids: dict[str, None] = field(default_factory=dict)
    unsent: list[EventItem] = field(default_factory=list)


class SessionTable:
    def __init__(self, dispatcher: Dispatcher, send: Callable[[bytes, Message], object]) -> None:
        self._dispatcher, self._send = dispatcher, send
        self.sessions: dict[bytes, Session] = {}  # The keys are peers.
        self._owners: dict[str, Session] = {}  # The keys are request ids.
        self._token_ids: list[int] = []

    def take(self, peer: bytes, message: Message, now: float) -> Session | None:
        """Returns the message's session, unless that has expired."""
        if isinstance(message, Hello):
            self._begin(peer, message)
        if not (session := self.sessions.get(peer)):
            self._send(peer, Expired())
        elif isinstance(message, Submit):
            self._submit(session, message, now)
        elif isinstance(message, Withdraw):
            self._cancel([name for name in message.request_ids if name in session.request_ids])
        elif isinstance(message, Pause):
            change = self._dispatcher.pause if message.is_paused else self._dispatcher.resume
            change(message.parent_id)
        return session

    def end(self, peer: bytes, reason: str) -> None:
        """Cancels a session's requests. If its router lives, it will submit them again."""
        if session := self.sessions.pop(peer, None):
            count = len(session.request_ids)
            log.log(
                logging.WARNING if count else logging.INFO,
                "a router's session has ended with %d requests: %s",
                count,
                reason,
            )
            self._cancel(list(session.request_ids))

    def take_damaged(self, peer: bytes) -> None:
        """The message may even have been `Hello`."""
        self.end(peer, "it sent a broken message")
        self._send(peer, Expired())

    def sort(self, actions: list[Action]) -> list[Action]:
        """Keeps the routers' events for `flush`, and returns the other actions."""
        owners, others = self._owners, list[Action]()
        for action in actions:
            if isinstance(action, Token):
                if not (session := owners.get(action.key.request_id)):
                    others.append(action)
                    continue
                if session.unsent and isinstance(tokens := session.unsent[-1], list):
                    tokens.append(action)
                else:
                    session.unsent.append([action])
                if action.finish_reason:
                    self._forget(action.key.request_id)
            elif isinstance(action, Send) or not (session := owners.get(action.request_id)):
                others.append(action)
            elif isinstance(action, Failed):
                session.unsent.append(Ended(action.request_id, Error.of(action.error)))
                self._forget(action.request_id)
            else:
                session.unsent.append(action)
        return others

    def flush(self) -> None:
        """Sends each router its events, in one message."""
        for session in list(self.sessions.values()):
            if session.unsent:
                items, session.unsent = session.unsent, []
                self._send(session.peer, Events(items))

    def model_rooms(self) -> dict[int, ModelRoom]:
        dispatcher, registry = self._dispatcher, self._dispatcher.registry
        barred = dispatcher.link_health.unchecked_workers | dispatcher.closed
        finals = [w for w in registry.answering(registry.final_role) if w.engine_id not in barred]
        return {
            version: ModelRoom(
                sum(worker.model_version == version for worker in finals),
                registry.block_pool_tokens("prefill", version),
                registry.block_pool_tokens("decode", version),
            )
            for version in {entry.model_version for entry in registry.entries.values()}
        }

    def _begin(self, peer: bytes, hello: Hello) -> None:
        for other in [each for each in self.sessions.values() if each.hello.router == hello.router]:
            if other.hello.serial >= hello.serial:
                return  # A later session has overtaken this one.
            self.end(other.peer, "it has begun another")
        self.sessions[peer] = Session(peer, hello)

    def _submit(self, session: Session, message: Submit, now: float) -> None:
        (parent_id, *_), first = message.prompts[0]
        if not message.history.is_admitted:
            try:
                self._dispatcher.require_capacity(first.tenant, now if message.is_new else None)
            except ApiError as error:
                session.unsent.append(Refused(parent_id, Error.of(error)))
                return
            session.unsent.append(Admitted(parent_id))
        ended = set(message.history.ended)
        live = [name for names, _ in message.prompts for name in names if name not in ended]
        session.request_ids |= dict.fromkeys(live)
        self._owners |= dict.fromkeys(live, session)
        prompts = [(names, self._with_shared_ids(record)) for names, record in message.prompts]
        self._dispatcher.submit_prompts(prompts, message.model_version, message.history)

    def _with_shared_ids(self, record: ResumeRecord) -> ResumeRecord:
        """Decoding makes an object of each id, so a prompt would take five times the memory."""
        ids = self._token_ids
        ids += range(len(ids), max(record.prompt_ids, default=0) + 1)
        return replace(record, prompt_ids=tuple(map(ids.__getitem__, record.prompt_ids)))

    def _cancel(self, request_ids: list[str]) -> None:
        # A group's leader is cancelled last, or another choice would take its place.
        for request_id in reversed(request_ids):
            self._forget(request_id)
            self._dispatcher.cancel(request_id)

    def _forget(self, request_id: str) -> None:
        del self._owners.pop(request_id).request_ids[request_id]
