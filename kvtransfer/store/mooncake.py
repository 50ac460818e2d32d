"""Connects to the Mooncake store. Only the KV store's own processes do so, once each."""

import logging
import os
import socket
from typing import Any

import msgspec
import psutil

from engine.protocol.address import Address
from kvtransfer.transports.mooncake_setup import import_mooncake

log = logging.getLogger(__name__)

# The segment server keeps one value under this key, for clients to probe.
HEALTH_KEY = "kvbaton-beacon"
HEALTH_VALUE_BYTES = 8


class StoreError(Exception):
    pass


class StoreSettings(msgspec.Struct, frozen=True):
    master: Address
    host: str  # This process listens here.
    first_port: int
    last_port: int
    size_bytes: int = 0  # This process lends the store this much memory.
    is_private: bool = True  # No other host has to reach this process.


def open_store(settings: StoreSettings) -> Any:
    """This call holds the GIL for as long as the master is silent."""
    own = Address(settings.host, settings.first_port)
    # Mooncake reads these variables when it is imported.
    os.environ["MC_MIN_RPC_PORT"] = str(settings.first_port)
    os.environ["MC_MAX_RPC_PORT"] = str(settings.last_port)
    os.environ["MC_FORCE_TCP"] = os.environ["MC_TCP_ENABLE_CONNECTION_POOL"] = "1"
    if own.is_ipv6:
        os.environ["MC_USE_IPV6"] = "1"
    store = import_mooncake("mooncake.store").MooncakeDistributedStore()
    # Peers ask each other for their metadata, so there is no server for it.
    arguments = str(own), "P2PHANDSHAKE", settings.size_bytes, 0, "tcp", "", str(settings.master)
    if code := store.setup(*arguments):
        raise StoreError(f"Mooncake failed with code {code} as it joined {settings.master}")
    for listener in psutil.Process().net_connections("tcp"):
        if listener.status == psutil.CONN_LISTEN and listener.laddr:
            if not settings.first_port <= (port := listener.laddr.port) <= settings.last_port:
                raise StoreError(f"Mooncake took port {port}, which is not in the plan")
            if settings.is_private:
                _keep_to_loopback(listener.fd, port)
    return store


def _keep_to_loopback(descriptor: int, port: int) -> None:
    """Mooncake binds every interface, whatever it is told. Linux 5.7 lets any user narrow that."""
    with socket.socket(fileno=os.dup(descriptor)) as listener:
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except OSError as error:
            log.warning("port %d stays open on every interface: %s", port, error.strerror)
