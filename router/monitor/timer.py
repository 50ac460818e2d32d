"""Times one request for the metrics and the dashboard. Its stages follow its first choice."""

import time
from typing import Literal

from router.dispatch.actions import Landed, Placed, Progress
from router.monitor.metrics import Metrics

Stage = Literal["queue", "prefill", "transfer", "decode"]

_MOST_STAGES = 64


class RequestTimer:
    def __init__(self, metrics: Metrics, request_id: str) -> None:
        self._metrics, self.request_id = metrics, request_id
        self.arrived = time.monotonic()
        self.stages: list[tuple[Stage, float]] = [("queue", self.arrived)]
        self.workers: tuple[str, ...] = ()
        self.first_token_at = self.ended = self._started = 0.0
        self.outcome = "running"
        self.prompt_tokens = self.resumes = 0
        self._is_prefilling = False
        # These two lists have an entry for each choice.
        self.tokens: list[int] = []
        self._last_at: list[float] = []

    def admitted(self, prompt_tokens: int, choices: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.tokens, self._last_at = [0] * choices, [0.0] * choices
        self._metrics.recent.append(self)

    def follow(self, choice: int, progress: Progress) -> None:
        metrics, now = self._metrics, time.monotonic()
        stage: Stage = "queue"
        if isinstance(progress, Placed):
            stage = "prefill"
            if not self._started:
                self._started = now
                metrics.queue_time.observe(now - self.arrived)
            if choice == 0:
                self.workers = progress.workers
        elif isinstance(progress, Landed):
            stage = "decode"
            if choice == 0:
                metrics.transfer_time.observe(now - self.stages[-1][1])
        else:
            self.resumes += 1
            metrics.resumes[progress.cause] += 1
        if choice == 0:
            self._enter(stage, now)

    def token(self, choice: int, is_shown: bool = True) -> None:
        metrics, now = self._metrics, time.monotonic()
        if last_at := self._last_at[choice]:
            metrics.gap.observe(now - last_at)
        elif not self.first_token_at:
            self.first_token_at = now
            metrics.first_token.observe(now - self.arrived)
            metrics.prefill_time.observe(now - self._started)
            metrics.prompt_tokens += self.prompt_tokens
        if self._is_prefilling and choice == 0:
            self._enter("transfer" if len(self.workers) == 2 else "decode", now)
        if is_shown:
            metrics.generation_tokens += 1
            self.tokens[choice] += 1
        self._last_at[choice] = now

    def end(self, outcome: str) -> str:
        """Returns a summary for the log."""
        metrics, tokens, longest = self._metrics, sum(self.tokens), max(self.tokens)
        self.ended, self.outcome = time.monotonic(), outcome
        decode_s = max(self._last_at) - self.first_token_at
        metrics.outcomes[outcome] += 1
        if outcome in ("stop", "length"):
            metrics.latency.observe(max(self._last_at) - self.arrived)
            metrics.decode_time.observe(decode_s)
            metrics.prompt_size.observe(self.prompt_tokens)
            metrics.output_size.observe(tokens)
            metrics.longest_choice.observe(longest)
            if longest > 1:
                metrics.mean_gap.observe(decode_s / (longest - 1))
        summary = f"{outcome}, {tokens} tokens in {self.ended - self.arrived:.3f} s"
        if not self.first_token_at:
            return summary
        return (
            f"{summary} (queue {self._started - self.arrived:.3f} s, first token"
            f" {self.first_token_at - self._started:.3f} s, the rest {decode_s:.3f} s)"
        )

    def _enter(self, stage: Stage, now: float) -> None:
        self._is_prefilling = stage == "prefill"
        # The limit keeps the list short for a request that is preempted again and again.
        del self.stages[_MOST_STAGES - 1 :]
        self.stages.append((stage, now))
