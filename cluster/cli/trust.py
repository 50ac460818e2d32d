"""How clients on the router's own host come to trust its certificate."""

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from cluster.supervisor.state import State
from router.tls import read_certificate

if TYPE_CHECKING:
    import aiohttp


def pinned(certfile: str | None) -> "aiohttp.Fingerprint | bool":
    """Returns aiohttp's `ssl` argument, which accepts just this certificate whoever signed it.

    Without a file, the usual checks apply.
    """
    import aiohttp  # It would slow the start of the commands that send no request.

    return aiohttp.Fingerprint(read_certificate(certfile).sha256) if certfile else True


def curl_target(state: State, path: str) -> list[str]:
    """Returns the arguments with which curl reaches the router, and accepts its certificate."""
    arguments, url = ["-g"] if "[" in state.url else [], state.url
    if state.ssl_certfile:
        certificate, parts = read_certificate(state.ssl_certfile), urlsplit(url)
        if certificate.is_self_signed:
            arguments += ["--cacert", state.ssl_certfile]
        if certificate.names and parts.hostname not in certificate.names:
            name = certificate.names[0].replace("*", "any")
            url = f"https://{f'[{name}]' if ':' in name else name}:{parts.port}"
            arguments += ["--connect-to", f"::{parts.netloc}"]
    return [*arguments, url + path]
