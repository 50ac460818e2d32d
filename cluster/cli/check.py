"""`cluster check`: every error that a cluster file has, or else its plan."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import typer

from cluster.cli import display
from cluster.cli.plan_display import show_plan, show_resources
from cluster.config.loader import read_config
from cluster.config.schema import ClusterConfig
from cluster.config.values import BadValue, size_bytes
from cluster.host.machine import Machine
from cluster.planning.autoscale import scaling_limits
from cluster.planning.deployment import (
    DeploymentPlan,
    ResourcePlan,
    plan_for_checkpoint,
    plan_resources,
)
from cluster.planning.described_hosts import AMPLE_MACHINE, DescribedHosts, gpu_backend, place_on
from cluster.planning.model.checkpoint import Checkpoint, find_checkpoint
from cluster.planning.model.pooling import with_runner
from cluster.planning.model.vision import max_images
from cluster.planning.node.slots import ROLES
from cluster.planning.node.weight_copies import weight_copy_warnings
from cluster.planning.placement import Placement
from cluster.planning.role_summary import summarize
from cluster.supervisor.state import StateFolder
from engine.errors import ConfigError, ConfigErrors
from engine.models.hub import fetch_weights, has_config_alone


def run_check(
    target: str, overrides: Sequence[str], hosts: DescribedHosts | None, as_json: bool
) -> None:
    """With `hosts`, it plans for those, and asks nothing of this machine."""
    errors, warnings = ConfigErrors(), list[str]()
    config, notes = read_config(target, overrides, errors, hosts.gpus if hosts else None)
    display.note(notes)
    config = with_runner(config)
    plan = checked_plan(
        errors,
        lambda: _checked_resources(config, hosts, warnings),
        lambda: _checked_or_bare_model(config, warnings),
    )
    resources = plan.resources
    placement = place_on(plan, hosts) if hosts else Placement.of(plan)
    warnings = plan.warnings + (_host_warnings(config, placement) if hosts else []) + warnings
    warnings += weight_copy_warnings(config, placement)
    if as_json:
        _show_json(plan, placement, resources.warnings + warnings)
        return
    show_resources(resources)
    display.warn(warnings)
    show_plan(plan, placement)
    count = len(placement.layouts)
    fit = f", and fits on {count} host{'s' if count > 1 else ''} with {hosts}" if hosts else ""
    display.say(f"{config.name} is valid{fit}.", "green")


def checked_plan(
    errors: ConfigErrors,
    find_resources: Callable[[], ResourcePlan],
    find_model: Callable[[], Checkpoint],
) -> DeploymentPlan:
    """Prints `errors` and all others that the file has, and then exits. Or returns its plan."""
    shown = _show(errors, 0)
    with errors.catching():
        resources = find_resources()
    shown = _show(errors, shown)  # The model takes seconds to read.
    if not any(message.startswith(("model:", "tokenizer:")) for message in errors.messages):
        with errors.catching():
            checkpoint = find_model()
    # Memory comes last, since the default of a key that was wrong would make its sums wrong too.
    if _show(errors, shown):
        raise typer.Exit(2)
    return plan_for_checkpoint(resources, checkpoint)


def described_hosts(gpus: int | None, gpu_memory: str | None) -> DescribedHosts | None:
    if gpus is None and gpu_memory is None:
        return None
    hosts = DescribedHosts(gpus) if gpus else DescribedHosts()
    try:
        return hosts if gpu_memory is None else hosts._replace(gpu_bytes=size_bytes(gpu_memory))
    except BadValue:
        raise ConfigError(
            f"--gpu-memory: expected a size such as 80GiB, not {gpu_memory!r}"
        ) from None


def _checked_resources(
    config: ClusterConfig, hosts: DescribedHosts | None, warnings: list[str]
) -> ResourcePlan:
    if hosts:
        on_gpus = msgspec.structs.replace(config, backend=gpu_backend(config))
        return plan_resources(on_gpus, AMPLE_MACHINE, for_other_hosts=True)
    resources = plan_resources(config, Machine.probe())
    if StateFolder.named(config.name).running():
        warnings.append(f"{config.name} is running, so its ports were not tested")
    else:
        resources.check_ports_free()
    return resources


def _host_warnings(config: ClusterConfig, placement: Placement) -> list[str]:
    """The hosts are alike, so of the warnings about one key, the first is enough."""
    by_key: dict[str, str] = {}
    for warning in placement.warnings():
        by_key.setdefault(warning.partition(":")[0], warning)
    if len(placement.layouts) > 1 and not config.ray.spans_hosts:
        by_key["ray"] = "ray: to start it on several hosts, add `ray.host` or `ray.address`"
    return list(by_key.values())


def _show_json(plan: DeploymentPlan, placement: Placement, warnings: list[str]) -> None:
    resources = plan.resources
    roles = {role: summarize(plan, placement, role) for role in ROLES if resources.replicas[role]}
    shown = {
        "name": resources.config.name,
        "model": resources.config.model,
        "runner": resources.config.runner or "generate",
        "max_images": max_images(resources.config, plan.checkpoint.model),
        "backend": resources.backend or "auto",
        "attention_backend": resources.config.attention_backend or "auto",
        "transport": resources.transport,
        "hosts": len(placement.layouts) or None,
        "roles": msgspec.to_builtins(roles),
        "warnings": warnings,
    }
    if limits := scaling_limits(resources.config, None, start_s=0):
        shown["autoscale"] = {"min_workers": limits.min_workers, "max_workers": limits.max_workers}
    display.warn(warnings)
    print(json.dumps(shown, indent=2))


def _show(errors: ConfigErrors, shown: int) -> int:
    """Prints the errors after the first `shown`, and returns the number of all."""
    for message in errors.messages[shown:]:
        display.error(message)
    return len(errors.messages)


def _checked_or_bare_model(config: ClusterConfig, warnings: list[str]) -> Checkpoint:
    is_folder = Path(config.model).is_absolute()
    # A config.json is enough to plan with, before hundreds of gigabytes are fetched.
    if is_folder and not config.tokenizer and has_config_alone(Path(config.model)):
        warnings.append(f"model: {config.model} has no weights or tokenizer yet. `up` needs them")
        return find_checkpoint(config, needs_tokenizer=False)
    return checked_model(config)


def checked_model(config: ClusterConfig) -> Checkpoint:
    checkpoint = find_checkpoint(config)
    for source in checkpoint.sources:
        if not source.commit:
            fetch_weights(source.name, Path(source.folder))  # For a folder, this only looks.
    from router.frontend.tokenizer import Tokenizer  # It takes seconds to import.

    Tokenizer(checkpoint.tokenizer, config.chat_template)
    return checkpoint
