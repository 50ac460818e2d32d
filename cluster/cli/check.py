"""`cluster check`: every error that a cluster file has, or else its plan."""

from collections.abc import Sequence
from pathlib import Path

import typer

from cluster.cli import display
from cluster.cli.plan_display import show_plan, show_resources
from cluster.config.loader import read_config
from cluster.config.schema import ClusterConfig
from cluster.host.machine import Machine
from cluster.planning.checkpoint import Checkpoint, find_checkpoint
from cluster.planning.deployment import plan_for_checkpoint, plan_resources
from cluster.supervisor.state import StateFolder
from engine.errors import ConfigErrors
from engine.models.hub import fetch_weights, has_config_alone


def run_check(target: str, overrides: Sequence[str]) -> None:
    errors, warnings = ConfigErrors(), list[str]()
    config, notes = read_config(target, overrides, errors)
    display.note(notes)
    shown = _show(errors, 0)
    with errors.catching():
        resources = plan_resources(config, Machine.probe())
        if StateFolder.named(config.name).running():
            warnings.append(f"{config.name} is running, so its ports were not tested")
        else:
            resources.check_ports_free()
    shown = _show(errors, shown)  # The model takes seconds to read.
    if not any(message.startswith(("model:", "tokenizer:")) for message in errors.messages):
        with errors.catching():
            checkpoint = _checked_model(config, warnings)
    # Memory comes last, since the default of a key that was wrong would make its sums wrong too.
    if _show(errors, shown):
        raise typer.Exit(2)
    plan = plan_for_checkpoint(resources, checkpoint)
    show_resources(resources)
    display.warn(plan.warnings + warnings)
    show_plan(plan)
    display.say(f"{config.name} is valid.", "green")


def _show(errors: ConfigErrors, shown: int) -> int:
    """Prints the errors after the first `shown`, and returns the number of all."""
    for message in errors.messages[shown:]:
        display.error(message)
    return len(errors.messages)


def _checked_model(config: ClusterConfig, warnings: list[str]) -> Checkpoint:
    is_folder = Path(config.model).is_absolute()
    # A config.json is enough to plan with, before hundreds of gigabytes are fetched.
    is_bare = is_folder and not config.tokenizer and has_config_alone(Path(config.model))
    checkpoint = find_checkpoint(config, needs_tokenizer=not is_bare)
    if is_bare:
        warnings.append(f"model: {config.model} has no weights or tokenizer yet. `up` needs them")
        return checkpoint
    if is_folder and config.load_format != "dummy":
        fetch_weights(config.model, Path(config.model))  # For a folder, this only looks.
    from router.frontend.tokenizer import Tokenizer  # It takes seconds to import.

    Tokenizer(checkpoint.tokenizer, config.chat_template)
    return checkpoint
