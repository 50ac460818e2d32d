"""Compares a running cluster's plan with a new one, for `cluster apply`.

Only what the user has written, and the model's files, are compared. What an `auto` key becomes on
a node is left out, since it depends on what else runs there. No result holds a secret.
"""

import enum
import json
import re
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.config.values import format_bytes
from cluster.planning.autoscale import scaling_limits
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.model.checkpoint import Checkpoint
from cluster.planning.model.vision import encodes_images
from cluster.planning.node.slots import ROLES
from engine.errors import ConfigError
from engine.models.spec import LoraSpec
from engine.protocol.messages import Role
from router.config import ApiKeys, listed_keys

_LONGEST_VALUE = 60
_SIZE_KEYS = (
    "prefill.kv_cache_memory_bytes", "decode.kv_cache_memory_bytes", "router.request_memory",
    "router.response_store_size", "kv_pool.size",
)  # fmt: skip


class Kind(enum.Enum):
    """How a change is made."""

    AT_ONCE = "at_once"  # The routers, the dispatcher and the supervisor take it in place.
    REPLICAS = "replicas"  # Workers or routers are added or removed.
    WORKERS = "workers"  # A new generation replaces all workers.
    MODEL = "model"  # As WORKERS, but each answer stays with the model version that began it.
    REFUSED = "refused"  # It needs `cluster down` and `cluster up`.


_KEYS = {
    Kind.AT_ONCE: (
        "version", "served_model_name", "chat_template", "tool_call_parser", "reasoning_parser",
        "default_chat_template_kwargs", "otlp_traces_endpoint", "autoscale", "router",
        "lora_modules", "limit_mm_per_prompt",
    ),
    Kind.REPLICAS: ("prefill.replicas", "decode.replicas", "router.replicas"),
    Kind.WORKERS: (
        "enable_prefix_caching", "poison_free_blocks", "silence_timeout_s", "elastic", "slo",
        "kv_transfer", "kv_pool.timeout_s", "kv_pool.fetch", "prefill", "decode",
    ),
    Kind.MODEL: (
        "model", "revision", "tokenizer", "hf_overrides", "load_format", "model_impl", "dtype",
        "quantization", "kv_cache_dtype", "backend", "attention_backend", "batch_invariant",
        "max_model_len", "chunked_scan", "expand_latents", "max_loras", "max_lora_rank",
        "language_model_only", "mm_processor_kwargs",
    ),
    Kind.REFUSED: (
        "name", "runner", "failover", "ray", "router.host", "router.port", "router.resources",
        "router.dispatcher_port", "kv_pool.size", "kv_pool.port",
    ),
}  # fmt: skip
# A section's kind holds for each key below it that has none of its own.
KINDS = MappingProxyType({key: kind for kind, keys in _KEYS.items() for key in keys})
# If one of these comes out the same, as when `auto` is spelled out, no worker has to change.
_RESOLVED: Mapping[str, Callable[[DeploymentPlan], object]] = MappingProxyType(
    {
        "backend": lambda plan: plan.resources.backend,
        "dtype": lambda plan: plan.checkpoint.model.dtype,
        "language_model_only": lambda plan: plan.checkpoint.model.vision,
        "max_lora_rank": lambda plan: plan.checkpoint.model.lora,
        "max_loras": lambda plan: plan.checkpoint.model.lora,
        "max_model_len": lambda plan: plan.checkpoint.max_model_len,
        "revision": lambda plan: plan.checkpoint.commit,
        "runner": lambda plan: plan.resources.config.runner or "generate",
    }
)


class Change(msgspec.Struct, frozen=True):
    key: str  # It is a key of the cluster file, in dotted form.
    kind: Kind
    description: str  # It is fit to print, as in "64 -> 32".


class Comparison(msgspec.Struct, frozen=True):
    changes: tuple[Change, ...]
    replicas: dict[Role, int]  # The cluster is to have these, which need not be the file's.

    def has(self, *kinds: Kind) -> bool:
        return any(change.kind in kinds for change in self.changes)

    @property
    def needs_new_workers(self) -> bool:
        return self.has(Kind.WORKERS, Kind.MODEL)

    @property
    def needs_new_model_version(self) -> bool:
        return self.has(Kind.MODEL)

    @property
    def refusals(self) -> list[str]:
        return [
            f"{change.key}: a running cluster cannot change it ({change.description})."
            " Put it back, or run `cluster down` and `cluster up`"
            for change in self.changes
            if change.kind is Kind.REFUSED
        ]

    def require_possible(self) -> None:
        if self.refusals:
            raise ConfigError(*self.refusals)


def compare(
    old: DeploymentPlan, new: DeploymentPlan, replicas: Mapping[Role, int] | None = None
) -> Comparison:
    """`replicas` were last asked of the running cluster, by `cluster scale` or the autoscaler.

    They count each worker in the role that it was planned for, so a role switch is no change.
    """
    replicas = replicas or old.resources.replicas
    target = _target_replicas(old.resources.config, new.resources.config, replicas)
    changes = list(_changed_keys(old, new))
    changes += _changed_replicas(old, new, replicas, target)
    changes += _changed_towers(old, new)
    changes += _changed_files(old, new, {change.key: change.kind for change in changes})
    return Comparison(tuple(changes), target)


def kind_of(key: str) -> Kind | None:
    while key and key not in KINDS:
        key = key.rpartition(".")[0]
    return KINDS.get(key)


def _target_replicas(
    old: ClusterConfig, new: ClusterConfig, replicas: Mapping[Role, int]
) -> dict[Role, int]:
    """With `autoscale`, the numbers move only as far as the new limits require."""
    limits = scaling_limits(new, None, start_s=0)
    if not limits or bool(old.prefill.replicas) != bool(new.prefill.replicas):
        return {role: new.section(role).replicas for role in ROLES}
    target = dict(replicas)

    def surplus(role: Role) -> int:
        return target[role] - new.section(role).replicas

    # The file's own numbers are within the limits, so each step goes toward them.
    while sum(target.values()) > limits.max_workers:
        target[max(ROLES, key=surplus)] -= 1
    while sum(target.values()) < limits.min_workers:
        target[min(ROLES, key=surplus)] += 1
    return target


def _changed_replicas(
    old: DeploymentPlan, new: DeploymentPlan, now: Mapping[Role, int], target: Mapping[Role, int]
) -> Iterator[Change]:
    for role in ROLES:
        key = f"{role}.replicas"
        before, after = old.resources.replicas[role], new.resources.replicas[role]
        if now[role] != target[role]:
            yield Change(key, Kind.REPLICAS, f"{now[role]} -> {target[role]}")
        elif before != after:
            yield Change(key, Kind.AT_ONCE, f"{before} -> {after} (the cluster keeps {now[role]})")


def _changed_towers(old: DeploymentPlan, new: DeploymentPlan) -> Iterator[Change]:
    """Decode workers hold the vision tower only if the file has no prefill workers."""
    before, after = (
        encodes_images(plan.resources.config, plan.checkpoint.model, "decode")
        for plan in (old, new)
    )
    if before != after and old.checkpoint.model.vision and new.checkpoint.model.vision:
        effect = "load" if after else "drop"
        yield Change("decode", Kind.WORKERS, f"its workers {effect} the vision tower")


def _changed_keys(old: DeploymentPlan, new: DeploymentPlan) -> Iterator[Change]:
    for key, before, after in _differences("", old.resources.config, new.resources.config):
        if key in (f"{role}.replicas" for role in ROLES):
            continue
        kind, description = kind_of(key) or Kind.REFUSED, _describe(key, before, after)
        if (resolve := _RESOLVED.get(key)) and resolve(old) == resolve(new):
            kind, description = Kind.AT_ONCE, f"{description} (it comes to the same)"
        yield Change(key, kind, description)


def _differences(key: str, before: Any, after: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields each key that differs, with both values. An entry that a mapping lacks is UNSET."""
    prefix = f"{key}." if key else ""
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            values = before.get(name, msgspec.UNSET), after.get(name, msgspec.UNSET)
            yield from _differences(prefix + name, *values)
    elif _is_section(before) and _is_section(after):
        for name in before.__struct_fields__:
            yield from _differences(prefix + name, getattr(before, name), getattr(after, name))
    elif before != after:
        yield key, before, after


def _is_section(value: Any) -> bool:
    """An address or a range of ports is one value, and has its own way to print."""
    return isinstance(value, msgspec.Struct) and type(value).__str__ is object.__str__


def _changed_files(
    old: DeploymentPlan, new: DeploymentPlan, known: Mapping[str, Kind]
) -> Iterator[Change]:
    """Yields what has changed although no `known` key explains it."""
    before, after = old.checkpoint, new.checkpoint
    digests = {adapter.name: adapter.digest for adapter in before.adapters}
    for adapter in after.adapters:
        key = f"lora_modules.{adapter.name}"
        if key not in known and digests[adapter.name] != adapter.digest:
            yield Change(key, Kind.AT_ONCE, "its files have changed")
    if Kind.MODEL not in known.values():
        if before.model.lora != after.model.lora:
            slots = (_show_slots(each.model.lora) for each in (before, after))
            yield Change("max_loras", Kind.MODEL, " -> ".join(slots))
        if difference := _model_difference(before, after):
            yield Change("model", Kind.MODEL, difference)
        if _without_template(before) != _without_template(after):
            yield Change("tokenizer", Kind.MODEL, "its files have changed")
        if old.resources.backend != new.resources.backend:
            backends = f"{old.resources.backend} -> {new.resources.backend}"
            yield Change("backend", Kind.MODEL, backends)
    if not known.keys() & {"model", "revision", "tokenizer", "hf_overrides"}:
        if before.tokenizer.chat_template != after.tokenizer.chat_template:
            yield Change("chat_template", Kind.AT_ONCE, "the tokenizer's own has changed")
        if before.defaults != after.defaults:
            # Workers compile the end-of-text tokens into their grammars.
            ends_differ = before.defaults.eos_token_ids != after.defaults.eos_token_ids
            kind = Kind.MODEL if ends_differ else Kind.AT_ONCE
            yield Change("model", kind, "its generation defaults have changed")
    if "kv_transfer.transport" not in known and old.resources.transport != new.resources.transport:
        transports = f"{old.resources.transport} -> {new.resources.transport}"
        yield Change("kv_transfer.transport", Kind.WORKERS, transports)


def _model_difference(before: Checkpoint, after: Checkpoint) -> str | None:
    if before.commit and after.commit and before.commit != after.commit:
        return f"its revision has moved from {before.commit[:8]} to {after.commit[:8]}"
    if before.model.drafter != after.model.drafter:
        return "its drafter is another"
    if bool(before.model.vision) != bool(after.model.vision):
        lost = f"it takes no more images, because {after.text_only_reason}"
        return "it takes images now" if after.model.vision else lost
    model = replace(before.model, lora=after.model.lora)
    if (model, before.max_model_len) != (after.model, after.max_model_len):
        return "its weights or its config.json have changed"
    return None


def _show_slots(lora: LoraSpec | None) -> str:
    return f"{lora.slots} slots of rank {lora.max_rank}" if lora else "no slots for adapters"


def _without_template(checkpoint: Checkpoint) -> object:
    return replace(checkpoint.tokenizer, chat_template=None, warnings=())


def _describe(key: str, before: Any, after: Any) -> str:
    if key.endswith(".api_key") and key.startswith("router."):
        return _describe_keys(before, after)
    is_secret = key.startswith(("prefill.env.", "decode.env."))
    if is_secret or key == "chat_template" or _is_section(before) or _is_section(after):
        if before in (None, msgspec.UNSET):
            return "added"
        return "removed" if after in (None, msgspec.UNSET) else "changed"
    if key in _SIZE_KEYS:
        before, after = (size and format_bytes(size) for size in (before, after))
    description = f"{_show(before)} -> {_show(after)}"
    if key == "served_model_name" and (lost := [name for name in before if name not in after]):
        description += f" (requests for {_show(lost[0])} will get 404)"
    return description


def _describe_keys(before: ApiKeys, after: ApiKeys) -> str:
    old, new = set(listed_keys(before)), set(listed_keys(after))
    counts = {"added": len(new - old), "removed": len(old - new), "kept": len(old & new)}
    return ", ".join(
        f"{count} key{'s' if count > 1 else ''} {what}" for what, count in counts.items() if count
    )


def _show(value: Any) -> str:
    if value is None or value is msgspec.UNSET:
        return "unset"
    if type(value) in (tuple, list):
        return f"[{', '.join(map(_show, value))}]"
    text = json.dumps(value) if isinstance(value, bool | dict) else str(value)
    if isinstance(value, str) and "://" in text:
        # A URL may carry a secret anywhere but in its host.
        return re.sub(r"(?s)://(?:[^/]*@)?([^/?#]*)(.*)", _host_alone, text)
    return text if len(text) <= _LONGEST_VALUE else f"...{text[-_LONGEST_VALUE:]}"


def _host_alone(url: re.Match[str]) -> str:
    return f"://{url[1]}{'/...' if url[2].strip('/') else ''}"
