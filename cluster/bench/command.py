"""The command from end to end: check the options, measure, and report."""

import asyncio
import contextlib
import datetime
import gc
import importlib.metadata
import os
import platform
import re
import resource
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import uvloop
from msgspec.structs import replace

from cluster import display
from cluster.bench.caveats import cache_line, caveats
from cluster.bench.figures import summarize
from cluster.bench.options import check_outputs, check_settings
from cluster.bench.progress import Progress
from cluster.bench.results import Host, Result, Settings, decode_result, encode_result
from cluster.bench.session import Session
from cluster.bench.table import show_result
from cluster.bench.targets import Target, find_targets
from cluster.bench.traces import MAX_FILE_MIB, read_trace
from cluster.bench.workloads import DEFAULT_RATE_PER_S, Workload, built_in, replay
from cluster.document import read_text
from cluster.state import ClusterError, State


def run_bench(
    servers: Sequence[str],
    running: Callable[[str | None], State],
    api_key: str | None,
    model: str | None,
    settings: Settings,
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    settings = check_settings(settings)
    trace = Path(settings.trace) if settings.trace else None
    check_outputs(trace, json_path, plot_path)
    workloads, warnings = _make_workloads(settings, trace)
    display.warn(warnings)
    targets = find_targets(servers, api_key, running)
    result = Result(
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        # Results get shared, and the trace's folder is nobody else's business.
        settings=replace(settings, trace=trace.name if trace else None),
        machine=_describe_host(),
        servers=[],
        warnings=warnings,
    )
    try:
        with Progress(settings.repeat) as progress, _tuned_process():
            uvloop.run(_measure(Session(result, progress), targets, model, workloads))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        if result.runs:
            result.summaries = summarize(result.runs)
            _report(result, json_path, plot_path)
    if lost := [server.label for server in result.servers if server.lost]:
        raise ClusterError(f"{' and '.join(lost)} stopped answering")


def show_saved(path: Path, plot_path: Path | None) -> None:
    check_outputs(path, None, plot_path)
    result = decode_result(read_text(path, MAX_FILE_MIB), path)
    machine = result.machine
    display.say(f"Measured {result.started} from {machine.cpu}, {machine.cpus} CPUs.")
    display.warn(result.warnings)
    _report(result, None, plot_path)


def _make_workloads(settings: Settings, trace: Path | None) -> tuple[list[Workload], list[str]]:
    workloads = [built_in(name, settings) for name in settings.workloads]
    warnings: list[str] = []
    if trace:
        rows, warnings = read_trace(trace)
        workloads.append(replay(rows, settings))
        if settings.requests and settings.requests > len(rows):
            warnings.append(f"the trace has only {len(rows)} requests")
    rates = settings.rates or ((DEFAULT_RATE_PER_S,) if settings.sweep else ())
    points = []
    for workload in workloads:
        rescaled = rates and workload.name in ("poisson", "trace")
        points += [workload.at_rate(rate) for rate in rates] if rescaled else [workload]
    return points, warnings


async def _measure(
    session: Session, targets: Sequence[Target], model: str | None, workloads: Sequence[Workload]
) -> None:
    task = asyncio.create_task(session.run(targets, model, workloads))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await task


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


def _report(result: Result, json_path: Path | None, plot_path: Path | None) -> None:
    try:
        # First, since a closed pipe would end the printing.
        if json_path:
            with _writing(json_path):
                json_path.write_bytes(encode_result(result))
    finally:
        show_result(result)
        display.say(f"\n{cache_line(result)}")
        display.warn(caveats(result))
    if plot_path and result.runs:
        from cluster.bench.plot import save_plot  # Most of a second to import.

        with _writing(plot_path):
            save_plot(result, plot_path)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClusterError(f"cannot write {path}: {error.strerror}") from error


def _describe_host() -> Host:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            cpu = named[1]
    return Host(
        cpu=cpu,
        cpus=os.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        kvbaton=importlib.metadata.version("kvbaton"),
    )
