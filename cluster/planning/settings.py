"""The settings of each process. Each is built whole here, and nothing changes it afterwards."""

from collections.abc import Sequence

import msgspec

from cluster.config.values import PortRange
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.ports import rank_ports
from cluster.planning.workers import WorkerPlan
from engine.config import TokenizerSource, WorkerSettings
from engine.protocol.address import Address
from engine.protocol.kv_store import StoreAccess
from router.config import RouterSettings, WorkerEntry

# A worker waits this much longer for a silent router than the router's supervisor does.
_ROUTER_GRACE_S = 2.0
_NO_TOKENIZER = TokenizerSource(b"", 0, ())


class StartupInfo(msgspec.Struct, frozen=True):
    """The part of the workers' settings that is known only once the cluster starts."""

    secret: str
    tokenizer: TokenizerSource = _NO_TOKENIZER
    store_master: Address | None = None


def rank_settings(
    plan: DeploymentPlan,
    worker: WorkerPlan,
    startup: StartupInfo,
    rendezvous_file: str,
    weights_files: Sequence[str] = (),
    transport_ports: PortRange | None = None,
) -> list[WorkerSettings]:
    """Returns the settings of each of a worker's ranks, in order.

    `transport_ports` take the place of the worker's own.
    """
    config, spec, ports = plan.resources.config, worker.spec, worker.assignment.ports
    transport_ports = transport_ports or ports.transport
    section, store = config.section(worker.role), None
    if ports.store and config.kv_pool.size and startup.store_master:
        store = StoreAccess(
            size_bytes=config.kv_pool.size,
            master=startup.store_master,
            first_port=ports.store.first,
            last_port=ports.store.last,
            timeout_s=config.kv_pool.timeout_s,
            always_fetch=config.kv_pool.fetch == "always",
        )
    return [
        WorkerSettings(
            engine_id=worker.engine_id,
            role=worker.role,
            address=Address(worker.host, port),
            engine=worker.engine_settings(
                rank, rendezvous_file, weights_files[rank] if weights_files else None
            ),
            transfer=spec.transfer_settings(
                rank_ports(transport_ports, rank, spec.ranks) if transport_ports else None
            ),
            secret=startup.secret,
            router_timeout_s=config.silence_timeout_s + _ROUTER_GRACE_S,
            step_timeout_s=section.step_timeout_s,
            silence_timeout_s=config.silence_timeout_s,
            log_steps=section.log_steps,
            tokenizer=_NO_TOKENIZER if rank else startup.tokenizer,  # Only the first rank samples.
            kv_pool=store,
        )
        for rank, port in enumerate(ports.ranks)
    ]


def router_settings(
    plan: DeploymentPlan, secret: str, workers: tuple[WorkerEntry, ...] = (), restarts: int = 0
) -> RouterSettings:
    """A supervisor gives no `workers` here, since it sends the router their list as it changes."""
    config, checkpoint = plan.resources.config, plan.checkpoint
    return RouterSettings(
        config=config.router,
        workers=workers,
        transport=plan.resources.transport,
        model_names=config.served_model_name,
        vocab_size=checkpoint.model.vocab_size,
        max_model_len=checkpoint.max_model_len,
        defaults=checkpoint.defaults,
        tokenizer=checkpoint.tokenizer,
        chat_template=config.chat_template,
        model_identity=checkpoint.model.identity,
        silence_timeout_s=config.silence_timeout_s,
        secret=secret,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
        default_chat_template_kwargs=config.default_chat_template_kwargs,
        cluster_name=config.name,
        restarts=restarts,
        kv_cache_dtype=config.kv_cache_dtype or "auto",
        elastic=config.elastic,
        ttft_s=config.slo.ttft,
    )
