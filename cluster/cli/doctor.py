"""`cluster doctor`: what this machine offers a cluster, and how to get what it lacks."""

import resource
from collections.abc import Iterator
from dataclasses import dataclass

from cluster.cli import display
from cluster.config.schema import ClusterConfig
from cluster.config.values import format_bytes
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_resources
from cluster.planning.ports import (
    check_free,
    check_pool_free,
    ephemeral_warnings,
    plan_ports,
    pool_ports,
    worker_host,
)
from cluster.supervisor import control
from cluster.supervisor.state import ClusterError, State, StateFolder
from engine.backends.cpu import native
from engine.backends.triton import availability
from engine.errors import ConfigError
from engine.protocol.address import Address
from kvtransfer.transports import mooncake_setup

_LEAST_LOCKED_BYTES = 256 << 20


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: str  # ok; absent, which this cluster can do without; or problem.
    detail: str


def run_doctor(config: ClusterConfig, running: list[State]) -> bool:
    """Prints the findings. False if one is a problem."""
    findings = examine(config, Machine.probe())
    findings += [finding for state in running for finding in _links(state)]
    styles = {"ok": "green", "absent": None, "problem": "red"}
    for finding in findings:
        line = f"{finding.subject:<12} {finding.verdict:<8} {finding.detail}"
        display.say(line, styles[finding.verdict])
    return all(finding.verdict != "problem" for finding in findings)


def examine(config: ClusterConfig, machine: Machine) -> list[Finding]:
    gpu = _gpu(config, machine)
    on_gpu = gpu.verdict == "ok" and config.backend in (None, "triton")
    mooncake = config.kv_transfer.transport == "mooncake" and config.prefill.replicas > 0
    findings = [
        _cpu_kernels(needed=config.backend in (None, "cpu") and not on_gpu),
        gpu,
        _mooncake(needed=mooncake or config.kv_pool.size is not None),
        _rdma(needed=mooncake and config.kv_transfer.protocol == "rdma", on_gpu=on_gpu),
        _ports(config, mooncake),
    ]
    if all(finding.verdict != "problem" for finding in findings):
        try:  # Each part is there, but they may still not add up to this cluster.
            plan_resources(config, machine)
        except ConfigError as error:
            findings.append(Finding("plan", "problem", str(error)))
    return findings


def _links(state: State) -> Iterator[Finding]:
    try:
        reply = control.ask(state, control.TimeLinks())
    except ClusterError as error:
        yield Finding("link", "problem", str(error))
        return
    for link in reply.links:
        name = f"{state.name}: {link.prefill} to {link.decode} over {state.transport}"
        if link.failure:
            fix = "See `cluster status`, and that the hosts reach each other's kv_port ranges"
            yield Finding("link", "problem", f"{name}: {link.failure.rstrip('.')}. {fix}")
        else:
            size_bytes = link.tokens * reply.kv_token_bytes + reply.state_bytes
            speed = f"{1000 * link.elapsed_s:.0f} ms ({size_bytes / link.elapsed_s / 1e6:.0f} MB/s)"
            yield Finding("link", "ok", f"{name}: {format_bytes(size_bytes)} in {speed}")


def _lacking(subject: str, needed: bool, reason: str) -> Finding:
    return Finding(subject, "problem" if needed else "absent", reason)


def _cpu_kernels(needed: bool) -> Finding:
    try:
        if reason := native.missing_reason():
            return _lacking("CPU kernels", needed, reason)
        return Finding("CPU kernels", "ok", native.choose_instruction_set())
    except ConfigError as error:
        return _lacking("CPU kernels", needed, str(error))


def _gpu(config: ClusterConfig, machine: Machine) -> Finding:
    gpus = machine.find_gpus()
    if gpus.usable:
        listed = "; ".join(f"{gpu.id}: {gpu}" for gpu in gpus.usable)
        if availability.is_interpreted():
            unset = f"Unset {availability.INTERPRET_VARIABLE}, which keeps the kernels on the CPU"
            return _lacking("GPU", config.backend in (None, "triton"), f"{listed}. {unset}")
        return Finding("GPU", "ok", listed)
    if config.backend is None:
        needed = gpus.is_fault or bool(config.prefill.gpus or config.decode.gpus)
    else:
        needed = config.backend == "triton" and not availability.is_interpreted()
    return _lacking("GPU", needed, gpus.reason)


def _mooncake(needed: bool) -> Finding:
    if reason := mooncake_setup.missing_reason():
        return _lacking("Mooncake", needed, reason)
    without_cuda = mooncake_setup.gpu_missing_reason()
    return Finding("Mooncake", "ok", "it loads" + (", built without CUDA" if without_cuda else ""))


def _rdma(needed: bool, on_gpu: bool) -> Finding:
    if not (devices := mooncake_setup.rdma_devices()):
        fix = (
            "Mooncake can use TCP. For RDMA, load the adapter's driver, and give a container"
            " /dev/infiniband"
        )
        return _lacking("RDMA", needed, f"there is no device. {fix}")
    listed = ", ".join(devices)
    if not (active := [name for name in devices if mooncake_setup.is_active(name)]):
        fix = "Check the cable, and the subnet manager or the interface"
        return _lacking("RDMA", needed, f"no port of {listed} is active. {fix}")
    locked_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if 0 <= locked_bytes < _LEAST_LOCKED_BYTES:
        fix = "Raise `ulimit -l` (for a container: `--ulimit memlock=-1`)"
        return _lacking("RDMA", needed, f"too little memory may be locked for {listed}. {fix}")
    if on_gpu and (reason := mooncake_setup.gpu_missing_reason()):
        return _lacking("RDMA", needed, reason)
    return Finding("RDMA", "ok", ", ".join(active))


def _ports(config: ClusterConfig, mooncake: bool) -> Finding:
    router = Address(config.router.host, config.router.port)
    running = [state for folder in StateFolder.all() if (state := folder.running())]
    try:
        workers = [] if config.ray.spans_hosts else plan_ports(config, mooncake)
        ports = {worker.ranks[0] for worker in workers}
        owners = [
            s.name
            for s in running
            if ports & {worker.kv_port for worker in s.workers} or s.url.endswith(f":{router.port}")
        ]
        if owners:
            detail = (
                f"held by the running cluster {owners[0]}: `cluster down {owners[0]}` frees them"
            )
            is_ours = owners[0] == config.name or not config.model
            return Finding("ports", "ok" if is_ours else "problem", detail)
        check_free(router, worker_host(config), workers)
        if pool := pool_ports(config):
            check_pool_free(config.ray.host or "127.0.0.1", pool)
    except ConfigError as error:
        return Finding("ports", "problem", str(error))
    listed = ", ".join([str(router.port), *(str(worker.ranks[0]) for worker in workers)])
    return Finding("ports", "ok", ". ".join([f"{listed} are free", *ephemeral_warnings(workers)]))
