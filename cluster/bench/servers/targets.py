"""Finds the servers that the command line names, and the key and proxy for each one."""

import ipaddress
import re
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from cluster.cli.display import printable
from cluster.supervisor.state import State
from engine.errors import ConfigError


@dataclass(frozen=True)
class Target:
    label: str
    url: str  # The URL does not end in /v1.
    api_key: str | None = field(default=None, repr=False)
    proxy: str | None = field(default=None, repr=False)
    certfile: str | None = None  # If it is set, the server must have just this certificate.


def find_targets(
    arguments: Sequence[str], api_key: str | None, running: Callable[[str | None], State]
) -> list[Target]:
    if api_key and not api_key.isprintable():
        raise ConfigError("--api-key holds a line break or another control character")
    targets = [_target(argument, api_key, running) for argument in arguments]
    for index, target in enumerate(targets):
        for earlier in targets[:index]:
            if earlier.url == target.url:
                raise ConfigError(
                    f"{target.url} is named twice. Its second turn would hit the first one's cache"
                )
            if earlier.label == target.label:
                raise ConfigError(f"two servers are called {target.label}. Write LABEL=URL")
    return targets or [cluster_target("", running(None))]


def _target(argument: str, api_key: str | None, running: Callable[[str | None], State]) -> Target:
    labelled = re.fullmatch(r"((?:(?!://).)*)=(.*)", argument.strip(), re.DOTALL)
    label, place = labelled.groups() if labelled else ("", argument.strip())
    label = " ".join(printable(label).encode(errors="replace").decode().split())
    if not re.search("[:/]", place):
        return cluster_target(label, running(place))
    try:
        parts = urlsplit(place if "://" in place else f"http://{place}")
        valid = parts.scheme in ("http", "https") and parts.port != 0 and place.isprintable()
    except ValueError:
        valid = False
    if "@" in place or "?" in place:  # Either may hold a secret, so the URL is not repeated.
        raise ConfigError("a server's URL may hold no user, password or query. Use --api-key")
    if not valid or not parts.hostname:
        raise ConfigError(f"{place!r} is not a URL such as http://127.0.0.1:8000")
    path = re.sub(r"/v1(/models|/completions|/chat/completions)?$", "", parts.path.rstrip("/"))
    url = f"{parts.scheme}://{parts.netloc}{path}"
    return Target(label or parts.netloc, url, api_key, _proxy(parts.scheme, parts.hostname))


def cluster_target(label: str, state: State) -> Target:
    return Target(label or state.name, state.url, state.api_key, certfile=state.ssl_certfile)


def _proxy(scheme: str, host: str) -> str | None:
    try:
        address = ipaddress.ip_address(host)
        local = address.is_loopback or address.is_unspecified
    except ValueError:
        local = host.rstrip(".").rpartition(".")[2] == "localhost"
    proxy = urllib.request.getproxies().get(scheme)
    if local or not proxy or urllib.request.proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
