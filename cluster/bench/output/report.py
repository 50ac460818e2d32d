"""Begins a measurement's result, and saves and shows it however the measurement ends."""

import asyncio
import contextlib
import datetime
import gc
import resource
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from cluster.bench.figures import summarize
from cluster.bench.host import describe_host
from cluster.bench.output.caveats import cache_line, caveats
from cluster.bench.output.findings import show_costs, show_findings
from cluster.bench.output.progress import Progress
from cluster.bench.output.table import show_result
from cluster.bench.results import Result, Settings, encode_result
from cluster.cli import display
from cluster.supervisor.state import ClusterError


@contextlib.contextmanager
def reporting(
    settings: Settings, warnings: list[str], json_path: Path | None, plot_path: Path | None
) -> Iterator[tuple[Result, Progress]]:
    result = Result(
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        # Results get shared, and the trace's folder is nobody else's business.
        settings=replace(settings, trace=Path(settings.trace).name if settings.trace else None),
        machine=describe_host(),
        servers=[],
        warnings=warnings,
    )
    try:
        with Progress(settings.repeat) as progress, _tuned_process():
            yield result, progress
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        if result.runs or result.costs or result.findings:
            result.summaries = summarize(result.runs)
            report(result, json_path, plot_path)


def report(result: Result, json_path: Path | None, plot_path: Path | None) -> None:
    try:
        # The result is saved first, since a closed pipe would end the printing.
        if json_path:
            with _writing(json_path):
                json_path.write_bytes(encode_result(result))
    finally:
        if result.runs:
            show_result(result)
            display.say(f"\n{cache_line(result)}")
        if result.costs:
            show_costs(result.costs)
        show_findings(result.findings)
        display.warn(caveats(result))
    if plot_path and result.runs:
        from cluster.bench.output.plot import save_plot  # matplotlib is slow to import.

        with _writing(plot_path):
            save_plot(result, plot_path)


@contextlib.contextmanager
def _tuned_process() -> Iterator[None]:
    """Each running request holds a socket, and a full collection would look like a stall."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClusterError(f"cannot write {path}: {error.strerror}") from error
