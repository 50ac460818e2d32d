"""`cluster up`: plan, start, report, and in the foreground, stay until the cluster ends."""

import signal
import time
from pathlib import Path

import psutil

from cluster import display
from cluster.config import ClusterConfig
from cluster.launcher import Launch
from cluster.machine import Machine
from cluster.plan import Outline, make_outline, make_plan
from cluster.state import State
from engine.models.files import fetch_weights


def run_up(config: ClusterConfig, detach: bool) -> None:
    machine = Machine.probe()
    outline = make_outline(config, machine)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # SIGHUP stays ignored under nohup. A shell ignores SIGINT for any job in the background.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    launch = Launch(outline)
    try:
        if _start(launch, outline, machine):
            if detach:
                display.say(f"Stop it with `cluster down {config.name}`.")
                launch.detach()
                return
            _stay(launch)
    except BaseException:
        launch.stop(drain=False)
        raise
    launch.stop(drain=False)
    display.say(f"{config.name} is down.")


def _start(launch: Launch, outline: Outline, machine: Machine) -> bool:
    """False if the cluster was taken down before it was ready."""
    display.show_outline(outline)
    display.say("Reading the model's files", "dim")
    plan = make_plan(outline, machine)
    display.warn(plan.warnings)
    if outline.config.load_format != "dummy":
        fetch_weights(outline.config.model, Path(plan.model_folder))
    launch.load(plan)

    console, shown = display.console(), ""
    with console.status("") as spinner:

        def is_ready(state: State) -> bool:
            nonlocal shown
            if state.phase == "starting" and state.progress != shown:
                shown = state.progress
                (spinner.update if console.is_terminal else console.print)(shown)
            return state.phase == "ready"

        if not launch.follow(is_ready, 0.05):
            return False
    display.warn(launch.state.warnings)
    display.show_ready(launch.state, _age_s())
    return True


def _stay(launch: Launch) -> None:
    failed: set[str] = set()

    def report_failures(state: State) -> bool:
        details = {worker.detail for worker in state.workers if worker.state == "failed"}
        display.warn(sorted(details - failed))
        failed.update(details)
        return False

    try:
        display.say("Ctrl-C stops it.")
        launch.follow(report_failures, 0.25)
    except KeyboardInterrupt:
        display.say("\nFinishing the running requests. Ctrl-C again stops at once.")
        launch.stop(drain=True)


def _age_s() -> float:
    started = psutil.Process().create_time()
    if psutil.LINUX:  # The boot time that psutil adds is rounded to a second.
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())
    return time.time() - started
