"""Workloads, which are requests' lengths and arrival times. prompts.py makes up their tokens."""

import itertools
import random
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from cluster.bench.results import Measures, Settings
from engine.errors import ConfigError

HASH_BLOCK_TOKENS = 512
DEFAULT_RATE_PER_S = 1.0
DEFAULT_REQUESTS = 50


class Request(msgspec.Struct, frozen=True):
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    measures: Measures = "both"
    # Equal ids stand for equal runs of `block_tokens` tokens, which scaling may make fractional.
    hash_ids: tuple[int, ...] = ()
    block_tokens: float = HASH_BLOCK_TOKENS
    conversation: str = ""  # Some traces say which requests are turns of one conversation.


class Workload(msgspec.Struct, frozen=True):
    name: str
    requests: tuple[Request, ...]
    rate_per_s: float | None = None  # The mean rate is set if the arrivals can be rescaled.

    @property
    def span_s(self) -> float:
        return self.requests[-1].arrival_s

    def at_rate(self, rate_per_s: float) -> "Workload":
        """Returns the same pattern of arrivals, stretched to exactly this mean rate."""
        intervals = len(self.requests) - 1
        if intervals and not self.span_s:
            raise ConfigError(
                f"the first {intervals + 1} requests of the {self.name} arrive together, so they"
                " have no rate to change. Raise --requests"
            )
        stretch = intervals / rate_per_s / self.span_s if intervals else 1
        requests = tuple(replace(r, arrival_s=r.arrival_s * stretch) for r in self.requests)
        return Workload(self.name, requests, rate_per_s)


def _single(settings: Settings) -> list[Request]:
    return [Request(0, settings.prompt_tokens or 256, settings.output_tokens or 128)]


def _batch(settings: Settings) -> list[Request]:
    return _single(settings) * (settings.requests or 16)


def _mixed(settings: Settings) -> list[Request]:
    chats = [Request(0, 64, settings.output_tokens or 256, "gaps")] * 4
    return chats + [
        Request(0.7 * (index + 1), settings.prompt_tokens or 1024, 16, "first_token")
        for index in range(settings.requests or 6)
    ]


def poisson_arrivals_s(count: int, seed: int) -> list[float]:
    """They come at a mean rate of one a second."""
    generator = random.Random(seed)
    waits_s = (generator.expovariate(1) for _ in range(count - 1))
    return list(itertools.accumulate(waits_s, initial=0.0))


def _poisson(settings: Settings) -> list[Request]:
    [request], count = _single(settings), settings.requests or DEFAULT_REQUESTS
    return [replace(request, arrival_s=at) for at in poisson_arrivals_s(count, settings.seed)]


BUILT_IN = {"single": _single, "batch": _batch, "mixed": _mixed, "poisson": _poisson}


def built_in(name: str, settings: Settings) -> Workload:
    workload = Workload(name, tuple(BUILT_IN[name](settings)))
    return workload.at_rate(DEFAULT_RATE_PER_S) if name == "poisson" else workload


def replay(rows: Sequence[Request], settings: Settings) -> Workload:
    """`rows` are a trace's, in order of arrival."""
    rows = rows[: settings.requests or (DEFAULT_REQUESTS if settings.sweep else None)]
    length_scale, time_scale = settings.length_scale or 1, settings.time_scale or 1
    requests = tuple(
        Request(
            (row.arrival_s - rows[0].arrival_s) * time_scale,
            settings.prompt_tokens or max(round(row.prompt_tokens * length_scale), 1),
            settings.output_tokens or max(round(row.output_tokens * length_scale), 1),
            hash_ids=row.hash_ids,
            block_tokens=row.block_tokens * length_scale,
        )
        for row in rows
    )
    span_s = requests[-1].arrival_s
    return Workload("trace", requests, (len(requests) - 1) / span_s if span_s else None)


def whole_conversations(rows: Sequence[Request], count: int, seed: int) -> list[Request]:
    """Samples about `count` requests from all of a trace, since its start has no later turns."""
    conversations: dict[object, list[Request]] = {}
    for index, row in enumerate(rows):
        # Two blocks identify a conversation, since many begin with the same system prompt.
        conversations.setdefault(row.conversation or row.hash_ids[:2] or index, []).append(row)
    chosen: list[Request] = []
    for turns in random.Random(seed).sample(list(conversations.values()), len(conversations)):
        if len(chosen) >= count:
            break
        chosen += turns
    return sorted(chosen, key=lambda row: row.arrival_s)


def scaled_to_fit(rows: Sequence[Request], settings: Settings, max_model_len: int) -> Workload:
    """Keeps every row. Unless a scale is set, the lengths are halved until they fit."""
    longest = max(row.prompt_tokens + row.output_tokens for row in rows)
    scale = settings.length_scale or 0.5 ** (longest // max_model_len).bit_length()
    return cut_to_fit(replay(rows, Settings(length_scale=scale)), max_model_len)


def cut_to_fit(workload: Workload, max_model_len: int) -> Workload:
    """Prompts lose their ends, so shared prefixes stay. An answer may claim half the context."""

    def fit(request: Request) -> Request:
        max_prompt_tokens = max_model_len - min(request.output_tokens, max_model_len // 2)
        prompt_tokens = min(request.prompt_tokens, max_prompt_tokens)
        output_tokens = min(request.output_tokens, max_model_len - prompt_tokens)
        return replace(request, prompt_tokens=prompt_tokens, output_tokens=output_tokens)

    return replace(workload, requests=tuple(map(fit, workload.requests)))
