"""Prints a result as text: a table for each workload, with a column for each figure."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from cluster.bench.results import Figures, Result, Spread, Summary, Sweep
from cluster.bench.sweep import TARGET_PERCENT
from cluster.cli import display

_WIDTH = 100
# Each column has a heading, and says whether less is better.
_COLUMNS = (
    ("ttft\np50", True),
    ("ttft\np99", True),
    ("ttft\nmax", True),
    ("gap\np50", True),
    ("gap\np99", True),
    ("gap\nmax", True),
    ("tokens\n/s", False),
    ("goodput\nreq/s", False),
)


def point_name(workload: str, rate_per_s: float | None) -> str:
    return f"{workload} at {rate_per_s:.3g} req/s" if rate_per_s else workload


def percent(share: float) -> str:
    """The share is rounded down, so that 89.6% does not read as a pass."""
    return f"{int(share * 100 + 1e-9)}%"


def show_result(result: Result) -> None:
    settings, labels = result.settings, [server.label for server in result.servers]
    for server in result.servers:
        display.say(f"{server.label}: {server.model} at {server.url}")
    display.say(
        f"Times in ms. Limits: first token {settings.ttft_s * 1000:g}, a request's p99 gap"
        f" {settings.itl_s * 1000:g}."
        + (f" Medians of {settings.repeat}." if settings.repeat > 1 else "")
    )
    if len(labels) > 1:
        display.say(f"Ratios: how many times better {labels[0]} is than the row above.")
    for workload in dict.fromkeys(summary.workload for summary in result.summaries):
        summaries = [summary for summary in result.summaries if summary.workload == workload]
        summaries.sort(key=lambda each: (each.rate_per_s or 0, labels.index(each.server)))
        if sweeps := [sweep for sweep in result.sweeps if sweep.workload == workload]:
            _show_sweep_points(workload, summaries, labels)
            _show_sweeps(sweeps)
        else:
            for rate_per_s in dict.fromkeys(summary.rate_per_s for summary in summaries):
                point = [summary for summary in summaries if summary.rate_per_s == rate_per_s]
                _show_point(point_name(workload, rate_per_s), point, labels[0])


def _show_point(title: str, summaries: Sequence[Summary], first_label: str) -> None:
    rows = []
    first = summaries[0] if summaries[0].server == first_label else None
    for summary in summaries:
        rows.append(_row(summary.server, summary))
        if first and summary is not first:
            pairs = zip(_values(first.figures), _values(summary.figures), _COLUMNS, strict=True)
            ratios = [_ratio(b, a) if less else _ratio(a, b) for a, b, (_, less) in pairs]
            rows.append(["  ratio", *ratios])
    _print_figures(title, "server", rows)


def _show_sweep_points(workload: str, summaries: Sequence[Summary], labels: Sequence[str]) -> None:
    for label in labels:
        rows = [
            _row(f"{each.rate_per_s:.3g}{' *' if each.stopped_early else ''}", each)
            for each in summaries
            if each.server == label
        ]
        if rows:
            _print_figures(f"{workload} on {label}", "req/s", rows)
    if any(summary.stopped_early for summary in summaries):
        display.say("* Stopped early, once too many requests had missed.", "dim")


def _show_sweeps(sweeps: Sequence[Sweep]) -> None:
    notes = {
        "found": "",
        "never_met": "even the lowest rate failed",
        "never_overloaded": "or more: never overloaded",
        "unfinished": "unfinished",
    }
    rows, first = [], sweeps[0]
    for sweep in sweeps:
        rates = (sweep.rate_per_s, sweep.goodput_per_s)
        rows.append([sweep.server, *map(number, rates), notes[sweep.outcome]])
        if sweep is not first and sweep.outcome == first.outcome == "found":
            ratios = map(_ratio, (first.rate_per_s, first.goodput_per_s), rates)
            rows.append(["  ratio", *ratios])
    title = f"{first.workload}: the highest rate with {TARGET_PERCENT}% attainment"
    print_table(title, ["server", "req/s", "goodput", ""], rows)


def _values(figures: Figures) -> list[float | None]:
    def in_ms(spread: Spread | None) -> Sequence[float | None]:
        return [1000 * s for s in (spread.p50, spread.p99, spread.max)] if spread else [None] * 3

    latencies = [*in_ms(figures.ttft_s), *in_ms(figures.gap_s)]
    return [*latencies, figures.tokens_per_s, figures.goodput_per_s]


def _row(name: str, summary: Summary) -> list[str]:
    figures = summary.figures
    errors = sum(figures.errors.values())
    return [name, *map(number, _values(figures)), percent(figures.attainment), str(errors)]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _ratio(above: float | None, below: float | None) -> str:
    return f"{number(above / below)}x" if above is not None and below else "-"


def _print_figures(title: str, first_heading: str, rows: Sequence[Sequence[str]]) -> None:
    print_table(
        title, [first_heading, *(heading for heading, _ in _COLUMNS), "met", "errors"], rows
    )


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right" if heading else "left", no_wrap=True)
    for row in rows:
        cells = (Text(display.printable(cell)) for cell in row)
        table.add_row(*cells, style="cyan" if row[0] == "  ratio" else None)
    display.say(f"\n{title}", "bold")
    console = display.console()
    console.width = min(console.width, _WIDTH)
    console.print(table)
