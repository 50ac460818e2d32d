"""`cluster doctor`: what this machine offers a cluster, and how to get what it lacks."""

import resource
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from cluster.cli import display
from cluster.config.schema import ClusterConfig
from cluster.config.values import format_bytes
from cluster.host.free_ports import (
    check_dispatcher_free,
    check_router_free,
    check_store_free,
    check_workers_free,
)
from cluster.host.machine import Machine, ephemeral_ports
from cluster.planning.deployment import plan_resources
from cluster.planning.model.pooling import with_runner
from cluster.planning.node.backend import auto_backend, takes_gpus
from cluster.planning.node.ports import (
    dispatcher_host,
    ephemeral_warnings,
    plan_ports,
    plan_store_ports,
    worker_host,
)
from cluster.planning.node.slots import Slots
from cluster.planning.tls import require_valid_now
from cluster.supervisor import control
from cluster.supervisor.state import ClusterError, State, StateFolder
from engine.backends.registry import backend_info
from engine.errors import ConfigError
from engine.protocol.address import Address
from kvtransfer.transports import mooncake_setup
from kvtransfer.transports.registry import DEFAULT_TRANSPORT, TRANSPORTS, TransportInfo
from router.config import LinkTime
from router.tls import read_certificate

_LEAST_LOCKED_BYTES = 256 << 20


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Literal["ok", "absent", "problem"]  # The cluster can do without what is "absent".
    detail: str


def run_doctor(config: ClusterConfig, running: list[State]) -> bool:
    """Prints the findings, and returns False if one is a problem."""
    findings = examine(with_runner(config, may_fetch=False), Machine.probe())
    certfiles = [config.router.ssl_certfile, *(state.ssl_certfile for state in running)]
    findings += map(_certificate, dict.fromkeys(filter(None, certfiles)))
    findings += [finding for state in running for finding in _links(state)]
    styles = {"ok": "green", "absent": None, "problem": "red"}
    for finding in findings:
        line = f"{finding.subject:<12} {finding.verdict:<8} {finding.detail}"
        display.say(line, styles[finding.verdict])
    return all(finding.verdict != "problem" for finding in findings)


def examine(config: ClusterConfig, machine: Machine) -> list[Finding]:
    try:
        wants_gpu = config.backend is None or takes_gpus(config.backend)
    except ConfigError as error:
        return [Finding("plan", "problem", str(error))]
    gpu, transfer = _gpu(config, machine, wants_gpu), config.kv_transfer
    on_gpu = gpu.verdict == "ok" and wants_gpu
    hands_off = config.prefill.replicas and config.decode.replicas
    named = TRANSPORTS.get(transfer.transport) if hands_off else None
    transport = named or DEFAULT_TRANSPORT
    findings = [
        _cpu_kernels(needed=config.backend in (None, auto_backend(on_gpu=False)) and not on_gpu),
        gpu,
        _mooncake(needed=transport.name == "mooncake" or config.kv_pool.size is not None),
        _rdma(needed=transport.takes_protocol and transfer.protocol == "rdma", on_gpu=on_gpu),
        _ports(config, transport),
    ]
    if all(finding.verdict != "problem" for finding in findings):
        try:  # Each part is there, but they may still not add up to this cluster.
            plan_resources(config, machine)
        except ConfigError as error:
            findings.append(Finding("plan", "problem", str(error)))
    return findings


def _certificate(certfile: str) -> Finding:
    try:
        require_valid_now(certificate := read_certificate(certfile))
    except ConfigError as error:
        return Finding("certificate", "problem", str(error))
    names, until = ", ".join(certificate.names), certificate.valid_until
    return Finding("certificate", "ok", f"{certfile} is valid for {names} until {until:%F}")


def _links(state: State) -> Iterator[Finding]:
    try:
        reply = control.ask(state, control.TimeLinks())
    except ClusterError as error:
        yield Finding("link", "problem", str(error))
        return
    for link in reply.links:
        if not link.decode:
            yield _pooling_worker(state, link)
            continue
        name = f"{state.name}: {link.prefill} to {link.decode} over {state.transport}"
        if link.failure:
            fix = "See `cluster status`, and that the hosts reach each other's kv_port ranges"
            yield Finding("link", "problem", f"{name}: {link.failure.rstrip('.')}. {fix}")
        else:
            size_bytes = reply.cache_sizes.handoff_bytes(link.tokens)
            speed = f"{1000 * link.elapsed_s:.0f} ms ({size_bytes / link.elapsed_s / 1e6:.0f} MB/s)"
            yield Finding("link", "ok", f"{name}: {format_bytes(size_bytes)} in {speed}")


def _pooling_worker(state: State, tried: LinkTime) -> Finding:
    name = f"{state.name}: {tried.prefill}"
    if tried.failure:
        return Finding(
            "worker", "problem", f"{name}: {tried.failure.rstrip('.')}. See `cluster status`"
        )
    return Finding("worker", "ok", f"{name} answers in {1000 * tried.elapsed_s:.0f} ms")


def _lacking(subject: str, needed: bool, reason: str) -> Finding:
    return Finding(subject, "problem" if needed else "absent", reason)


def _cpu_kernels(needed: bool) -> Finding:
    info = backend_info(auto_backend(on_gpu=False))
    try:
        if reason := info.missing_reason(0):
            return _lacking("CPU kernels", needed, reason)
        return Finding("CPU kernels", "ok", info.note().removesuffix(" kernels"))
    except ConfigError as error:
        return _lacking("CPU kernels", needed, str(error))


def _gpu(config: ClusterConfig, machine: Machine, wants_gpu: bool) -> Finding:
    backend = config.backend if config.backend and wants_gpu else auto_backend(on_gpu=True)
    gpus, emulated_by = machine.find_gpus(backend), backend_info(backend).emulated_by()
    if gpus.usable:
        listed = "; ".join(f"{gpu.id}: {gpu}" for gpu in gpus.usable)
        if emulated_by:
            unset = f"Unset {emulated_by}, which keeps the kernels on the CPU"
            return _lacking("GPU", wants_gpu, f"{listed}. {unset}")
        return Finding("GPU", "ok", listed)
    if config.backend is None:
        needed = gpus.is_fault or bool(config.prefill.gpus or config.decode.gpus)
    else:
        needed = wants_gpu and not emulated_by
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


def _ports(config: ClusterConfig, transport: TransportInfo) -> Finding:
    router = Address(config.router.host, config.router.port)
    running = [state for folder in StateFolder.all() if (state := folder.running())]
    try:
        workers = (
            [] if config.ray.spans_hosts else plan_ports(config, Slots.whole(config), transport)
        )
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
        check_router_free(router)
        if port := config.router.dispatcher_port:
            check_dispatcher_free(Address(dispatcher_host(config, config.ray.host), port))
        check_workers_free(worker_host(config), transport.name, workers)
        if store_ports := plan_store_ports(config):
            check_store_free(config.ray.host or "127.0.0.1", store_ports)
    except ConfigError as error:
        return Finding("ports", "problem", str(error))
    listed = ", ".join([str(router.port), *(str(worker.ranks[0]) for worker in workers)])
    warnings = ephemeral_warnings(workers, ephemeral_ports())
    return Finding("ports", "ok", ". ".join([f"{listed} are free", *warnings]))
