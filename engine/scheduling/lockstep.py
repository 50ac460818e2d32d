"""Keeps a replica's attention groups in step, as a state machine on each one's first rank.

Groups that share their experts meet in every layer, so none may skip a step. Each sends the others
its vote for the next step, which is that step's size, and runs it once it has all of theirs. They
then choose the same graph from the same votes. A group with no work votes only when another has,
for a dummy step. So when all are idle, nothing is sent and nothing runs.
"""

from engine.config import Replica
from engine.protocol.messages import Message
from engine.scheduling.events import Outbox, Send
from engine.scheduling.output import SchedulerOutput, StepSize

_ASK_S = 0.5
# A group may still be starting its transport when another begins to serve.
_LEAST_PATIENCE_S = 8.0
_IDLE_S = 1.0  # After so long without a step, the last one says nothing of the next.


class Votes(Message, frozen=True):
    """A group's last two votes. No group gets further ahead, so this makes up for any lost one."""

    start_id: str
    group: int
    sizes: dict[int, StepSize]  # The keys count the replica's steps.
    asks: bool = False  # The sender has waited long, and wants the receiver's votes again.


class Lockstep:
    def __init__(self, replica: Replica, silence_timeout_s: float, outbox: Outbox) -> None:
        self._replica, self._outbox = replica, outbox
        self._most_asks = max(silence_timeout_s, _LEAST_PATIENCE_S) / _ASK_S
        self._others = [group for group in range(replica.groups) if group != replica.group]
        self._step = 0  # This one is the next to be agreed on.
        self._own: dict[int, StepSize] = {}
        self._heard: dict[int, dict[int, StepSize]] = {}  # By step, and then by group.
        self._proposed: SchedulerOutput | None = None
        self._ask_at = 0.0
        self._unanswered = dict.fromkeys(self._others, 0)
        self._other_rows, self._agreed_at = 0, 0.0

    @property
    def has_voted(self) -> bool:
        return self._proposed is not None

    @property
    def is_awaited(self) -> bool:
        """Whether another group has voted for the next step."""
        return self._step in self._heard

    def other_rows(self, now: float) -> int:
        """Returns the most rows that another group is expected to have in the next step."""
        return self._other_rows if now - self._agreed_at < _IDLE_S else 0

    def vote(self, output: SchedulerOutput, now: float) -> None:
        self._own.pop(self._step - 2, None)
        self._own[self._step], self._proposed, self._ask_at = output.size, output, now + _ASK_S
        for group in self._others:
            self._send(group)

    def receive(self, votes: Votes) -> None:
        if votes.start_id != self._replica.start_id or votes.group not in self._unanswered:
            return
        self._unanswered[votes.group] = 0
        for step, size in votes.sizes.items():
            if self._step <= step <= self._step + 1:
                self._heard.setdefault(step, {})[votes.group] = size
        if votes.asks:
            self._send(votes.group)

    def take_agreed(self, now: float) -> SchedulerOutput | None:
        """Returns the step that it voted for, once every group has voted."""
        if not (output := self._proposed):
            return None
        sizes = self._heard.get(self._step, {}) | {self._replica.group: output.size}
        if len(sizes) < self._replica.groups:
            self._ask([group for group in self._others if group not in sizes], now)
            return None
        others = self._heard.pop(self._step).values()
        self._other_rows = max(0 if size.is_dummy else size.rows for size in others)
        self._agreed_at = now
        self._step, self._proposed = self._step + 1, None
        return output.with_input(sizes=[sizes[group] for group in sorted(sizes)])

    def _ask(self, groups: list[int], now: float) -> None:
        """Silence is counted in asks, so that a group that was itself held up blames no other."""
        if now < self._ask_at:
            return
        self._ask_at = now + _ASK_S
        for group in groups:
            if self._unanswered[group] >= self._most_asks:
                silence_s = self._unanswered[group] * _ASK_S
                raise TimeoutError(f"its replica's group {group} was silent for {silence_s:g} s")
            self._unanswered[group] += 1
            self._send(group, asks=True)

    def _send(self, group: int, asks: bool = False) -> None:
        replica = self._replica
        votes = Votes(replica.start_id, replica.group, self._own.copy(), asks)
        self._outbox.append(Send(replica.leaders[group], votes))
