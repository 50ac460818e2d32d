"""`cluster apply`: plan a file for a running cluster, show the change, make it and follow it."""

import importlib.metadata
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import typer

from cluster.cli import display
from cluster.cli.apply_display import ChangeReport
from cluster.cli.check import checked_model, checked_plan
from cluster.cli.lookup import running_cluster
from cluster.config.loader import read_config
from cluster.config.tenant_keys import API_KEY_VARIABLE
from cluster.host.machine import Machine
from cluster.planning.changes import Comparison
from cluster.planning.deployment import DeploymentPlan, plan_resources
from cluster.planning.model.pooling import with_runner
from cluster.supervisor import control
from cluster.supervisor.rollout.proposal import Proposal
from cluster.supervisor.state import ChangeStatus, ClusterError, State, StateFolder
from engine.errors import ConfigErrors
from engine.models.hub import fetch_weights
from router.config import RouterConfig

_POLL_S = 0.1
_INTERRUPTED = 130


def run_apply(
    target: str,
    overrides: Sequence[str],
    *,
    dry_run: bool,
    surge: bool,
    drop_api_key: bool,
    as_json: bool,
) -> None:
    config, notes = read_config(target, overrides, errors := ConfigErrors())
    display.note(notes)
    errors.raise_any()  # The cluster's name may be among the keys that are wrong.
    state = _cluster_named(config.name)
    config, machine = with_runner(config), _machine_at_start(state)
    plan = checked_plan(
        errors, lambda: plan_resources(config, machine), lambda: checked_model(config)
    )
    encoded = msgspec.Raw(msgspec.json.encode(plan))
    reply = control.ask(state, control.PreviewChange(encoded, surge))
    proposal = msgspec.json.decode(reply.proposal, type=Proposal)
    report = ChangeReport(state.name, proposal, plan.resources.warnings + plan.warnings, as_json)
    if not proposal.comparison.changes:
        return report.end("unchanged")
    report.show_proposal()
    refusals = proposal.comparison.refusals
    if not drop_api_key:
        refusals += _lost_keys(proposal.comparison, config.router)
    if proposal.obstacle:
        refusals.append(proposal.obstacle)
    if refusals:
        report.end("refused", refusals)
        raise typer.Exit(2)
    if dry_run:
        return report.end("dry_run")
    if proposal.comparison.needs_new_workers:
        _fetch_weights(plan)
    change = _make(state, control.Apply(encoded, surge, proposal.number), report.show_progress)
    if change.error:
        report.end("failed" if change.state == "failed" else "rolled_back", [change.error])
        raise typer.Exit(1)
    return report.end("applied")


def _cluster_named(name: str) -> State:
    """A file without `name` is named after itself, so a copy of it names another cluster."""
    others = [f.name for f in StateFolder.all() if (s := f.running()) and not s.is_node]
    if others and name not in others:
        raise ClusterError(
            f"the file is for a cluster named {name}, which is not running. To apply it to one"
            f" that is, add `--set name=NAME` with one of: {', '.join(others)}"
        )
    return running_cluster(name)


def _machine_at_start(state: State) -> Machine:
    """By now the cluster's own workers hold memory, which a plan must not count as taken."""
    host = control.ask(state, control.DescribeHost()).host
    assert host is not None
    if host.release != (own := importlib.metadata.version("kvbaton")):
        raise ClusterError(
            f"{state.name} runs kvbaton {host.release}, but this command is from {own}. An"
            f" upgrade takes `cluster down {state.name}` and `cluster up`"
        )
    return Machine(host.cores, host.memory_bytes, Machine.probe().find_gpus)


def _lost_keys(comparison: Comparison, router: RouterConfig) -> list[str]:
    """A variable that this shell lacks must neither lock clients out nor let everyone in."""
    keys = [change.key for change in comparison.changes]
    fix = "If that is what you want, add --drop-api-key"
    if "router.api_key" in keys and not router.api_key:
        return [
            f"router.api_key: the cluster has one, but neither the file nor {API_KEY_VARIABLE}"
            f" does, so it would be removed. {fix}"
        ]
    has_lost_tenants = any(key.startswith("router.tenants.") for key in keys)
    if has_lost_tenants and not (router.api_key or router.tenants):
        return [f"router.tenants: no key would be left, so anyone could use the model. {fix}"]
    return []


def _fetch_weights(plan: DeploymentPlan) -> None:
    """On several nodes, each fetches a hub model's weights for itself."""
    if plan.resources.layout:
        for source in plan.checkpoint.sources:
            fetch_weights(source.name, Path(source.folder))


def _make(state: State, command: control.Apply, show: Callable[[str], None]) -> ChangeStatus:
    StateFolder.named(state.name).require_room()  # The next supervisor must find the new plan.
    try:
        control.ask(state, command)
        return follow_change(state, command.number, show)
    except KeyboardInterrupt:
        display.note(
            [f"the change goes on without this command. See `cluster status {state.name}`"]
        )
        raise typer.Exit(_INTERRUPTED) from None


def follow_change(state: State, number: int, show: Callable[[str], None]) -> ChangeStatus:
    """Returns the change once it has ended, under whichever supervisor the cluster has by then."""
    shown, supervisor = 0, state.supervisor
    while True:
        state = _latest(state)
        if state.supervisor != supervisor:
            supervisor = state.supervisor
            show("The supervisor has been replaced. The new one finishes the change or undoes it.")
        if (change := state.change) and change.number > number:
            raise ClusterError(
                f"another `cluster apply` has followed this one. See `cluster status {state.name}`"
            )
        if not change or change.number < number:
            raise ClusterError(f"{state.supervision.detail} before it had recorded the change")
        for line in change.progress[shown:]:
            show(line)
        shown = len(change.progress)
        if change.state != "under_way":
            return change
        time.sleep(_POLL_S)


def _latest(last: State) -> State:
    folder = StateFolder.named(last.name)
    state = folder.read()
    if state and state.error:
        raise ClusterError(f"{last.name} has ended during the change: {state.error}")
    if not state or state.first_supervisor != last.first_supervisor or folder.stop_marker.exists():
        raise ClusterError(f"{last.name} was taken down during the change")
    if not state.is_supervised:
        raise ClusterError(
            f"{last.name}'s supervisor has ended during the change, and none has taken over. See"
            f" `cluster status {last.name}`"
        )
    try:
        return control.current_state(state)
    except ClusterError:
        return state  # The standby replaces a supervisor that has died or is frozen.
