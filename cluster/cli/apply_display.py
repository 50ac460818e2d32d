"""What `cluster apply` prints: the change that it proposes, its progress and its outcome."""

import json
import time
from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal

import msgspec

from cluster.cli import display
from cluster.planning.changes import Kind
from cluster.supervisor.rollout.proposal import Proposal
from cluster.supervisor.state import ChangeStatus

Outcome = Literal["unchanged", "refused", "dry_run", "applied", "rolled_back", "failed"]

_HEADINGS = MappingProxyType(
    {
        Kind.AT_ONCE: "With no process restarted:",
        Kind.REPLICAS: "By adding or removing processes:",
        Kind.WORKERS: "By replacing all workers:",
        Kind.MODEL: "By replacing all workers, with each answer ending on the model that began it:",
        Kind.REFUSED: "Only by `cluster down` and `cluster up`:",
    }
)


class ChangeReport:
    """With `as_json`, standard output gets one object at the end, and the rest goes to stderr."""

    def __init__(self, name: str, proposal: Proposal, warnings: list[str], as_json: bool) -> None:
        self._name, self._proposal, self._warnings = name, proposal, warnings
        self._as_json, self._started_at = as_json, time.monotonic()

    def show_proposal(self) -> None:
        changes = self._proposal.comparison.changes
        width = max(len(change.key) for change in changes)
        display.warn(self._warnings)
        for kind, heading in _HEADINGS.items():
            if of_kind := [change for change in changes if change.kind is kind]:
                self._say(heading, "bold")
                for change in of_kind:
                    self._say(f"  {change.key:<{width}}  {change.description}")
        for line in self._proposal.steps:
            self._say(line)

    def show_progress(self, line: str) -> None:
        self._say(f"{time.monotonic() - self._started_at:6.1f} s  {line}")

    def end(self, outcome: Outcome, errors: Sequence[str] = ()) -> None:
        name, elapsed_s = self._name, time.monotonic() - self._started_at
        for error in errors:
            display.error(error)
        text, style = {
            "unchanged": (f"{name} is already as the file says.", "green"),
            "refused": ("Nothing has changed.", None),
            "dry_run": ("This was a dry run, so nothing has changed.", None),
            "applied": (f"{name} is now as the file says (after {elapsed_s:.1f} s).", "bold green"),
            "rolled_back": (f"{name} keeps the settings that it had.", None),
            "failed": (f"{name} has the new settings. See `cluster status {name}`.", None),
        }[outcome]
        self._say(text, style)
        if self._as_json:
            shown = {
                "name": name,
                "outcome": outcome,
                "changes": msgspec.to_builtins(self._proposal.comparison.changes),
                "steps": self._proposal.steps,
                "warnings": self._warnings,
                "errors": list(errors),
            }
            print(json.dumps(shown, indent=2))

    def _say(self, text: str, style: str | None = None) -> None:
        display.console(stderr=self._as_json).print(display.printable(text), style=style)


def show_change(change: ChangeStatus) -> None:
    """Prints the line that `cluster status` has for the last change, unless that went well."""
    if change.state == "under_way":
        latest = f" {change.progress[-1]}" if change.progress else ""
        display.say(f"A change is under way ({change.summary}).{latest}", "yellow")
    elif change.error:
        display.say(f"The last change ({change.summary}) failed: {change.error}", "red")
