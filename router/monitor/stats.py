"""The counts and times of requests. Each router keeps its own, and the dispatcher adds them up.

A router hands over only what it has counted since the last time. So the sums never fall when a
router dies, and they start from 0 with a new dispatcher, as Prometheus expects of a counter.
"""

import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from router.errors import ApiError, TenantLimitError
from router.monitor.histogram import Histogram, Observations
from router.monitor.timeline import ListedRequest, RequestTimeline

_SECONDS = tuple(round(m * 10.0**e, 4) for e in range(-3, 3) for m in (1, 1.5, 2.5, 4, 6))
_TOKENS = tuple(m * 10**e for e in range(7) for m in (1, 2, 5))
# Alerts that were written for vLLM name its bounds, so a histogram has those as well.
_VLLM_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)  # fmt: skip
_VLLM_GAP = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)  # fmt: skip
_VLLM_REQUEST = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)  # fmt: skip
# Every tenant has a series for each bound, so these are fewer than the cluster's.
_TENANT_FIRST_TOKEN = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
RECENT_REQUESTS = 50

_Key = TypeVar("_Key")


class TenantUpdate(msgspec.Struct, frozen=True, array_like=True):
    prompt_tokens: int
    cached_tokens: int
    generation_tokens: int
    resumes: int
    outcomes: dict[str, int]
    refusals: dict[str, int]
    first_token: Observations | None


class StatsUpdate(msgspec.Struct, frozen=True):
    histograms: list[Observations | None]
    resumes: dict[str, int]
    refusals: dict[int, int]
    tenants: dict[str, TenantUpdate]
    requests: list[ListedRequest]
    trace_failures: int
    certificate_expiry: float | None


@dataclass(slots=True)
class TenantUsage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    resumes: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)  # The keys are reasons.
    first_token: Histogram = field(default_factory=lambda: Histogram(_TENANT_FIRST_TOKEN))

    def take(self) -> TenantUpdate | None:
        numbers = self.prompt_tokens, self.cached_tokens, self.generation_tokens, self.resumes
        if not (any(numbers) or self.outcomes or self.refusals):
            return None
        self.prompt_tokens = self.cached_tokens = self.generation_tokens = self.resumes = 0
        counts = _take(self.outcomes), _take(self.refusals)
        return TenantUpdate(*numbers, *counts, self.first_token.take())

    def add(self, update: TenantUpdate) -> None:
        self.prompt_tokens += update.prompt_tokens
        self.cached_tokens += update.cached_tokens
        self.generation_tokens += update.generation_tokens
        self.resumes += update.resumes
        self.outcomes.update(update.outcomes)
        self.refusals.update(update.refusals)
        self.first_token.add(update.first_token)


class RequestStats:
    def __init__(self) -> None:
        self.tenants: defaultdict[str, TenantUsage] = defaultdict(TenantUsage)
        self.resumes: Counter[str] = Counter()  # The keys are causes.
        self.refusals: Counter[int] = Counter()  # The keys are HTTP statuses.
        self.recent: defaultdict[str, deque[RequestTimeline]] = defaultdict(  # By tenant.
            lambda: deque(maxlen=RECENT_REQUESTS)
        )
        self.trace_failures = 0
        # A router sets these two. The first returns the failures since its last call.
        self.take_trace_failures: Callable[[], int] = lambda: 0
        self.read_certificate_expiry: Callable[[], float | None] = lambda: None
        self.histograms: list[tuple[str, str, Histogram]] = []  # Each has its name and its text.

        def histogram(
            name: str, text: str, vllm: Sequence[float] = _VLLM_REQUEST, prefix: str = "vllm:"
        ) -> Histogram:
            made = Histogram(_TOKENS if name.endswith("_tokens") else sorted({*_SECONDS, *vllm}))
            self.histograms.append((prefix + name, text, made))
            return made

        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to first token.", _VLLM_FIRST_TOKEN
        )
        self.gap = histogram(
            "inter_token_latency_seconds", "Between two tokens of a choice.", _VLLM_GAP
        )
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to last token.")
        self.mean_gap = histogram(
            "request_time_per_output_token_seconds", "A request's mean gap.", _VLLM_GAP
        )
        self.queue_time = histogram("request_queue_time_seconds", "All waits for a worker.")
        self.inference_time = histogram("request_inference_time_seconds", "All but those waits.")
        self.prefill_time = histogram(
            "request_prefill_time_seconds", "From the first step to first token."
        )
        self.transfer_time = histogram(
            "request_transfer_time_seconds", "From first token to the KV's landing.", (), "kvbaton_"
        )
        self.decode_time = histogram("request_decode_time_seconds", "From first token to last.")
        self.prompt_size = histogram("request_prompt_tokens", "A request's prompt tokens.")
        self.output_size = histogram("request_generation_tokens", "A request's generated tokens.")
        self.longest_choice = histogram("request_max_num_generation_tokens", "Its longest choice.")

    @contextlib.contextmanager
    def counting_refusals(self, tenant: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            reasons = self.tenants[tenant].refusals
            # A tenant's own limit says nothing about the cluster, so it is no sign of overload.
            if isinstance(error, TenantLimitError):
                reasons[str(error.code)] += 1
            else:
                reasons["overloaded" if error.status == 429 else "other"] += 1
                self.refusals[error.status] += 1
            raise

    def totals(self) -> TenantUsage:
        """Returns the tokens and the outcomes of all tenants together."""
        usages = self.tenants.values()
        return TenantUsage(
            sum(usage.prompt_tokens for usage in usages),
            sum(usage.cached_tokens for usage in usages),
            sum(usage.generation_tokens for usage in usages),
            outcomes=sum((usage.outcomes for usage in usages), Counter()),
        )

    def take(self) -> StatsUpdate:
        """Returns all that is new, with the recent requests that were running last time."""
        requests = []
        for timelines in self.recent.values():
            running = [timeline for timeline in timelines if not timeline.ended_at]
            requests += [timeline.listed() for timeline in timelines]
            timelines.clear()
            timelines.extend(running)
        return StatsUpdate(
            [histogram.take() for _, _, histogram in self.histograms],
            _take(self.resumes),
            _take(self.refusals),
            {name: update for name, usage in self.tenants.items() if (update := usage.take())},
            requests,
            self.take_trace_failures(),
            self.read_certificate_expiry(),
        )

    def add(self, update: StatsUpdate) -> None:
        for (_, _, histogram), observed in zip(self.histograms, update.histograms, strict=True):
            histogram.add(observed)
        self.resumes.update(update.resumes)
        self.refusals.update(update.refusals)
        self.trace_failures += update.trace_failures
        for name, usage in update.tenants.items():
            self.tenants[name].add(usage)


def _take(counter: Counter[_Key]) -> dict[_Key, int]:
    taken = dict(counter)
    counter.clear()
    return taken
