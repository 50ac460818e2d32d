"""`cluster join`: adds this host to a cluster's Ray, until the cluster ends or it leaves."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from cluster.cli import display
from cluster.cli.terminal import outlive_terminal
from cluster.config import values
from cluster.config.files import read_text
from cluster.ray_runtime.bootstrap import TOKEN_VARIABLE, own_address_towards
from cluster.ray_runtime.joined_node import JoinSettings
from cluster.supervisor.launch import Launch, interruptible
from engine.errors import ConfigError

T = TypeVar("T")


def run_join(
    address: str, token_file: Path | None, host: str | None, resources: Sequence[str], detach: bool
) -> None:
    head = _read("ADDRESS", values.address, address)
    amounts = _read_resources(resources)
    token = (read_text(token_file) if token_file else os.environ.get(TOKEN_VARIABLE, "")).strip()
    if not token:
        raise ConfigError(
            f"joining needs the cluster's token. Give --token-file, or set {TOKEN_VARIABLE}"
        )
    own = own_address_towards(head, "ADDRESS")
    own = _read("--host", values.own_host, host) if host else own
    settings = JoinSettings(head, own, token, amounts)
    name = "join-" + re.sub(r"[^A-Za-z0-9.]+", "-", str(head)).strip("-")[-59:]
    outlive_terminal()
    launch = Launch(name, "cluster.ray_runtime.joined_node", settings, url=str(head), is_node=True)
    with interruptible(launch):
        if launch.follow(lambda state: state.phase == "ready", 0.05):
            display.say(f"{settings.host} has joined {head}.", "bold green")
            if detach:
                display.say(f"It leaves with that cluster, or with `cluster down {name}`.")
                return launch.detach()
            display.say("Ctrl-C leaves.")
            try:
                launch.follow(lambda state: False, 0.25)
            except KeyboardInterrupt:
                display.say()
    launch.stop(drain=False)
    display.say(f"{settings.host} has left.")


def _read_resources(options: Sequence[str]) -> dict[str, float]:
    amounts = {}
    for pair in ",".join(options).split(",") if options else ():
        name, equals, amount = pair.partition("=")
        name = _read("--resources", values.resource_name, name.strip())
        amounts[name] = _read(
            f"--resources {name}", values.amount, amount.strip() if equals else "1"
        )
    return amounts


def _read(option: str, read: Callable[[str], T], value: str) -> T:
    try:
        return read(value)
    except values.BadValue as error:
        raise ConfigError(f"{option}: expected {error}, but found {value!r}") from None
