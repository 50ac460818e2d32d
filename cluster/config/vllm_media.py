"""Reads vLLM's spellings of `limit_mm_per_prompt`, of which only the count of images is kept."""

from typing import Any

from cluster.config.yaml_reader import Text, normal_key, parse
from engine.errors import ConfigErrors

_OTHER_MEDIA = ("video", "audio")


def adopt_media_limits(given: Any, where: str, subject: str, errors: ConfigErrors) -> Any:
    """vLLM takes JSON too, and `image=4,video=0` in its older releases."""
    if isinstance(given, str) and "{" in given:
        given = parse(str(given), where)
    elif isinstance(given, str) and "=" in given:
        pairs = (item.partition("=") for item in given.split(","))
        given = {Text(kind.strip(), where): Text(count, where) for kind, _, count in pairs}
    if not isinstance(given, dict):
        return given
    limits = {}
    for kind, limit in given.items():
        # Beside the count, vLLM takes the size of the inputs with which it profiles its memory.
        count = limit.get("count") if isinstance(limit, dict) else limit
        if (name := normal_key(kind)) not in _OTHER_MEDIA:
            limits[kind] = count
        elif count is not None and str(count).strip() != "0":
            errors.add(f"{subject}.{name}: only text and images are served. Write 0, or remove it")
    return limits
