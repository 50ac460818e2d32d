"""Takes the tenants' keys from the environment, and finds what is wrong with them."""

import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from engine.errors import ConfigError
from engine.protocol.messages import DEFAULT_TENANT
from router.config import ApiKeys, RouterConfig, listed_keys

API_KEY_VARIABLE = "KVBATON_API_KEY"


def with_keys_from_environment(router: RouterConfig) -> RouterConfig:
    """A key in the file wins over its variable."""
    tenants = {
        name: replace(tenant, api_key=tenant.api_key or _read(_variable(name)))
        for name, tenant in router.tenants.items()
    }
    return replace(router, api_key=router.api_key or _read(API_KEY_VARIABLE), tenants=tenants)


def tenant_problems(router: RouterConfig) -> Iterator[str]:
    """No message quotes a key."""
    owners, names = dict.fromkeys(listed_keys(router.api_key), "router.api_key"), dict[str, str]()
    for name, tenant in router.tenants.items():
        path, keys = f"router.tenants.{name}", listed_keys(tenant.api_key)
        if (other := names.setdefault(_variable(name), name)) != name:
            yield f"{path}: it differs from {other} only in case or punctuation. Rename one"
        elif name == DEFAULT_TENANT:
            if keys:
                yield f"{path}.api_key: this tenant's key is router.api_key. Write it there"
        elif not keys:
            yield f"{path}: it has no key. Add `api_key`, or set {_variable(name)}"
        elif not all(key.isprintable() for key in keys):
            yield f"{path}.api_key: a header cannot hold its line break or control character"
        elif others := {owners.setdefault(key, path) for key in keys} - {path}:
            yield f"{path}: it has the same key as {min(others)}. Give each its own"


def _variable(tenant: str) -> str:
    return f"{API_KEY_VARIABLE}_{re.sub('[.-]', '_', tenant).upper()}"


def _read(variable: str) -> ApiKeys:
    """Several keys stand in brackets, as in the file, because a single key may contain a comma."""
    text = os.environ.get(variable, "").strip()
    if text.startswith("[") and text.endswith("]"):
        keys = tuple(filter(None, (key.strip(" \t\r\n'\"") for key in text[1:-1].split(","))))
        if not keys:
            raise ConfigError(f"{variable}: its list has no key. Write `[KEY, KEY]`, or unset it")
        return keys
    return text or None
