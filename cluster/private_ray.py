"""Starting a Ray that belongs to one cluster and talks to nothing but loopback."""

import logging
import os
import secrets
import site
from collections.abc import Sequence
from pathlib import Path

from cluster.cards import VISIBLE_VARIABLE, Card

_OBJECT_STORE_BYTES = 80 << 20  # About Ray's least. Tokens and KV never pass through it.


def start_private_ray(
    state_folder: Path, ray_folder: str, actors: int, cards: Sequence[Card]
) -> None:
    """Ray reads its environment on import, so this must come before anything imports it."""
    home = state_folder / "ray-home"
    home.mkdir(exist_ok=True)
    # Without this file in HOME, Ray's head asks cloud metadata addresses where it runs,
    # even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / "auth_token").write_text(secrets.token_hex(32))
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]  # They were meant for some other Ray.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # It would follow HOME.
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        # Binds to loopback, instead of finding an address by routing to a public one.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN_PATH=str(home / "auth_token"),
        # The memory plan has been checked. Ray's monitor would kill workers for others' use.
        RAY_memory_monitor_refresh_ms="0",
        RAY_worker_niceness="0",  # By default, Ray's actors yield to every other process.
    )
    if cards:  # Ray hands out the entries of this list.
        os.environ[VISIBLE_VARIABLE] = ",".join(card.id for card in cards)
    import ray

    ray.init(
        address="local",
        num_cpus=actors,  # Ray starts this many processes ahead. The core plan does the pinning.
        num_gpus=len(cards),
        resources={"TPU": 0},  # Ray would ask a metadata address about any TPU that it found.
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.WARNING,
        _temp_dir=ray_folder,
    )
