"""The workers as one service: a resume record goes in, and its tokens come out in order."""

import asyncio
import contextlib
import functools
import logging
from collections import deque
from collections.abc import Awaitable, Iterable, Iterator

import zmq

from engine.messages import Message, Report, ResumeRecord, Returned, SamplingParams, Token, Tokens
from router.dispatcher import Dispatcher, Failed, Send, Started
from router.errors import ApiError, no_decode_worker
from router.link import WorkerLink
from router.settings import RouterSettings

log = logging.getLogger(__name__)

Event = Started | Token | Failed


class Events:
    """A request's events, for its one reader. An asyncio.Queue costs several times as much."""

    __slots__ = ("_backlog", "_loop", "_next")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._backlog: deque[Event] = deque()  # Grows while the client does not read.
        self._next: asyncio.Future[Event] | None = None

    def put(self, event: Event) -> None:
        if self._next is None or self._next.done():
            self._backlog.append(event)
        else:
            self._next.set_result(event)

    def get(self) -> Awaitable[Event]:
        """A reader that is cancelled here may miss an event, so it must not read on."""
        self._next = self._loop.create_future()
        if self._backlog:
            self._next.set_result(self._backlog.popleft())
        return self._next


class Fleet:
    def __init__(self, settings: RouterSettings) -> None:
        self._workers = settings.workers
        self.dispatcher = Dispatcher(settings.workers, settings.max_queued_requests)
        self._links: dict[str, WorkerLink] = {}
        self._events: dict[str, Events] = {}
        self._closed_because: str | None = "The cluster is still starting."

    async def run(self) -> None:
        with zmq.Context() as context:
            async with asyncio.TaskGroup() as tasks:
                for worker in self._workers:
                    take = functools.partial(self._take, worker.engine_id)
                    lose = functools.partial(self._lose, worker.engine_id)
                    link = WorkerLink(context, worker.address, take, lose)
                    self._links[worker.engine_id] = link
                    tasks.create_task(link.run())

    def require_ready(self) -> None:
        if self._closed_because:
            raise ApiError(503, self._closed_because)
        if not self.dispatcher.reports("decode"):
            raise no_decode_worker()

    def pool_tokens(self, role: str) -> int | None:
        """The longest sequence that any of a role's workers can hold."""
        return max(
            (report.capacity.tokens for report in self.dispatcher.reports(role)), default=None
        )

    @contextlib.contextmanager
    def generate(
        self, request_id: str, record: ResumeRecord, only: Iterable[str] = ()
    ) -> Iterator[Events]:
        """However the block is left, the request ends on every worker."""
        self.dispatcher.submit(request_id, record, only)
        events = self._events[request_id] = Events()
        try:
            self._act()
            yield events
        finally:
            del self._events[request_id]
            self.dispatcher.cancel(request_id)
            self._act()

    async def open(self) -> None:
        """Waits for every worker, and admits requests once each link has carried a real handoff."""
        while len(self.dispatcher.alive) < len(self._workers):
            await asyncio.sleep(0.02)
        prefills: list[tuple[str, ...]] = [
            (w.engine_id,) for w in self._workers if w.role == "prefill"
        ]
        for decode in (w.engine_id for w in self._workers if w.role == "decode"):
            await asyncio.gather(*(self._probe((*prefill, decode)) for prefill in prefills or [()]))
        self._closed_because = None

    async def drain(self, timeout_s: float) -> None:
        self._closed_because = "The cluster is shutting down."
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._events:
                    await asyncio.sleep(0.02)
        self.dispatcher.fail_all(ApiError(503, "The cluster shut down before the answer ended."))
        self._act()

    async def _probe(self, workers: tuple[str, ...]) -> None:
        record = ResumeRecord((0,), SamplingParams(max_tokens=2))
        with self.generate("probe-" + "-".join(workers), record, workers) as events:
            while True:
                match await events.get():
                    case Failed(error=error):
                        raise RuntimeError(
                            f"a trial request on {' and '.join(workers)} failed. {error}"
                        )
                    case Token(finish_reason="length"):
                        return

    def _take(self, engine_id: str, message: Message) -> None:
        match message:
            case Tokens(tokens):
                for token in tokens:
                    self.dispatcher.token(engine_id, token)
            case Returned():
                log.info("%s returned %s", engine_id, message)
                self.dispatcher.returned(engine_id, message)
            case Report():
                self.dispatcher.report(engine_id, message)
        self._act()

    def _lose(self, engine_id: str, reason: str) -> None:
        if engine_id in self.dispatcher.alive:
            log.warning("%s was lost: %s", engine_id, reason)
            self.dispatcher.lose(engine_id, reason)
            self._act()

    def _act(self) -> None:
        for action in self.dispatcher.poll():
            if isinstance(action, Send):
                self._links[action.engine_id].send(action.message)
            else:
                request_id = (action.key if isinstance(action, Token) else action).request_id
                if events := self._events.get(request_id):
                    events.put(action)
