"""`cluster up`: plan, start, report, and in the foreground, stay until the cluster ends."""

import time
from pathlib import Path

import psutil

from cluster.cli import display
from cluster.cli.plan_display import show_images, show_resources
from cluster.cli.terminal import outlive_terminal
from cluster.config.schema import ClusterConfig
from cluster.host.machine import Machine
from cluster.planning.deployment import ResourcePlan, plan_deployment, plan_resources
from cluster.planning.model.pooling import with_runner
from cluster.ray_runtime.bootstrap import token_path
from cluster.supervisor.launch import Launch, interruptible
from cluster.supervisor.state import State
from engine.models.hub import fetch_weights
from engine.protocol.address import Address


def run_up(config: ClusterConfig, detach: bool) -> None:
    outlive_terminal()
    resources = plan_resources(with_runner(config), Machine.probe())
    launch = launch_supervisor(resources)
    with interruptible(launch):
        if _start(launch, resources):
            if detach:
                display.say(f"Stop it with `cluster down {config.name}`.")
                launch.detach()
                return
            _follow_until_down(launch)
    display.warn(launch.stop(drain=False))
    display.say(f"{config.name} is down.")


def launch_supervisor(resources: ResourcePlan) -> Launch:
    config = resources.config
    return Launch(
        config.name,
        "cluster.supervisor",
        resources,
        resources.check_ports_free,
        url=resources.url,
        model=config.served_model_name[0],
        backend=resources.backend or "auto",
        transport=resources.transport,
        ssl_certfile=config.router.ssl_certfile,
        drain_timeout_s=config.router.drain_timeout_s,
    )


def _start(launch: Launch, resources: ResourcePlan) -> bool:
    """Returns False if the cluster was taken down before it was ready."""
    show_resources(resources)
    display.say("Reading the model's files", "dim")
    plan = plan_deployment(resources)
    show_images(plan)
    display.warn(plan.warnings)
    config = resources.config
    # On several nodes, each fetches a hub model's weights for itself.
    for source in plan.checkpoint.sources:
        if resources.layout or not source.commit:
            fetch_weights(source.name, Path(source.folder))
    if config.ray.host:
        display.show_join(Address(config.ray.host, config.ray.port), token_path(launch.folder.path))
    launch.send(plan)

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


def _follow_until_down(launch: Launch) -> None:
    seen: dict[str, tuple[str, int]] = {}

    def report_failures(state: State) -> bool:
        for name, process in state.supervised.items():
            if process.detail and seen.get(name) != (process.state, process.restarts):
                seen[name] = process.state, process.restarts
                if process.state == "ready":
                    display.say(f"{name} is ready again.")
                elif process.state in ("restarting", "failed") and not process.pid:
                    display.warn([f"{process.detail} ({process.state})"])
                else:
                    del seen[name]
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
