"""What the commands print. Text from users and models is never read as markup."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from cluster.cli.autoscale_status import describe_autoscale
from cluster.cli.trust import curl_target
from cluster.config.values import format_bytes
from cluster.supervisor.state import State
from engine.protocol.address import Address

# Each task has a route, and a body for it.
_EXAMPLES: Mapping[str, tuple[str, Mapping[str, object]]] = {
    "generate": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64},
    ),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "score": (
        "/v1/rerank",
        {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]},
    ),
}


def console(stderr: bool = False) -> Console:
    # Lines are not wrapped, so that a message stays one line and a command can be copied.
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 200
    return made


def printable(text: str) -> str:
    """Removes the control characters that would drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def say(text: str = "", style: str | None = None) -> None:
    console().print(printable(text), style=style)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        console(stderr=True).print(printable(f"warning: {warning}"), style="yellow")


def note(notes: Iterable[str]) -> None:
    for text in notes:
        console(stderr=True).print(printable(f"note: {text}"))


def error(text: str) -> None:
    console(stderr=True).print(printable(f"error: {text}"), style="red")


def show_join(head: Address, token: Path) -> None:
    say(f"To add a host, copy {token} to it, and run there:")
    say(f"  cluster join {shlex.quote(str(head))} --token-file {token.name}")


def show_workers(state: State) -> None:
    on_gpu, rows = any(worker.gpu for worker in state.workers), []
    has_groups = any(len(worker.groups) > 1 for worker in state.workers)
    for worker in state.workers:
        row: dict[str, object] = {
            "worker": worker.engine_id,
            "role": worker.role,
            "state": worker.state,
            "host": ", ".join(dict.fromkeys(worker.rank_hosts)) or worker.host,
            "pid": worker.pid or "",
            "kv_port": worker.kv_port,
            "CPUs": format_cpus(worker.cpus),
        }
        if has_groups:
            row["ranks"] = format_ranks(len(worker.groups), len(worker.rank_hosts))
        if on_gpu:
            row["GPU"] = format_gpu(worker.gpu, worker.gpu_share) if worker.gpu else ""
        rows.append(row | {"restarts": worker.restarts})
    table(rows)
    _show_routers(state)
    if state.autoscale:
        say(describe_autoscale(state.autoscale), "yellow" if state.autoscale.held_by else None)
    if store := state.kv_pool:
        pids = "".join(f", {name} has pid {pid}" for name, pid in store.pids.items())
        say(
            f"kv_pool of {format_bytes(store.size_bytes)} is {store.state} at"
            f" {Address(store.host, store.port)}{pids}, restarts {store.restarts}"
        )
    for process in state.supervised.values():
        if process.detail:
            has_recovered = process.state not in ("restarting", "failed")
            say(
                f"Earlier, {process.detail}" if has_recovered else process.detail,
                None if has_recovered else "red",
            )


def _show_routers(state: State) -> None:
    rows = [
        {
            "process": each.name,
            "state": each.state,
            "address": Address(each.host, each.port) if each.port else "",
            "pid": each.pid or "",
            "restarts": each.restarts,
        }
        for each in (*state.routers, state.dispatcher)
        if each
    ]
    if rows:
        table(rows)


def show_ready(state: State, elapsed_s: float) -> None:
    say(f"\n{state.name} is ready at {state.url} (started in {elapsed_s:.1f} s)", "bold green")
    show_workers(state)
    path, fields = _EXAMPLES[state.task]
    body, command = {"model": state.model, **fields}, ["curl", *curl_target(state, path)]
    key = ' -H "Authorization: Bearer $API_KEY"' if state.api_key else ""
    say("Try it:")
    data = ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    say(f"  {shlex.join(command)}{key} {shlex.join(data)}")
    if state.task == "generate":
        say(f"  cluster chat {state.name}")
    say(f"Watch it at {state.url}/dashboard\n")


def table(rows: Sequence[Mapping[str, object]]) -> None:
    """Each row maps the same column titles to its cells."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for column in rows[0] if rows else ():
        made.add_column(column, overflow="fold")
    for row in rows:
        made.add_row(*map(str, row.values()))
    console().print(made)


def format_gpu(gpu_id: str, share: float) -> str:
    return gpu_id if share == 1 else f"{gpu_id} ({share:.0%})"


def format_ranks(groups: int, ranks: int) -> str:
    return f"DP {groups} x TP {ranks // groups}"


def format_cpus(cpus: Sequence[int]) -> str:
    firsts = [cpu for cpu in cpus if cpu - 1 not in cpus]
    lasts = [cpu for cpu in cpus if cpu + 1 not in cpus]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
