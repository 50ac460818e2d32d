"""Lists what may make the table mislead: failures, cache hits, and a slow client."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cluster.bench.results import Result, Run, ServerInfo, Sweep
from cluster.bench.sweep import TARGET_PERCENT

_NOTABLE_LAG_S = 0.05


def cache_line(result: Result) -> str:
    shares = []
    for server in result.servers:
        figures = [run.figures for run in result.runs if run.server == server.label]
        known = [each for each in figures if each.cached_tokens is not None]
        cached = sum(each.cached_tokens or 0 for each in known)
        total = sum(each.prompt_tokens for each in known)
        shares.append(f"{server.label} " + (f"{cached} of {total}" if known else "not reported"))
    return f"Cached prompt tokens: {'; '.join(shares)}."


def caveats(result: Result) -> Iterator[str]:
    if len({server.model for server in result.servers}) > 1:
        yield "the servers name different models"
    for server in result.servers:
        runs = [run for run in result.runs if run.server == server.label]
        for caveat in _about_server(server, runs):
            yield f"{server.label}: {caveat}"
    for sweep in result.sweeps:
        for caveat in _about_sweep(sweep):
            yield f"{sweep.server}: {caveat}"
    if late := [run for run in result.runs if run.client_lag_s > _NOTABLE_LAG_S]:
        worst = max(late, key=lambda run: run.client_lag_s)
        yield (
            f"the client itself fell behind in {len(late)} of {len(result.runs)} runs, by up to"
            f" {worst.client_lag_s * 1000:.0f} ms ({worst.server}, {worst.workload}), and the"
            " latencies include that. Give it a free core"
        )
    if not result.complete:
        yield "the measurement is incomplete, so a figure may rest on fewer runs than asked"


def _about_server(server: ServerInfo, runs: Sequence[Run]) -> Iterator[str]:
    if server.lost:
        yield f"it stopped answering ({server.lost}), and its remaining turns were skipped"
    if "ignore_eos" in server.refused_fields:
        yield "it refuses ignore_eos, so its answers may end early"
    if "stream_options" in server.refused_fields:
        yield "it refuses stream_options. Where it gave no usage, a chunk with text is one token"
    records = [record for run in runs for record in run.requests]
    details = {record.error: record.detail for record in reversed(records)}
    for cause, count in Counter(r.error for r in records if r.error).most_common():
        yield f"{count} of {len(records)} requests failed with {cause} ({details[cause]})"
    if short := sum(run.figures.short_answers for run in runs):
        yield f"{short} of {len(records)} answers were shorter than asked, which is less work"
    if bundled := sum(run.figures.bundled_tokens for run in runs):
        total = sum(run.figures.output_tokens for run in runs)
        yield f"{bundled} of {total} tokens shared a chunk with another. Gaps are between chunks"


def _about_sweep(sweep: Sweep) -> Iterator[str]:
    if sweep.outcome == "never_met":
        yield (
            f"no rate tried reached {TARGET_PERCENT}% attainment. Start from a lower --rate,"
            " or loosen --ttft and --itl"
        )
    elif sweep.outcome == "never_overloaded":
        yield "it met the limits even with every request in one burst. Raise --requests"
    elif sweep.rate_per_s and (sweep.goodput_per_s or 0) < sweep.rate_per_s * 2 / 3:
        yield (
            "goodput is far below the highest rate, so the runs were too short to show that it"
            " can be sustained. Raise --requests"
        )
