"""Starting or joining a Ray, so that it talks to nothing but the cluster's own addresses.

Ray reads its environment on import, so these functions must be called before anything imports it.
"""

import contextlib
import ipaddress
import logging
import os
import secrets
import shutil
import site
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
import psutil

from cluster.config import values
from cluster.config.schema import RayConfig
from cluster.host.gpu_probe import VISIBLE_VARIABLE, Gpu
from cluster.host.process_setup import USERS_HOME_VARIABLE
from cluster.host.processes import ProcessId
from cluster.ray_runtime.fork_server import (
    find_fork_server,
    start_fork_server,
    use_own_setup_script,
)
from cluster.ray_runtime.presence import PORT_LABEL
from cluster.ray_runtime.ray_logs import ROTATION, folder_for_ray
from engine.errors import ConfigError
from engine.protocol.address import Address

TOKEN_VARIABLE = "KVBATON_JOIN_TOKEN"
OBJECT_STORE_BYTES = 80 << 20  # This is about Ray's least. Tokens and KV never pass through it.
NO_TPU = {"TPU": 0.0}  # Ray would ask a metadata address about any TPU that it found.


class PrivateRay(msgspec.Struct, frozen=True):
    address: str
    servers: dict[str, ProcessId]  # It cannot do without these. The keys are their programs.

    def loss(self) -> str | None:
        """Returns which of its servers has died, if one has."""
        dead = ((name, each) for name, each in self.servers.items() if not each.find())
        return next((f"Ray's {name} (pid {each.pid}) died" for name, each in dead), None)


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
        if token_path(state_folder).read_text() != token:  # A running Ray may be reading it.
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


def choose_token(config: RayConfig) -> str:
    return (config.host and os.environ.get(TOKEN_VARIABLE, "").strip()) or secrets.token_hex(32)


def start_private_ray(
    ray_folder: str,
    config: RayConfig,
    namespace: str,
    actors: int,
    gpus: Sequence[Gpu],
    presence_port: int | None,
) -> PrivateRay:
    """Call `isolate` first. The Ray outlives this process."""
    if config.host:
        os.environ["RAY_GCS_SERVER_PORT"] = str(config.port)
    shutil.rmtree(folder_for_ray(ray_folder), ignore_errors=True)  # An earlier Ray has left it.
    start_fork_server(ray_folder, gpus)
    import ray

    use_own_setup_script()
    _skip_unused_processes()
    _outlive_this_process()
    ray.init(
        address="local",
        namespace=namespace,
        labels={PORT_LABEL: str(presence_port)} if presence_port else None,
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
    servers = {}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() in ("gcs_server", "raylet"):
                servers[child.name()] = ProcessId.of(child)
    return PrivateRay(str(ray.get_runtime_context().gcs_address), servers)


def attach_to_private_ray(
    private: PrivateRay, ray_folder: str, config: RayConfig, namespace: str
) -> None:
    """Call `isolate` first."""
    find_fork_server(ray_folder)
    _connect(private.address, config.host, namespace)


def _outlive_this_process() -> None:
    """`ray.init` has the kernel end its processes with their parent, or else a reaper process."""
    from ray._private import node, utils

    utils.detect_fate_sharing_support = lambda: False
    setattr(node.Node, "start_reaper_process", lambda _: None)  # noqa: B010


def _skip_unused_processes() -> None:
    """`ray.init` has no switches for these three, which take about 2 s of CPU time to start.

    They are the autoscaler, the forwarder of actors' output, and the dashboard's server.
    """
    from ray._private.node import Node

    for start in ("start_monitor", "start_log_monitor", "start_api_server"):
        setattr(Node, start, lambda *_, **__: None)


def attach_to_ray(state_folder: Path, address: Address, namespace: str) -> None:
    own: str | None = own_address_towards(address, "ray.address")
    if ipaddress.ip_address(str(own)).is_loopback:
        own = None  # Its node may have another address, which Ray then looks up in its head.
    isolate(state_folder, None, ())
    _connect(str(address), own, namespace)


def _connect(address: str, own_address: str | None, namespace: str) -> None:
    import ray

    try:
        ray.init(
            address,
            namespace=namespace,
            log_to_driver=False,
            logging_level=logging.WARNING,
            _node_ip_address=own_address,
        )
    except Exception as error:  # Ray raises many types.
        raise ConfigError(
            f"ray.address: cannot attach to {address} ({' '.join(str(error).split())[:300]})."
            " Run `cluster up` on one of that Ray's nodes, with its RAY_AUTH variables"
        ) from error


def find_ray(address: Address) -> Address:
    """For `auto`, it reads the head's address from where `ray start` leaves it."""
    if address.host != "auto":
        return address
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
