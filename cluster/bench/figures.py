"""Computes latency, throughput and goodput from timestamps. Nothing here reads a clock."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from cluster.bench.results import Figures, Record, Run, Settings, Spread, Summary


def spread(values: Iterable[float]) -> Spread | None:
    """Percentiles go by nearest rank, so that each is a value that occurred."""
    ordered = sorted(values)
    if not ordered:
        return None
    count = len(ordered)
    return Spread(ordered[(count - 1) // 2], ordered[count - 1 - count // 100], ordered[-1])


def gaps(times_s: Sequence[float]) -> list[float]:
    # Gaps are rounded as the times are, or a gap that equals its limit could exceed it.
    return [round(later - earlier, 6) for earlier, later in itertools.pairwise(times_s)]


def has_missed(record: Record, settings: Settings) -> bool:
    """A cancelled request has missed only if no later token could have saved it."""
    if record.error:
        return True
    times_s = record.token_times_s
    if (times_s[0] if times_s else record.end_s) - record.arrival_s > settings.ttft_s:
        return True
    # The p99 gap is within the limit while at most one gap in each full hundred is over it.
    gap_count = (record.asked_tokens if record.cancelled else len(times_s)) - 1
    return sum(gap > settings.itl_s for gap in gaps(times_s)) > max(gap_count, 0) // 100


def measure(records: Sequence[Record], settings: Settings) -> Figures:
    duration_s = max(record.end_s for record in records)
    # A failed request is a miss, and stays out of the latencies, which it could only flatter.
    served = [record for record in records if not record.error and record.token_times_s]
    missed = sum(has_missed(record, settings) for record in records)
    met = sum(not r.cancelled and not has_missed(r, settings) for r in records)
    output_tokens = sum(record.output_tokens for record in served)
    return Figures(
        ttft_s=spread(
            round(r.token_times_s[0] - r.arrival_s, 6) for r in served if r.measures != "gaps"
        ),
        gap_s=spread(
            gap for r in served if r.measures != "first_token" for gap in gaps(r.token_times_s)
        ),
        tokens_per_s=output_tokens / duration_s,
        attainment=met / max(met + missed, 1),
        goodput_per_s=met / duration_s,
        requests=len(records),
        errors=dict(Counter(record.error for record in records if record.error)),
        short_answers=sum(r.output_tokens < r.asked_tokens for r in served if not r.cancelled),
        prompt_tokens=sum(record.prompt_tokens for record in served if not record.cancelled),
        cached_tokens=_sum_known(record.cached_tokens for record in served),
        output_tokens=output_tokens,
        bundled_tokens=sum(max(r.output_tokens - len(r.token_times_s), 0) for r in served),
    )


def summarize(runs: Iterable[Run]) -> list[Summary]:
    groups: dict[tuple[str, str, float | None], list[Run]] = {}
    for run in runs:
        groups.setdefault((run.server, run.workload, run.rate_per_s), []).append(run)
    return [
        Summary(
            server=server,
            workload=workload,
            rate_per_s=rate_per_s,
            runs=len(group),
            stopped_early=any(run.stopped_early for run in group),
            figures=_combine([run.figures for run in group]),
        )
        for (server, workload, rate_per_s), group in groups.items()
    ]


def _combine(repetitions: Sequence[Figures]) -> Figures:
    return Figures(
        ttft_s=_median_spread(each.ttft_s for each in repetitions),
        gap_s=_median_spread(each.gap_s for each in repetitions),
        tokens_per_s=statistics.median(each.tokens_per_s for each in repetitions),
        attainment=statistics.median(each.attainment for each in repetitions),
        goodput_per_s=statistics.median(each.goodput_per_s for each in repetitions),
        # Counts are totalled, because a median would hide the one repetition that went wrong.
        requests=sum(each.requests for each in repetitions),
        errors=dict(sum((Counter(each.errors) for each in repetitions), Counter[str]())),
        short_answers=sum(each.short_answers for each in repetitions),
        prompt_tokens=sum(each.prompt_tokens for each in repetitions),
        cached_tokens=_sum_known(each.cached_tokens for each in repetitions),
        output_tokens=sum(each.output_tokens for each in repetitions),
        bundled_tokens=sum(each.bundled_tokens for each in repetitions),
    )


def _median_spread(spreads: Iterable[Spread | None]) -> Spread | None:
    known = [(each.p50, each.p99, each.max) for each in spreads if each]
    return Spread(*map(statistics.median, zip(*known, strict=True))) if known else None


def _sum_known(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
