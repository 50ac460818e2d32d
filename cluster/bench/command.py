"""The command from end to end: check the options, measure, and report."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

import uvloop

from cluster.bench.options import check_outputs, check_settings
from cluster.bench.output.report import report, reporting
from cluster.bench.results import Settings, decode_result
from cluster.bench.servers.targets import Target, find_targets
from cluster.bench.session import Session
from cluster.bench.traces.formats import MAX_FILE_MIB, read_trace
from cluster.bench.workloads import DEFAULT_RATE_PER_S, DEFAULT_REQUESTS, Workload, built_in, replay
from cluster.cli import display
from cluster.config.files import read_text
from cluster.supervisor.state import ClusterError, State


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
    with reporting(settings, warnings, json_path, plot_path) as (result, progress):
        uvloop.run(_measure(Session(result, progress), targets, model, workloads))
    if lost := [server.label for server in result.servers if server.lost]:
        raise ClusterError(f"{' and '.join(lost)} stopped answering")


def show_saved(path: Path, plot_path: Path | None) -> None:
    check_outputs(path, None, plot_path)
    result = decode_result(read_text(path, MAX_FILE_MIB), path)
    machine = result.machine
    display.say(f"Measured {result.started} from {machine.cpu}, {machine.cpus} CPUs.")
    display.warn(result.warnings)
    report(result, None, plot_path)


def _make_workloads(settings: Settings, trace: Path | None) -> tuple[list[Workload], list[str]]:
    workloads = [built_in(name, settings) for name in settings.workloads]
    warnings: list[str] = []
    if trace:
        wanted = settings.requests or (DEFAULT_REQUESTS if settings.sweep else None)
        rows, warnings = read_trace(trace, wanted)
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
