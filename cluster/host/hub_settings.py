"""The settings for the Hugging Face Hub that the head passes on to the other hosts."""

import contextlib
import os

# Folders and proxies are not among these, because they differ from host to host.
_VARIABLES = (
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "TRANSFORMERS_OFFLINE",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN",
    "HF_HUB_DISABLE_XET",
    "HF_XET_HIGH_PERFORMANCE",
    "HF_HUB_DISABLE_TELEMETRY",
    "DO_NOT_TRACK",
)
_DEFAULT_ENDPOINT = "https://huggingface.co"


def read_hub_settings() -> dict[str, str]:
    """The token may also be the one that `hf auth login` has saved."""
    import huggingface_hub  # It reads the variables on import, so an agent must not have it yet.

    settings = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    with contextlib.suppress(Exception):  # Without a token, the download says what it lacks.
        if token := huggingface_hub.get_token():
            settings["HF_TOKEN"] = token
    return settings


def apply_hub_settings(settings: dict[str, str]) -> None:
    """This host's own variables win. If they name another hub, that one never gets the token."""
    heads_hub = settings.get("HF_ENDPOINT", _DEFAULT_ENDPOINT)
    is_same_hub = (os.environ.get("HF_ENDPOINT") or heads_hub).rstrip("/") == heads_hub.rstrip("/")
    for name, value in settings.items():
        if not os.environ.get(name) and (is_same_hub or name != "HF_TOKEN"):
            os.environ[name] = value
