"""The table of tenants: whose key a request has, and each tenant's weight and limits."""

import hashlib
import hmac
from collections.abc import Iterable

from msgspec.structs import replace

from engine.protocol.messages import DEFAULT_TENANT
from router.config import RouterConfig, TenantConfig, listed_keys

_UNLIMITED = TenantConfig()


def commands_key(config: RouterConfig, secret: str) -> str | None:
    """Returns the key with which commands such as `cluster chat` act as the default tenant.

    If only tenants have keys, it comes from the cluster's secret, so that no tenant pays for them.
    """
    if config.api_key or not (config.tenants and secret):
        return next(reversed(listed_keys(config.api_key)), None)
    return hmac.new(secret.encode(), b"commands", "sha256").hexdigest()


class TenantTable:
    """Its users look a tenant up each time, so `replace` applies to their next decision."""

    def __init__(self, config: RouterConfig | None = None, secret: str = "") -> None:
        self._secret = secret
        self.replace(config or RouterConfig())

    def replace(self, config: RouterConfig) -> None:
        keys = [(name, tenant.api_key) for name, tenant in config.tenants.items()]
        keys.append((DEFAULT_TENANT, config.api_key or commands_key(config, self._secret)))
        # Digests have one length, so a comparison does not even show how long a key is.
        self._digests = [
            (name, _digest(key.encode())) for name, own in keys for key in listed_keys(own) if key
        ]
        self._limits = {DEFAULT_TENANT: _UNLIMITED} | {
            name: replace(tenant, api_key=None) for name, tenant in config.tenants.items()
        }
        self.names = tuple(self._limits)
        self.total_weight = sum(tenant.weight for tenant in self._limits.values())
        self.has_tenants = bool(config.tenants)
        self.needs_key = self.has_tenants or config.api_key is not None

    def identify(self, keys: Iterable[bytes]) -> str | None:
        """Returns the tenant of the first key that has one. Every comparison is always made."""
        if not self.needs_key:
            return DEFAULT_TENANT
        found = [
            name
            for given in map(_digest, keys)
            for name, digest in self._digests
            if hmac.compare_digest(given, digest)
        ]
        return found[0] if found else None

    def limits(self, name: str) -> TenantConfig:
        """A tenant that has been removed may still have requests, which end without limits."""
        return self._limits.get(name, _UNLIMITED)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
