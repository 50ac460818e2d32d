"""Checks the router's certificate, and finds the URL that it is valid for."""

import datetime

from engine.errors import ConfigError
from engine.protocol.address import Address
from router.config import RouterConfig
from router.tls import Certificate, ServerTls, read_certificate

_RENEWAL_TIME = datetime.timedelta(days=14)


def require_usable_certificate(router: RouterConfig) -> None:
    if router.ssl_certfile:
        require_valid_now(ServerTls(router.ssl_certfile, router.ssl_keyfile).certificate())
    elif router.ssl_keyfile:
        raise ConfigError("router.ssl_keyfile: it needs its certificate. Add router.ssl_certfile")


def require_valid_now(certificate: Certificate) -> None:
    first, last = certificate.valid_from, certificate.valid_until
    if not first <= datetime.datetime.now(datetime.UTC) <= last:
        raise ConfigError(
            f"router.ssl_certfile: it is valid only from {first:%F %R} to {last:%F %R} UTC."
            " Renew it, or set this machine's clock"
        )


def certificate_warnings(router: RouterConfig) -> list[str]:
    if not router.ssl_certfile:
        return []
    certificate, warnings = read_certificate(router.ssl_certfile), []
    if certificate.valid_until - datetime.datetime.now(datetime.UTC) < _RENEWAL_TIME:
        warnings.append(f"router.ssl_certfile: it expires on {certificate.valid_until:%F}")
    if (host := _local_host(router)) not in certificate.names:
        names = ", ".join(certificate.names) or "no name"
        warnings.append(f"router.ssl_certfile: it is for {names}, so clients will refuse {host}")
    return warnings


def router_url(router: RouterConfig) -> str:
    """A client on this machine finds the router there."""
    scheme = "https" if router.ssl_certfile else "http"
    return f"{scheme}://{Address(_local_host(router), router.port)}"


def _local_host(router: RouterConfig) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(router.host, router.host)
    names = read_certificate(router.ssl_certfile).names if router.ssl_certfile else ()
    is_localhost = host in ("127.0.0.1", "::1")
    return "localhost" if is_localhost and host not in names and "localhost" in names else host
