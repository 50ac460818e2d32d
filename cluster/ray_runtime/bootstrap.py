"""Starting or joining a Ray, so that it talks to nothing but the cluster's own addresses.

Ray reads its environment on import, so these functions must be called before anything imports it.
"""

import ipaddress
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cluster.config import values
from cluster.config.schema import RayConfig
from cluster.host.gpu_probe import VISIBLE_VARIABLE, Gpu
from cluster.host.process_setup import USERS_HOME_VARIABLE
from cluster.ray_runtime.fork_server import start_fork_server, use_own_setup_script
from cluster.ray_runtime.ray_logs import ROTATION, folder_for_ray
from engine.errors import ConfigError
from engine.protocol.address import Address

TOKEN_VARIABLE = "KVBATON_JOIN_TOKEN"
OBJECT_STORE_BYTES = 80 << 20  # This is about Ray's least. Tokens and KV never pass through it.
NO_TPU = {"TPU": 0.0}  # Ray would ask a metadata address about any TPU that it found.


def token_path(state_folder: Path) -> Path:
    return state_folder / "ray-home" / "auth_token"


def isolate(state_folder: Path, token: str | None, gpus: Sequence[Gpu]) -> None:
    """Sets this process's environment. With no `token`, the user's Ray credentials are kept."""
    home, users_home = token_path(state_folder).parent, Path.home()
    home.mkdir(mode=0o700, exist_ok=True)
    # Without this file in HOME, Ray's head asks cloud metadata addresses where it runs,
    # even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    if token is None:
        if (users_token := users_home / ".ray/auth_token").is_file():
            os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(users_token))
    else:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            del os.environ[name]  # They were meant for some other Ray.
        token_path(state_folder).touch(0o600)
        token_path(state_folder).write_text(token)
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token_path(state_folder)))
        os.environ.update(ROTATION)
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # It would follow HOME.
    os.environ[USERS_HOME_VARIABLE] = str(users_home)
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        # Unless it is given an address, Ray then binds to loopback, instead of finding one by
        # routing to a public address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Under `uv run`, Ray would upload the working folder, which holds the key and the token.
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        # The memory plan has been checked. Ray's monitor would kill workers for others' use.
        RAY_memory_monitor_refresh_ms="0",
        RAY_worker_niceness="0",  # By default, Ray's actors yield to every other process.
    )
    if gpus:  # Ray hands out the entries of this list.
        os.environ[VISIBLE_VARIABLE] = ",".join(gpu.id for gpu in gpus)


def start_private_ray(
    state_folder: Path, ray_folder: str, config: RayConfig, actors: int, gpus: Sequence[Gpu]
) -> None:
    token = config.host and os.environ.get(TOKEN_VARIABLE, "").strip()
    isolate(state_folder, token or secrets.token_hex(32), gpus)
    if config.host:
        os.environ["RAY_GCS_SERVER_PORT"] = str(config.port)
    start_fork_server(ray_folder, gpus)
    import ray

    use_own_setup_script()
    _skip_unused_processes()
    ray.init(
        address="local",
        num_cpus=actors,  # Without a fork server, Ray starts this many processes ahead.
        num_gpus=len(gpus),
        resources=config.resources | NO_TPU,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.WARNING,
        _temp_dir=folder_for_ray(ray_folder),
        _node_ip_address=config.host,
    )


def _skip_unused_processes() -> None:
    """`ray.init` has no switches for these three, which take about 2 s of CPU time to start.

    They are the autoscaler, the forwarder of actors' output, and the dashboard's server.
    """
    from ray._private.node import Node

    for start in ("start_monitor", "start_log_monitor", "start_api_server"):
        setattr(Node, start, lambda *_, **__: None)


def attach_to_ray(state_folder: Path, address: Address) -> None:
    if address.host == "auto":
        address = _find_ray()
    own: str | None = own_address_towards(address, "ray.address")
    if ipaddress.ip_address(str(own)).is_loopback:
        own = None  # Its node may have another address, which Ray then looks up in its head.
    isolate(state_folder, None, ())
    import ray

    try:
        ray.init(
            str(address), log_to_driver=False, logging_level=logging.WARNING, _node_ip_address=own
        )
    except Exception as error:  # Ray raises many types.
        raise ConfigError(
            f"ray.address: cannot attach to {address} ({' '.join(str(error).split())[:300]})."
            " Run `cluster up` on one of that Ray's nodes, with its RAY_AUTH variables"
        ) from error


def _find_ray() -> Address:
    """Reads the head's address from where `ray start` leaves it."""
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    try:
        return values.address(
            os.environ.get("RAY_ADDRESS")
            or Path(folder, "ray/ray_current_cluster").read_text().strip()
        )
    except (OSError, values.BadValue):
        raise ConfigError(
            "ray.address: `auto` finds no Ray, in RAY_ADDRESS or on this host. Write HOST:PORT"
        ) from None


def own_address_towards(address: Address, key: str) -> str:
    """Returns this host's address as the peer at `address` sees it."""
    try:
        with socket.create_connection((address.host, address.port), timeout=5) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise ConfigError(
            f"{key}: nothing answers at {address} ({error.strerror or error}). Give the address"
            " and port of a running Ray's head"
        ) from error
