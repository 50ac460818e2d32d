"""A router's live requests, as a state machine. It keeps all that a new dispatcher needs."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from engine.protocol.messages import Message, Token
from router.dispatch.actions import Event, Failed, Interrupted, Progress
from router.dispatch.request import History
from router.errors import ApiError
from router.session.messages import Admitted, Ended, Events, Pause, Refused, Submit, Withdraw

# A request that has outlived so many dispatchers in a row without a token may be what kills them.
MAX_LOST_DISPATCHERS = 5

Reader = Callable[[Event | Admitted], None]


@dataclass(eq=False, slots=True)
class Submission:
    """A client's request."""

    message: Submit
    reader: Reader
    choices: dict[str, "_Choice"] = field(default_factory=dict)  # These have not ended.
    is_admitted: bool = False
    is_paused: bool = False
    submissions: int = 0
    lost_dispatchers: int = 0  # The count starts again when it has gained a token.
    tokens_counted: int = 0
    waits_since: float = 0.0  # This counts only while no session is open.

    @property
    def request_ids(self) -> list[str]:
        return [request_id for ids, _ in self.message.prompts for request_id in ids]

    @property
    def parent_id(self) -> str:
        return self.message.prompts[0][0][0]


@dataclass(eq=False, slots=True)
class _Choice:
    parent: Submission
    output: "array[int]" = field(default_factory=lambda: array("q"))
    is_placed: bool = False


class Submissions:
    """Each reader gets `Admitted` or `Failed` first, and then each token once and in order."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self.is_open = False
        self.live: dict[Submission, None] = {}
        self._choices: dict[str, _Choice] = {}
        self._unadmitted: dict[str, Submission] = {}  # The keys are parent ids.
        self._epoch = ""

    # The clients call these methods.

    def require_room(self, max_waiting: int) -> None:
        """The dispatcher limits the queue, unless there is none."""
        if not self.is_open and len(self._unadmitted) >= max_waiting:
            raise ApiError(429, "The server's queue is full. Try again shortly.")

    def submit(self, message: Submit, reader: Reader, now: float) -> Submission:
        submission = Submission(message, reader, waits_since=now)
        submission.choices = {name: _Choice(submission) for name in submission.request_ids}
        self.live[submission] = None
        self._choices |= submission.choices
        self._unadmitted[submission.parent_id] = submission
        if self.is_open:
            self._submit(submission)
        return submission

    def cancel(self, request_ids: Iterable[str]) -> None:
        live = [request_id for request_id in request_ids if request_id in self._choices]
        for request_id in live:
            self._remove(request_id)
        if live and self.is_open:
            self._send(Withdraw(live))

    def pause(self, submission: Submission, is_paused: bool) -> None:
        submission.is_paused = is_paused
        if self.is_open and submission.choices:
            self._send(Pause(submission.parent_id, is_paused))

    def fail_all(self, error: ApiError) -> None:
        for submission in list(self.live):
            self._fail(submission, error)

    # The connection calls these methods.

    def open(self, epoch: str) -> None:
        """Hears that a new session's dispatcher takes requests."""
        for submission in list(self.live) if epoch != self._epoch else ():
            self._count_lost_dispatcher(submission)
        self.is_open, self._epoch = True, epoch
        for submission in self.live:
            self._submit(submission)

    def lose(self, now: float) -> None:
        if not self.is_open:
            return
        self.is_open = False
        for submission in list(self.live):
            submission.waits_since = now
            for request_id, choice in list(submission.choices.items()):
                if choice.is_placed:
                    self._follow(Interrupted(request_id, "dispatcher_lost"))

    def expire(self, now: float, timeout_s: float) -> None:
        if not self.is_open:
            for submission in [each for each in self.live if now - each.waits_since >= timeout_s]:
                message = f"The dispatcher did not come back in {timeout_s:g} s."
                self._fail(submission, ApiError(503, f"{message} See `cluster status`."))

    def take(self, events: Events) -> None:
        for item in events.items if self.is_open else ():
            if isinstance(item, list):
                self._take_tokens(item)
            elif isinstance(item, Admitted | Refused):
                self._take_verdict(item)
            elif not ((choice := self._choices.get(item.request_id)) and choice.parent.is_admitted):
                continue
            elif isinstance(item, Ended):
                self._remove(item.request_id)
                choice.parent.reader(Failed(item.request_id, item.error.exception()))
            else:
                self._follow(item)

    def _take_verdict(self, verdict: Admitted | Refused) -> None:
        if not (submission := self._unadmitted.pop(verdict.request_id, None)):
            return
        if isinstance(verdict, Admitted):
            submission.is_admitted = True
            return submission.reader(verdict)
        for request_id in list(submission.choices):
            self._remove(request_id)
        submission.reader(Failed(verdict.request_id, verdict.error.exception()))

    def _take_tokens(self, tokens: list[Token]) -> None:
        choices = self._choices
        for token in tokens:
            choice = choices.get(token.key.request_id)
            # A token may follow a lost one, in the moment before the loss is known.
            if choice and token.position == len(choice.output) and choice.parent.is_admitted:
                choice.output.append(token.token_id)
                if token.finish_reason:
                    self._remove(token.key.request_id)
                choice.parent.reader(token)

    def _follow(self, progress: Progress) -> None:
        if choice := self._choices.get(progress.request_id):
            choice.is_placed = not isinstance(progress, Interrupted)
            choice.parent.reader(progress)

    def _submit(self, submission: Submission) -> None:
        message, choices = submission.message, submission.choices
        if submission.submissions:
            history = History(
                submission.submissions,
                submission.is_admitted,
                {name: each.output.tolist() for name, each in choices.items() if each.output},
                tuple(name for name in submission.request_ids if name not in choices),
                submission.is_paused,
            )
            message = replace(message, history=history)
        submission.submissions += 1
        self._send(message)

    def _count_lost_dispatcher(self, submission: Submission) -> None:
        tokens = sum(len(choice.output) for choice in submission.choices.values())
        if tokens != submission.tokens_counted or submission.is_paused:
            submission.tokens_counted, submission.lost_dispatchers = tokens, 0
        elif submission.submissions:
            submission.lost_dispatchers += 1
        if submission.lost_dispatchers >= MAX_LOST_DISPATCHERS:
            message = (
                f"The dispatcher died {MAX_LOST_DISPATCHERS} times in a row with this request."
            )
            self._fail(submission, ApiError(503, message))

    def _fail(self, submission: Submission, error: ApiError) -> None:
        self.cancel(request_ids := list(submission.choices))
        for request_id in request_ids:
            submission.reader(Failed(request_id, error))

    def _remove(self, request_id: str) -> None:
        submission = self._choices.pop(request_id).parent
        del submission.choices[request_id]
        if not submission.choices:
            del self.live[submission]
            self._unadmitted.pop(submission.parent_id, None)
