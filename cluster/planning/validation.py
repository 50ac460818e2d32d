"""The checks of a cluster file that span several keys, and need no node and no model."""

import importlib.util
import ipaddress

from cluster.config import values
from cluster.config.schema import ClusterConfig, RoleConfig
from cluster.config.tenant_keys import tenant_problems
from cluster.planning.model.attention import require_attention_for_file
from cluster.planning.model.pooling import pooling_problems, require_roles
from cluster.planning.node.gpu_assignment import whole_gpus_key
from cluster.planning.node.ports import worker_host
from cluster.planning.node.slots import ROLES
from cluster.planning.routers import router_problems
from cluster.planning.traces import find_collector
from engine.errors import ConfigErrors


def require_consistent(config: ClusterConfig) -> None:
    errors = ConfigErrors()
    ray, transfer = config.ray, config.kv_transfer
    for role in ROLES:
        section = config.section(role)
        if section.replica_ranks > 1 and section.gpus not in (None, 1):
            key = whole_gpus_key(config, role).removeprefix(f"{role}.")
            errors.add(f"{role}.gpus: with {key}, each rank takes a whole GPU. Remove it")
        if problem := _balancing_problem(section):
            errors.add(f"{role}.{problem}")
        if bad := [name for name in section.env if not name or "=" in name]:
            errors.add(f"{role}.env: {bad[0]!r} cannot name a variable. Write `NAME: value`")
    for key in (*ROLES, "ray", "router"):
        for name in getattr(config, key).resources:
            try:
                values.resource_name(name)
            except values.BadValue as error:
                errors.add(f"{key}.resources: expected {error}, not {name!r}")
    if parts := [name for name, amount in ray.resources.items() if amount % 1]:
        errors.add(f"ray.resources: Ray offers only whole numbers, so round that of {parts[0]}")
    if ray.address and (ray.host or ray.resources):
        errors.add("ray: `host` and `resources` start a Ray, and `address` uses one. Pick one")
    if ray.min_hosts > 1 and not ray.spans_hosts:
        errors.add("ray.min_hosts: for others to join, set `ray.host` to this one's address")
    if ray.spans_hosts and (transfer.host or transfer.advertise_host):
        errors.add(
            "kv_transfer: on several hosts, each worker has its Ray node's address."
            " Remove `host` and `advertise_host`"
        )
    if config.router.mcp_servers and not importlib.util.find_spec("mcp"):
        errors.add("router.mcp_servers: the MCP SDK is missing. Run: pip install 'kvbaton[mcp]'")
    errors.add(*pooling_problems(config))
    with errors.catching():
        require_roles(config, {role: config.section(role).replicas for role in ROLES})
    with errors.catching():
        require_attention_for_file(config)
    with errors.catching():
        find_collector(config.otlp_traces_endpoint)
    for problem in (*tenant_problems(config.router), *router_problems(config)):
        errors.add(problem)
    errors.raise_any()


def _balancing_problem(section: RoleConfig) -> str | None:
    if section.enable_eplb and not section.enable_expert_parallel:
        return (
            "enable_eplb: it moves whole experts between ranks, so it needs"
            " `enable_expert_parallel: true`. Add that, or remove the key"
        )
    if section.enable_eplb and section.replica_ranks == 1:
        return (
            "enable_eplb: a replica of one rank has nothing to balance. Raise data_parallel_size"
            " or tensor_parallel_size, or remove the key"
        )
    if section.eplb_config.num_redundant_experts and not section.enable_eplb:
        return (
            "eplb_config.num_redundant_experts: only the balancer uses further copies of experts."
            " Add `enable_eplb: true`, or remove the key"
        )
    return None


def drafting_warnings(config: ClusterConfig) -> list[str]:
    """Prefill fills the caches of decode's drafter, so its own block can only repeat decode's."""
    own, decodes = config.prefill.speculative_config, config.decode.speculative_config
    if not (own.method or own.model) or (own.method, own.model) == (decodes.method, decodes.model):
        return []
    return ["prefill.speculative_config: it is ignored, since decode's decides for both roles"]


def exposure_warnings(config: ClusterConfig) -> list[str]:
    """Says what the cluster opens to the network."""
    warnings, spans_hosts = [], config.ray.spans_hosts
    has_keys = config.router.api_key or config.router.tenants
    if not ipaddress.ip_address(config.router.host).is_loopback and not has_keys:
        warnings.append(
            f"router.host: anyone who reaches {config.router.host} can use the model."
            " Set router.api_key, or KVBATON_API_KEY"
        )
    if spans_hosts or not ipaddress.ip_address(worker_host(config)).is_loopback:
        warnings.append(
            f"{'ray' if spans_hosts else 'kv_transfer.host'}: prompts and KV cross the network"
            " unencrypted. Keep it a trusted one"
        )
    if spans_hosts and config.kv_pool.size:
        warnings.append(
            "kv_pool: on several hosts, whoever reaches kv_pool.port can read and change the"
            " cached KV: Mooncake has no authentication"
        )
    return warnings
