"""The settings of each process. Each is built whole here, and nothing changes it afterwards."""

from collections.abc import Sequence

import msgspec

from cluster.config.schema import KVStoreConfig
from cluster.config.values import PortRange
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.model.vision import max_images
from cluster.planning.node.facts import LOCAL_NODE
from cluster.planning.node.ports import rank_ports
from cluster.planning.replicas import PartPlan, ReplicaPlan, process_name
from cluster.planning.roles import Meeting
from cluster.planning.traces import find_collector
from engine.config import TokenizerSource, WorkerSettings
from engine.lora.targets import lora_targets
from engine.protocol.address import Address
from engine.protocol.kv_store import StoreAccess
from router.config import RouterSettings, ServedModel

# A worker waits this much longer for a silent dispatcher than the supervisor does.
_DISPATCHER_GRACE_S = 2.0
_NO_TOKENIZER = TokenizerSource(b"", 0, ())


class StartupInfo(msgspec.Struct, frozen=True):
    """The part of the workers' settings that is known only once the cluster starts."""

    secret: str
    tokenizer: TokenizerSource = _NO_TOKENIZER
    store_master: Address | None = None
    generation: int = 0


def rank_settings(
    plan: DeploymentPlan,
    part: PartPlan,
    startup: StartupInfo,
    meeting: Meeting | str,
    weights_files: Sequence[str] = (),
    transport_ports: PortRange | None = None,
) -> list[WorkerSettings]:
    """Returns the settings of each of a part's ranks, in order.

    For the only start of a replica on one node, `meeting` may be just its rendezvous file.
    `transport_ports` take the place of the part's own.
    """
    config, spec, ports = plan.resources.config, part.spec, part.assignment.ports
    transport_ports, section = transport_ports or ports.transport, config.section(part.role)
    if isinstance(meeting, str):
        meeting = ReplicaPlan({LOCAL_NODE: part}).meeting("", meeting)
    return [
        WorkerSettings(
            engine_id=process_name(part, rank - rank % spec.ranks),
            role=part.role,
            address=meeting.addresses[rank],
            engine=part.engine_settings(
                rank, meeting, weights_files[index] if weights_files else None
            ),
            transfer=spec.transfer_settings(
                rank_ports(transport_ports, index, len(part.ranks)) if transport_ports else None
            ),
            secret=startup.secret,
            dispatcher_timeout_s=config.silence_timeout_s + _DISPATCHER_GRACE_S,
            step_timeout_s=section.step_timeout_s,
            silence_timeout_s=config.silence_timeout_s,
            log_steps=section.log_steps,
            # Only the first rank of each group samples.
            tokenizer=_NO_TOKENIZER if rank % spec.ranks else startup.tokenizer,
            kv_pool=_store_access(config.kv_pool, startup.store_master, part, index),
            generation=startup.generation,
        )
        for index, rank in enumerate(part.ranks)
    ]


def _store_access(
    keys: KVStoreConfig, master: Address | None, part: PartPlan, index: int
) -> StoreAccess | None:
    """A rank's client takes its ports from a range that its whole group divides.

    Some of the group may be on other hosts, so that range is laid around the rank's own ports.
    """
    if not ((ports := part.assignment.ports.store) and keys.size and master):
        return None
    own, tp_size = rank_ports(ports, index, len(part.ranks)), part.spec.ranks
    first_port = own.first - len(own.ports) * (part.ranks[index] % tp_size)
    return StoreAccess(
        size_bytes=keys.size,
        master=master,
        first_port=first_port,
        last_port=first_port + len(own.ports) * tp_size - 1,
        timeout_s=keys.timeout_s,
        always_fetch=keys.fetch == "always",
    )


def served_model(plan: DeploymentPlan, version: int = 0) -> ServedModel:
    config, checkpoint = plan.resources.config, plan.checkpoint
    lora = checkpoint.model.lora
    return ServedModel(
        names=config.served_model_name,
        vocab_size=checkpoint.model.vocab_size,
        max_model_len=checkpoint.max_model_len,
        defaults=checkpoint.defaults,
        tokenizer=checkpoint.tokenizer,
        chat_template=config.chat_template,
        identity=checkpoint.model.identity,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
        default_chat_template_kwargs=config.default_chat_template_kwargs,
        kv_cache_dtype=config.kv_cache_dtype or "auto",
        lora=lora_targets(checkpoint.model, lora.max_rank) if lora else None,
        adapters=checkpoint.adapters,
        version=version,
        pooling=checkpoint.model.pooling,
        vision=checkpoint.model.vision,
        max_images=max_images(config, checkpoint.model),
        text_only_reason=checkpoint.text_only_reason,
    )


def router_settings(
    plan: DeploymentPlan, secret: str, models: Sequence[ServedModel] = ()
) -> RouterSettings:
    """Without `models`, the routers serve the plan's model as the first version."""
    config = plan.resources.config
    return RouterSettings(
        config=config.router,
        models=tuple(models) or (served_model(plan),),
        transport=plan.resources.transport,
        silence_timeout_s=config.silence_timeout_s,
        secret=secret,
        cluster_name=config.name,
        elastic=config.elastic,
        ttft_s=config.slo.ttft,
        collector=find_collector(config.otlp_traces_endpoint),
    )
