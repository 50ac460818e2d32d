"""What the commands print. Text from users and models is never read as markup."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from cluster.config.values import PortRange, format_bytes
from cluster.planning import gpu_memory, host_memory, kv_store
from cluster.planning.deployment import DeploymentPlan, ResourcePlan, sketch_workers
from cluster.supervisor.state import State
from engine.config import WorkerSettings
from engine.protocol.address import Address


def console(stderr: bool = False) -> Console:
    # Unwrapped, so that a message stays one line and a command can be copied.
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 200
    return made


def printable(text: str) -> str:
    """Without the control characters that would drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def say(text: str = "", style: str | None = None) -> None:
    console().print(printable(text), style=style)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        console(stderr=True).print(printable(f"warning: {warning}"), style="yellow")


def error(text: str) -> None:
    console(stderr=True).print(printable(f"error: {text}"), style="red")


def show_resources(resources: ResourcePlan) -> None:
    say(f"model      {resources.config.model}")
    for label, name, note in (
        ("backend", resources.backend, resources.backend_note),
        ("transport", resources.transport, resources.transport_note),
    ):
        say(f"{label:<10} {name}" + (f" ({note})" if note else ""))
    warn(resources.warnings)


def show_plan(resources: ResourcePlan, plan: DeploymentPlan, available_bytes: int) -> None:
    model = plan.model
    say(f"engine     {model.family}, {model.dtype}, max_model_len {plan.router.max_model_len}")
    stored = (
        f"dequantised from block FP8 to {model.dtype}" if model.fp8_block else f"in {model.dtype}"
    )
    say(f"weights    {format_bytes(model.weight_bytes)}, {stored}")
    caches = [f"{format_bytes(model.kv_token_bytes)} a token"] * bool(model.kv_token_bytes)
    if model.state_bytes:
        caches.append(
            f"{format_bytes(model.state_bytes)} of state a sequence, so no prefix caching"
        )
    say(f"cache      {', and '.join(caches)}" + (", as latents" if model.latent else ""))
    _show_pool(resources, plan)
    if not plan.workers:
        return _show_roles(resources, plan)
    say(f"graphs     {', '.join(map(str, plan.workers[-1].engine.capture_sizes)) or 'none'}")
    say(f"router     {resources.url}")
    rows = [
        {
            "worker": ports.engine_id,
            "ports": ports.share,
            "kv_port": _kv_ports(ports.ranks),
            **({"Mooncake": ports.mooncake} if ports.mooncake else {}),
            **({"for kv_pool": ports.couriers or ""} if resources.pool else {}),
            "CPUs": _cpu_list(seat.cpus)
            + (f" (+{_cpu_list(seat.spare_cpus)} if idle)" if seat.spare_cpus else ""),
            "threads": seat.threads,
            "weights": _rank_weights(worker),
            "KV cache": _times_ranks(worker, format_bytes(host_memory.pool_bytes(worker))),
            "tokens": worker.engine.capacity.tokens,
        }
        for ports, seat, worker in zip(resources.ports, resources.seats, plan.workers, strict=True)
    ]
    if resources.gpus:
        for row, seat, worker in zip(rows, resources.gpus.seats, plan.workers, strict=True):
            row["CPUs"], row["GPU"] = str(row["CPUs"]).split()[0], _gpu(seat.gpu.id, seat.share)
            if (ranks := worker.engine.shard.ranks) > 1:
                row["GPU"] = f"{ranks} GPUs"
            if worker.engine.kv_budget:  # The worker measures it.
                row["KV cache"] = f"about {row['KV cache']}"
    _table(list(rows[0]), [row.values() for row in rows])
    needed, available = format_bytes(plan.memory_bytes), format_bytes(available_bytes)
    say(f"memory     up to {needed} of the {available} available")


def _show_pool(resources: ResourcePlan, plan: DeploymentPlan) -> None:
    config = resources.config
    if ports := resources.pool:
        size, tokens = config.kv_pool.size or 0, kv_store.pool_tokens(config, plan.model)
        where = "this host's address" if config.ray.spans_hosts else "loopback"
        say(f"kv_pool    {format_bytes(size)}, about {tokens} tokens, on {where}")
        say(f"{'':<10} master {ports.master}, its HTTP {ports.admin}, holder {ports.holder}")


def _show_roles(resources: ResourcePlan, plan: DeploymentPlan) -> None:
    rows = []
    for worker in sketch_workers(resources, plan):
        section, engine = resources.config.section(worker.role), worker.engine
        first, ranks = worker.address.port, engine.shard.ranks
        needs = f"{format_bytes(host_memory.worker_bytes(worker))} of memory"
        if resources.backend == "triton":
            gpu = format_bytes(gpu_memory.least_gpu_bytes(worker, section))
            needs = f"{ranks} GPU{'s' * (ranks > 1)} of {gpu} or more"
        rows.append(
            {
                "role": worker.role,
                "workers": section.replicas,
                "first kv_port": _kv_ports(range(first, first + ranks)),
                "weights": _rank_weights(worker),
                "sequences": engine.capacity.max_num_seqs,
                "each needs, on one host": needs,
            }
        )
    _table(list(rows[0]), [row.values() for row in rows])
    say("Hosts, cores and pools are chosen at the start, from the hosts that are there then.")


def _kv_ports(ranks: Sequence[int]) -> str:
    return str(PortRange(ranks[0], ranks[-1]))


def _rank_weights(worker: WorkerSettings) -> str:
    model, ranks = worker.engine.model, worker.engine.shard.ranks
    first, other = (format_bytes(model.shard(r, ranks).weight_bytes) for r in (0, ranks - 1))
    return first if ranks == 1 else f"{first} + {ranks - 1} x {other}"


def _times_ranks(worker: WorkerSettings, text: str) -> str:
    return text if worker.engine.shard.ranks == 1 else f"{worker.engine.shard.ranks} x {text}"


def show_join(head: Address, token: Path) -> None:
    say(f"To add a host, copy {token} to it, and run there:")
    say(f"  cluster join {shlex.quote(str(head))} --token-file {token.name}")


def show_workers(state: State) -> None:
    on_gpu = any(worker.gpu for worker in state.workers)
    _table(
        [
            "worker",
            "role",
            "state",
            "host",
            "pid",
            "kv_port",
            "CPUs",
            *["GPU"] * on_gpu,
            "restarts",
        ],
        [
            [w.engine_id, w.role, w.state, w.host, w.pid or "", w.kv_port, _cpu_list(w.cpus)]
            + [_gpu(w.gpu, w.gpu_share)] * on_gpu
            + [w.restarts]
            for w in state.workers
        ],
    )
    if pool := state.kv_pool:
        pids = "".join(f", {name} has pid {pid}" for name, pid in pool.pids.items())
        say(
            f"kv_pool of {format_bytes(pool.size_bytes)} is {pool.state} at"
            f" {Address(pool.host, pool.port)}{pids}, restarts {pool.restarts}"
        )
    for process in state.kept.values():
        if process.detail:
            has_recovered = process.state not in ("restarting", "failed")
            say(
                f"Earlier, {process.detail}" if has_recovered else process.detail,
                None if has_recovered else "red",
            )


def show_ready(state: State, elapsed_s: float) -> None:
    say(f"\n{state.name} is ready at {state.url} (started in {elapsed_s:.1f} s)", "bold green")
    show_workers(state)
    body = {
        "model": state.model,
        "messages": [{"role": "user", "content": "Hello!"}],
        "max_tokens": 64,
    }
    command = ["curl", *(["-g"] if "[" in state.url else []), f"{state.url}/v1/chat/completions"]
    key = ' -H "Authorization: Bearer $API_KEY"' if state.api_key else ""
    say("Try it:")
    data = ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    say(f"  {shlex.join(command)}{key} {shlex.join(data)}")
    say(f"  cluster chat {state.name}")
    say(f"Watch it at {state.url}/dashboard\n")


def _table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)


def _gpu(gpu: str | None, share: float) -> str:
    return "" if gpu is None else gpu if share == 1 else f"{gpu} ({share:.0%})"


def _cpu_list(cpus: Sequence[int]) -> str:
    firsts = [cpu for cpu in cpus if cpu - 1 not in cpus]
    lasts = [cpu for cpu in cpus if cpu + 1 not in cpus]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
