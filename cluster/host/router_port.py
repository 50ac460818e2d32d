"""Keeps two clusters from sharing a router's port.

A cluster's routers share their port through SO_REUSEPORT, which would let another cluster's routers
in as well. A test with `bind` does not show a router that is not listening yet. So each router
also holds a name among Linux's abstract sockets, which says whose port it is. Those names belong to
one network namespace, as ports do, and end with their process.
"""

import contextlib
import ipaddress
import os
import re
import socket
import sys
from pathlib import Path

from engine.protocol.address import Address

_MARK = "kvbaton-router"


def claim_port(address: Address, cluster_id: str) -> socket.socket | None:
    """The claim lasts for as long as the returned socket is open."""
    if sys.platform != "linux":
        return None
    claim = socket.socket(socket.AF_UNIX)
    claim.bind(f"\0{_MARK}/{address.port}/{address.host}/{cluster_id}/{os.getpid()}")
    return claim


def port_owners(address: Address) -> set[str]:
    """Returns the ids of the clusters that have claimed this address, or one that overlaps it."""
    listed = ""
    with contextlib.suppress(OSError):
        listed = Path("/proc/thread-self/net/unix").read_text(errors="replace")
    claims = re.findall(rf"@{_MARK}/{address.port}/([^/]+)/([^/]+)/\d+$", listed, re.MULTILINE)
    return {owner for host, owner in claims if _overlap(host, address.host)}


def _overlap(one: str, other: str) -> bool:
    first, second = ipaddress.ip_address(one), ipaddress.ip_address(other)
    is_wildcard = first.is_unspecified or second.is_unspecified
    return first == second or (is_wildcard and first.version == second.version)
