"""Turns a running request's events into deltas, and counts its tokens as they come."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from engine.protocol.messages import Token
from router.dispatch.actions import Failed
from router.frontend.output_processor import OutputDelta, OutputProcessor
from router.monitor.timer import RequestTimer
from router.session.event_queue import Item
from router.session.messages import Admitted

# It deals with a delta without waiting, or returns False and leaves it to the request's task.
DeltaSink = Callable[[OutputDelta], bool]


@dataclass(slots=True)
class Usage:
    """A request's tokens so far. A prompt counts once, however many choices it has."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(eq=False, slots=True)
class EventReader:
    running: dict[str, OutputProcessor]  # These choices have not ended. The keys are their ids.
    usage: Usage
    timer: RequestTimer
    is_shown: bool
    sink: DeltaSink | None
    cancel: Callable[[Iterable[str]], None]
    outcome: str = "abort"
    _is_cut: bool = False

    def take(self, event: Item) -> OutputDelta | None:
        """Returns a choice's first delta, the request's last, and any that the sink has left."""
        if not isinstance(event, Token):
            if not isinstance(event, Admitted) and (choice := self.running.get(event.request_id)):
                if isinstance(event, Failed):
                    self.outcome = "error"
                    raise event.error
                self.timer.follow(choice.index, event)
            return None
        if not (choice := self.running.get(event.key.request_id)):
            return None  # The token came after a stop string.
        delta = choice.add(event)
        self.timer.token(choice.index, self.is_shown, event.waited_s)
        if self.is_shown:
            self.usage.completion_tokens += 1
        if choice.splitter and choice.splitter.was_reasoning:
            self.usage.reasoning_tokens += 1
        if event.position == 0 and event.key.choice == 0:
            self.usage.cached_tokens += event.cached_tokens
            self.timer.count_cached(event.cached_tokens)
        if delta.finish_reason:
            del self.running[event.key.request_id]
            self.cancel([event.key.request_id])
            self._is_cut |= delta.finish_reason == "length"
            if not self.running:
                self.outcome = "length" if self._is_cut else "stop"
                return delta
        return None if event.position and self.sink and self.sink(delta) else delta
