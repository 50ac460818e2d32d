"""Draws a result: latency against rate, and a timeline of tokens for each server."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from cluster.bench.output.table import point_name
from cluster.bench.results import Figures, Result, Run, Settings, Spread
from cluster.bench.sweep import TARGET_PERCENT
from cluster.cli.display import printable

_SERVER_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
_TOKEN, _WAIT, _LATE, _STALL = "#1f4e79", "#c4c9cf", "#f0b03f", "#d7301f"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Labels are the user's text.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_RATES_INCHES = 3.2
_MARGIN_INCHES = 0.7  # This leaves space for a timeline's title and axis.
# With more token marks than this, an SVG holds them as one image.
_MAX_VECTOR_MARKS = 5000


def save_plot(result: Result, path: Path) -> None:
    workloads = list(dict.fromkeys(run.workload for run in result.runs))
    swept = [
        workload
        for workload in workloads
        if len({run.rate_per_s for run in result.runs if run.workload == workload}) > 1
    ]
    timelines = [_runs_to_show(result, workload) for workload in workloads]
    heights = [_RATES_INCHES] * len(swept)
    heights.append(sum(_lanes_inches(runs) + _MARGIN_INCHES for runs in timelines) + 0.4)
    width = max(11, 4.5 * len(result.servers))
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(width, sum(heights)), dpi=130, layout="constrained")
        parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for part, workload in zip(parts, swept, strict=False):
            _draw_rates(part, result, workload)
        _draw_timelines(parts[-1], result, timelines)
        figure.savefig(path)


def _draw_rates(part: SubFigure, result: Result, workload: str) -> None:
    settings = result.settings
    panels: list[tuple[str, float, Callable[[Figures], float | None]]] = [
        ("first token, p99 (ms)", settings.ttft_s * 1e3, lambda f: _p99_ms(f.ttft_s)),
        ("gap, p99 (ms)", settings.itl_s * 1e3, lambda f: _p99_ms(f.gap_s)),
        ("requests within both limits (%)", TARGET_PERCENT, lambda f: f.attainment * 100),
    ]
    colors = dict(zip((s.label for s in result.servers), itertools.cycle(_SERVER_COLORS)))
    summaries = [summary for summary in result.summaries if summary.workload == workload]
    summaries.sort(key=lambda summary: summary.rate_per_s or 0)
    all_axes = part.subplots(1, 3, sharex=True, squeeze=False)[0]
    for axes, (title, limit, value) in zip(all_axes, panels, strict=True):
        for label, color in colors.items():
            points = [
                (each.rate_per_s, y, "white" if each.stopped_early else color)
                for each in summaries
                if each.server == label and (y := value(each.figures)) is not None
            ]
            if points:
                rates, values, faces = zip(*points, strict=True)
                axes.plot(rates, values, color=color)
                axes.scatter(rates, values, 24, facecolors=faces, edgecolors=color, zorder=3)
        axes.axhline(limit, color="gray", linestyle="--", linewidth=1)
        axes.set(title=title, xlabel=f"{workload}: requests/s offered")
        axes.grid(alpha=0.25)
    for axes in all_axes[:2]:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.set_ylim(low / 1.3, high * 1.3)
        _label_plainly(axes.yaxis, low, high)
    all_axes[0].set_xscale("log")
    _label_plainly(all_axes[0].xaxis, *all_axes[0].get_xlim())
    all_axes[2].set_ylim(-4, 104)
    keys = [(label, Line2D([], [], color=color, marker="o")) for label, color in colors.items()]
    keys.append(("limit", Line2D([], [], color="gray", linestyle="--", linewidth=1)))
    if any(summary.stopped_early for summary in summaries):
        hollow = Line2D([], [], color="gray", marker="o", markerfacecolor="white", linestyle="")
        keys.append(("stopped early", hollow))
    _legend(part, keys)


def _p99_ms(spread: Spread | None) -> float | None:
    return spread.p99 * 1e3 if spread else None


def _label_plainly(axis: Axis, low: float, high: float) -> None:
    """Makes the axis logarithmic, with numbers in place of powers of ten."""
    steps = (1, 1.5, 2, 3, 5, 7) if high < 12 * low else (1, 2, 5) if high < 300 * low else (1,)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def _draw_timelines(part: SubFigure, result: Result, timelines: Sequence[dict[str, Run]]) -> None:
    grid = part.subplots(
        len(timelines),
        len(result.servers),
        sharex="row",
        sharey="row",
        squeeze=False,
        height_ratios=list(map(_lanes_inches, timelines)),
    )
    for row, runs in zip(grid, timelines, strict=True):
        lanes = _lanes(runs)
        thickness_points = min(max(0.7 * 72 * _lanes_inches(runs) / lanes, 0.6), 10)
        for axes, server in zip(row, result.servers, strict=True):
            if run := runs.get(server.label):
                _draw_timeline(axes, run, result.settings, thickness_points)
            else:
                axes.set_title(f"{_short(server.label)}: not run")
        end_s = max(record.end_s for run in runs.values() for record in run.requests)
        margin = max(0.7, lanes / 40)
        row[0].set(xlim=(0, end_s * 1.02), ylim=(lanes + margin, 1 - margin), ylabel="request")
        row[0].yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    settings = result.settings
    stall, late = f"gap over {settings.itl_s * 1e3:g} ms", f"waiting over {settings.ttft_s:g} s"
    _legend(
        part,
        [
            ("token", Line2D([], [], color=_TOKEN, marker="|", linestyle="")),
            (stall, Line2D([], [], color=_STALL, linewidth=5)),
            ("waiting for the first token", Line2D([], [], color=_WAIT, linewidth=3)),
            (late, Line2D([], [], color=_LATE, linewidth=3)),
            ("failed", Line2D([], [], color="black", marker="x", linestyle="")),
        ],
    )


def _runs_to_show(result: Result, workload: str) -> dict[str, Run]:
    """Picks the highest rate that most servers finished, and each one's median run by p99 gap."""
    runs = [run for run in result.runs if run.workload == workload]

    def merit(rate_per_s: float | None) -> tuple[int, bool, float]:
        there = [run for run in runs if run.rate_per_s == rate_per_s]
        finished = any(not run.stopped_early for run in there)
        return len({run.server for run in there}), finished, rate_per_s or 0

    rate_per_s = max({run.rate_per_s for run in runs}, key=merit)
    runs.sort(key=lambda run: run.figures.gap_s.p99 if run.figures.gap_s else 0)
    shown = {}
    for server in result.servers:
        if own := [r for r in runs if r.server == server.label and r.rate_per_s == rate_per_s]:
            shown[server.label] = own[len(own) // 2]
    return shown


def _draw_timeline(axes: Axes, run: Run, settings: Settings, thickness_points: float) -> None:
    waits, late, stalls, tokens = [], [], [], []
    for lane, record in enumerate(run.requests, 1):
        times_s = record.token_times_s
        first_s = times_s[0] if times_s else record.end_s
        due_s = min(first_s, record.arrival_s + settings.ttft_s)
        waits.append([(record.arrival_s, lane), (due_s, lane)])
        late.append([(due_s, lane), (first_s, lane)])
        # A token that ends a stall is drawn short, or a row of them would hide their stalls.
        tokens += [
            (at_s, lane, 0.3 if at_s - before_s > settings.itl_s else 1)
            for before_s, at_s in itertools.pairwise([*times_s[:1], *times_s])
        ]
        # The silence that ended in a failure is a stall too.
        edges_s = [*times_s, record.end_s] if record.error else times_s
        stalls += [
            [(before_s, lane), (after_s, lane)]
            for before_s, after_s in itertools.pairwise(edges_s)
            if after_s - before_s > settings.itl_s
        ]
        if record.error:
            axes.plot(record.end_s, lane, "x", color="black", markersize=5, zorder=4)
    for lines, color, share in ((waits, _WAIT, 0.5), (late, _LATE, 0.5), (stalls, _STALL, 1)):
        width = max(thickness_points * share, 0.6)
        axes.add_collection(LineCollection(lines, colors=color, linewidths=width, capstyle="butt"))
    if tokens:
        seconds, lanes, heights = zip(*tokens, strict=True)
        sizes = [(thickness_points * height) ** 2 for height in heights]
        marks = axes.scatter(seconds, lanes, s=sizes, marker="|", zorder=3)
        # Marks of one colour are snapped to pixels, and the rounding would look like stalls.
        marks.set(color=[_TOKEN] * 2, linewidth=0.6, snap=False)
        marks.set_rasterized(len(tokens) > _MAX_VECTOR_MARKS)
    note = ", stopped early" if run.stopped_early else ""
    axes.set_title(f"{_short(run.server)}: {point_name(run.workload, run.rate_per_s)}{note}")
    axes.set_xlabel("seconds")


def _lanes(runs: dict[str, Run]) -> int:
    return max(len(run.requests) for run in runs.values())


def _lanes_inches(runs: dict[str, Run]) -> float:
    return min(0.4 + 0.1 * _lanes(runs), 3.5)


def _legend(part: SubFigure, keys: Sequence[tuple[str, Line2D]]) -> None:
    labels, handles = [_short(label) for label, _ in keys], [handle for _, handle in keys]
    part.legend(handles, labels, loc="outside upper center", ncols=min(len(keys), 6))


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= 40 else f"{text[:39]}\u2026"
