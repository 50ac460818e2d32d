"""A router's live requests, as a state machine. It keeps all that a new dispatcher needs."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from engine.protocol.messages import Message, Token
from router.dispatch.actions import Event, Failed, Interrupted, Progress
from router.dispatch.request import History
from router.errors import ApiError
from router.session.messages import Admitted, Ended, Events, Pause, Submit, Withdraw

# A request that has lost so many sessions in a row without a token may be what ends them.
MAX_FRUITLESS_SUBMISSIONS = 8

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
    fruitless: int = 0
    tokens_submitted: int = 0  # Its live choices had so many at the last submission.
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
        self._unadmitted = 0

    # The clients call these methods.

    def require_room(self, max_waiting: int) -> None:
        """The dispatcher limits the queue, unless there is none."""
        if not self.is_open and self._unadmitted >= max_waiting:
            raise ApiError(429, "The server's queue is full. Try again shortly.")

    def submit(self, message: Submit, reader: Reader, now: float) -> Submission:
        submission = Submission(message, reader, waits_since=now)
        submission.choices = {name: _Choice(submission) for name in submission.request_ids}
        self.live[submission] = None
        self._choices |= submission.choices
        self._unadmitted += 1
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

    def open(self) -> None:
        """Hears that a new session's dispatcher takes requests."""
        self.is_open = True
        for submission in self.live:
            self._submit(submission)

    def lose(self, now: float) -> None:
        if not self.is_open:
            return
        self.is_open = False
        for submission in list(self.live):
            submission.waits_since = now
            has_gained = _tokens(submission) != submission.tokens_submitted or submission.is_paused
            submission.fruitless = 0 if has_gained else submission.fruitless + 1
            for request_id, choice in list(submission.choices.items()):
                if choice.is_placed:
                    self._follow(Interrupted(request_id, "dispatcher_lost"))
            if submission.fruitless >= MAX_FRUITLESS_SUBMISSIONS:
                times = f"{MAX_FRUITLESS_SUBMISSIONS} times in a row"
                message = f"The dispatcher was lost {times} while it had this request."
                self._fail(submission, ApiError(503, message))

    def expire(self, now: float, timeout_s: float) -> None:
        if not self.is_open:
            for submission in [each for each in self.live if now - each.waits_since >= timeout_s]:
                message = f"The dispatcher did not come back in {timeout_s:g} s."
                self._fail(submission, ApiError(503, f"{message} See `cluster status`."))

    def take(self, events: Events) -> None:
        for item in events.items if self.is_open else ():
            if isinstance(item, list):
                self._take_tokens(item)
            elif not (choice := self._choices.get(item.request_id)):
                continue
            elif isinstance(item, Admitted):
                choice.parent.is_admitted = True
                self._unadmitted -= 1
                choice.parent.reader(item)
            elif isinstance(item, Ended):
                whole = choice.parent
                for request_id in [item.request_id] if whole.is_admitted else whole.request_ids:
                    self._remove(request_id)
                whole.reader(Failed(item.request_id, item.error.exception()))
            elif choice.parent.is_admitted:
                self._follow(item)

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
                {name: each.output.tolist() for name, each in choices.items() if each.output},
                tuple(name for name in submission.request_ids if name not in choices),
                submission.is_paused,
            )
            message = replace(message, is_admitted=submission.is_admitted, history=history)
        submission.submissions += 1
        submission.tokens_submitted = _tokens(submission)
        self._send(message)

    def _fail(self, submission: Submission, error: ApiError) -> None:
        self.cancel(request_ids := list(submission.choices))
        for request_id in request_ids:
            submission.reader(Failed(request_id, error))

    def _remove(self, request_id: str) -> None:
        submission = self._choices.pop(request_id).parent
        del submission.choices[request_id]
        if not submission.choices:
            del self.live[submission]
            if not submission.is_admitted:
                self._unadmitted -= 1


def _tokens(submission: Submission) -> int:
    return sum(len(choice.output) for choice in submission.choices.values())
