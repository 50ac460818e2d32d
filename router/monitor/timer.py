"""Times one request, for the metrics, the dashboard and the traces."""

import time

from engine.protocol.messages import DEFAULT_TENANT
from router.dispatch.actions import Landed, Placed, Progress
from router.monitor.stats import RequestStats
from router.monitor.timeline import RequestTimeline, StageStart

_MOST_STAGES = 64


class RequestTimer:
    __slots__ = (
        "_arrived_at",
        "_is_prefilling",
        "_last_token_at",
        "_queued_since",
        "_stats",
        "_usage",
        "timeline",
    )

    def __init__(self, stats: RequestStats, request_id: str, tenant: str = DEFAULT_TENANT) -> None:
        self._stats, self._usage = stats, stats.tenants[tenant]
        self._arrived_at = time.monotonic()
        self.timeline = RequestTimeline(request_id, [StageStart("queue", self._arrived_at)], tenant)
        self._is_prefilling = False
        # These follow the first choice. It waits in the router, and then on its worker.
        self._queued_since: float | None = self._arrived_at
        self._last_token_at: list[float] = []  # Each choice has its own time.

    def admitted(self, prompt_tokens: int, choices: int) -> None:
        self.timeline.prompt_tokens, self.timeline.admitted_at = prompt_tokens, time.monotonic()
        self.timeline.output_tokens = [0] * choices
        self._last_token_at = [0.0] * choices
        self._stats.recent[self.timeline.tenant].append(self.timeline)

    def count_cached(self, tokens: int) -> None:
        self._usage.cached_tokens += tokens
        self.timeline.cached_tokens += tokens

    def follow(self, choice: int, progress: Progress) -> None:
        stats, timeline, now = self._stats, self.timeline, time.monotonic()
        if isinstance(progress, Placed):
            start = StageStart("prefill", now, progress.workers)
            if choice == 0:
                self._leave_queue(now)
                timeline.workers = progress.workers
        elif isinstance(progress, Landed):
            start = StageStart("decode", now)
            if choice == 0:
                stats.transfer_time.observe(now - timeline.stages[-1].at)
        else:
            start = StageStart("queue", now, cause=progress.cause)
            timeline.resumes += 1
            self._usage.resumes += 1
            stats.resumes[progress.cause] += 1
            if choice == 0:
                self._queued_since = now
        if choice == 0:
            self._enter(start)

    def token(self, choice: int, is_shown: bool = True, waited_s: float = 0) -> None:
        stats, timeline, now = self._stats, self.timeline, time.monotonic()
        if waited_s and choice == 0:
            timeline.queue_s += waited_s
        if last_at := self._last_token_at[choice]:
            stats.gap.observe(now - last_at)
        elif not timeline.first_token_at:
            timeline.first_token_at = now
            stats.first_token.observe(now - self._arrived_at)
            timeline.first_queue_s = timeline.queue_s
            stats.prefill_time.observe(max(now - self._arrived_at - timeline.queue_s, 0))
            self._usage.first_token.observe(now - self._arrived_at)
            self._usage.prompt_tokens += timeline.prompt_tokens
        if self._is_prefilling and choice == 0:
            self._enter(StageStart("transfer" if len(timeline.workers) == 2 else "decode", now))
        if is_shown:
            self._usage.generation_tokens += 1
            timeline.output_tokens[choice] += 1
        self._last_token_at[choice] = now

    def pooled(self, waited_s: float) -> None:
        """Takes the last result of a pooling request, after which no stage follows."""
        self._is_prefilling = False
        self.token(0, is_shown=False, waited_s=waited_s)

    def end(self, outcome: str) -> str:
        """Returns a summary for the log."""
        stats, timeline = self._stats, self.timeline
        timeline.ended_at, timeline.outcome = time.monotonic(), outcome
        tokens, longest = sum(timeline.output_tokens), max(timeline.output_tokens)
        last_token_at = max(self._last_token_at)
        decode_s = last_token_at - timeline.first_token_at
        self._usage.outcomes[outcome] += 1
        self._leave_queue(timeline.ended_at)
        stats.queue_time.observe(timeline.queue_s)
        if outcome in ("stop", "length"):
            stats.latency.observe(last_token_at - self._arrived_at)
            stats.decode_time.observe(decode_s)
            stats.inference_time.observe(
                max(last_token_at - self._arrived_at - timeline.queue_s, 0)
            )
            stats.prompt_size.observe(timeline.prompt_tokens)
            stats.output_size.observe(tokens)
            stats.longest_choice.observe(longest)
            if longest > 1:
                stats.mean_gap.observe(decode_s / (longest - 1))
        summary = f"{outcome}, {tokens} tokens in {timeline.ended_at - self._arrived_at:.3f} s"
        if not timeline.first_token_at:
            return summary
        prefill_s = max(timeline.first_token_at - self._arrived_at - timeline.first_queue_s, 0)
        rest_s = max(decode_s - (timeline.queue_s - timeline.first_queue_s), 0)
        return (
            f"{summary} (queue {timeline.queue_s:.3f} s, first token {prefill_s:.3f} s,"
            f" the rest {rest_s:.3f} s)"
        )

    def _leave_queue(self, now: float) -> None:
        if self._queued_since is not None:
            self.timeline.queue_s += now - self._queued_since
            self._queued_since = None

    def _enter(self, start: StageStart) -> None:
        self._is_prefilling = start.stage == "prefill"
        # The limit keeps the list short for a request that is preempted again and again.
        del self.timeline.stages[_MOST_STAGES - 1 :]
        self.timeline.stages.append(start)
