"""The `cluster` command. Exit status: 0 done, 2 a bad file or usage, 1 anything else."""

import errno
import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from cluster.cli import bench, display
from cluster.cli import plan as sizing_cli
from cluster.cli.apply import run_apply
from cluster.cli.apply_display import show_change
from cluster.cli.arguments import Commands, Name, Overrides, Target
from cluster.cli.check import described_hosts, run_check
from cluster.cli.doctor import run_doctor
from cluster.cli.join import run_join
from cluster.cli.logs import show_logs, show_request
from cluster.cli.lookup import (
    choose_folder,
    current_state,
    latest_folder,
    leftovers,
    not_running,
    running_cluster,
)
from cluster.cli.up import run_up
from cluster.config.loader import load_config, read_config
from cluster.config.schema import ClusterConfig
from cluster.config.vllm_import import import_cluster_file
from cluster.host.process_setup import keep_torch_from_transformers
from cluster.supervisor import control, launch
from cluster.supervisor.state import ClusterError, ProcessStatus, StateFolder, state_root
from engine.errors import ConfigError, ConfigErrors

app = typer.Typer(
    help="Serve a language model from separate prefill and decode workers.",
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvbaton {importlib.metadata.version('kvbaton')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


@app.command()
def up(
    target: Target,
    overrides: Overrides = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once it is ready.")
    ] = False,
) -> None:
    """Start a cluster."""
    config, notes = read_config(target, overrides or (), errors := ConfigErrors())
    errors.raise_any()
    display.note(notes)
    run_up(config, detach)


@app.command()
def check(
    target: Target,
    overrides: Overrides = None,
    gpus_per_host: Annotated[
        int | None, typer.Option(min=1, max=128, metavar="N", help="Plan for such hosts instead.")
    ] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of each of their GPUs, such as 80GiB.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Validate a cluster file, and print its port and memory plan. Starts nothing."""
    run_check(target, overrides or (), described_hosts(gpus_per_host, gpu_memory), as_json)


@app.command()
def apply(
    target: Target,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would change.")
    ] = False,
    no_surge: Annotated[
        bool, typer.Option("--no-surge", help="Stop old workers first, if new ones lack room.")
    ] = False,
    drop_api_key: Annotated[
        bool, typer.Option("--drop-api-key", help="Allow router.api_key or all keys to go.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Bring a running cluster to a changed file, while it serves."""
    run_apply(
        target,
        overrides or (),
        dry_run=dry_run,
        surge=not no_surge,
        drop_api_key=drop_api_key,
        as_json=as_json,
    )


@app.command("import")
def import_vllm(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A `vllm serve` command line, or its --config file."),
    ],
    decode: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The decode server's, if FILE is prefill's.")
    ] = None,
) -> None:
    """Print the cluster file for a vLLM server, or for a prefill and decode pair."""
    text, left_out = import_cluster_file(file, decode)
    sys.stdout.write(text)
    display.warn(left_out)


@app.command()
def doctor(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE]",
            help="A cluster file whose needs to check, or a running cluster's name.",
        ),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Check the CPU kernels, GPUs, Mooncake, RDMA devices, ports and a running cluster's links."""
    running = [s for folder in StateFolder.all() if (s := folder.running()) and not s.is_node]
    if named := [state for state in running if state.name == target]:
        target, running = None, named
    if overrides and not target:
        raise ConfigError(
            "--set changes a cluster file. Name one, as in `cluster doctor FILE --set`"
        )
    config = load_config(target, overrides or ()) if target else ClusterConfig(model="")
    if not run_doctor(
        config, [state for state in running if not target or state.name == config.name]
    ):
        raise typer.Exit(1)


@app.command()
def status(
    name: Name = None, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show a cluster's workers."""
    state = current_state(name)
    display.warn(leftovers(StateFolder.all()))
    try:
        StateFolder.named(state.name).require_room()
    except ClusterError as error:
        display.warn([f"{state.name} may be losing log lines: {error}"])
    for worker in state.workers:
        if (state.phase, worker.state) == ("draining", "ready"):
            worker.state = "draining"
    if as_json:
        shown = {
            key: getattr(state, key)
            for key in ("name", "url", "model", "task", "backend", "transport")
        }
        processes = msgspec.to_builtins(
            {
                "workers": state.workers,
                "router": state.routers[0] if state.routers else ProcessStatus(),
                "routers": state.routers,
                "dispatcher": state.dispatcher,
            }
        )
        if state.kv_pool:
            processes["kv_pool"] = msgspec.to_builtins(state.kv_pool)
        if state.autoscale:
            processes["autoscale"] = msgspec.to_builtins(state.autoscale)
        if state.change:
            fields = ("state", "keys", "progress", "error")
            processes["change"] = {field: getattr(state.change, field) for field in fields}
        processes["supervisor"] = msgspec.to_builtins(state.supervision) | {
            "pid": state.supervisor.pid,
            "standby_pid": state.standby.pid if state.standby else None,
        }
        print(json.dumps(shown | {"state": state.condition} | processes, indent=2))
    elif state.is_node:
        display.say(f"This host is a node of the cluster at {state.url}, and is {state.phase}.")
    else:
        display.say(f"{state.name} is {state.condition} at {state.url}", "bold")
        mode = f"transport {state.transport}" if state.task == "generate" else "runner pooling"
        display.say(f"model {state.model}, backend {state.backend}, {mode}")
        if state.phase != "ready":
            display.say(state.error or state.progress)
        display.show_workers(state)
        if state.change:
            show_change(state.change)


@app.command()
def scale(
    name: Name = None,
    prefill: Annotated[int | None, typer.Option(min=0, max=512, metavar="N")] = None,
    decode: Annotated[int | None, typer.Option(min=1, max=512, metavar="N")] = None,
) -> None:
    """Change the number of workers while a cluster serves. It lasts until `apply` or `down`."""
    if prefill is None and decode is None:
        raise ConfigError("give --prefill N, --decode N, or both")
    state = running_cluster(name)
    display.warn(control.ask(state, control.Scale(prefill, decode)).warnings)
    display.show_workers(current_state(state.name))


@app.command()
def drain(
    worker: Annotated[str, typer.Option("--worker", "-w", metavar="ENGINE_ID")], name: Name = None
) -> None:
    """Move a worker's requests away, and restart it."""
    control.ask(running_cluster(name), control.Drain(worker))
    display.say(f"{worker} has been restarted, and is ready.")


@app.command()
def join(
    address: Annotated[str, typer.Argument(help="The cluster's ray.host and ray.port.")],
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Or set KVBATON_JOIN_TOKEN.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="This host's address. The default reaches the cluster.")
    ] = None,
    resources: Annotated[
        list[str] | None, typer.Option(metavar="NAME=AMOUNT", help="What this host offers.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once it has joined.")
    ] = False,
) -> None:
    """Add this host to a cluster's Ray."""
    run_join(address, token_file, host, resources or (), detach)


@app.command()
def down(name: Name = None) -> None:
    """Finish the running requests, then stop a cluster."""
    folders = StateFolder.all()
    # A cluster whose supervisor was killed may still have processes to clean up.
    states = [(f, s) for f in folders if not name and (s := f.read()) and not s.is_supervised]
    chosen = choose_folder(name, [folder for folder in folders if folder.running()])
    if chosen and (state := chosen.read()):
        states.append((chosen, state))
    for folder, state in states:
        display.warn(launch.stop(folder, state, drain=True))
        display.say(f"{state.name} is down.")
    if not states:
        display.say(f"Nothing to do: {not_running(name)}.")


@app.command()
def logs(
    name: Name = None,
    worker: Annotated[
        str | None,
        typer.Option(
            "--worker",
            "-w",
            help="An engine id, router, dispatcher, supervisor, pool-master or pool-holder.",
        ),
    ] = None,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, metavar="N", help="From each log's end.")
    ] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
    request: Annotated[
        str | None, typer.Option(metavar="ID", help="One request's stages, from every log.")
    ] = None,
    run: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="An earlier run: 1 is the one before the latest."),
    ] = None,
) -> None:
    """Print a cluster's logs, also after it has stopped or has been started again."""
    running = [folder for folder in StateFolder.all() if folder.running()]
    folder = choose_folder(name, running or latest_folder())
    if folder is None or not folder.path.is_dir():
        raise ClusterError(f"there are no logs{f' of {name}' if name else ''} in {state_root()}")
    if run and follow:
        raise ConfigError("an earlier --run has ended, so it takes no --follow")
    if request is None:
        show_logs(folder, run or 0, worker, min(lines, sys.maxsize), follow)
    elif worker or follow:
        raise ConfigError("--request reads every log once, so it takes no --worker or --follow")
    else:
        show_request(folder, run, request)


@app.command()
def chat(
    name: Name = None,
    message: Annotated[str | None, typer.Option("--message", "-m", help="Ask once.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For each answer.")] = None,
) -> None:
    """Chat with a cluster's model."""
    from cluster.cli.chat import run_chat  # Its HTTP client would slow every other command's start.

    run_chat(
        running_cluster(name),
        message,
        system,
        {"temperature": temperature, "max_tokens": max_tokens},
    )


app.command()(bench.bench)
app.command()(sizing_cli.plan)


def main() -> None:
    keep_torch_from_transformers()
    try:
        app()
    except (ConfigError, ClusterError) as error:
        for message in error.args:
            display.error(str(message))
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except OSError as error:
        if not error.filename and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        display.error(f"{error.filename or 'cannot write'}: {error.strerror}")
        sys.exit(1)
