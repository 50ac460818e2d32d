"""Reads vLLM's spellings of `limit_mm_per_prompt`, of which only the count of images is kept.

A cluster file of version 1 may have any value there, so what cannot be used is ignored with a note.
"""

import contextlib
import re
from typing import Any

from cluster.config.yaml_reader import Text, normal_key, parse
from engine.errors import ConfigError
from engine.protocol.messages import MAX_IMAGES

_COUNT = re.compile(r"\s*([0-9]{1,18}|auto)\s*")


def adopt_media_limits(given: Any, where: str, subject: str, notes: list[str]) -> dict[Text, Text]:
    if not isinstance(given := _as_mapping(given, where), dict):
        if given is not None:
            notes.append(f"{subject}: it is ignored, because it is not of the form {{image: 4}}")
        return {}
    limits = {}
    for kind, limit in given.items():
        # Beside the count, vLLM takes the size of the inputs with which it profiles its memory.
        count = limit.get("count") if isinstance(limit, dict) else limit
        name, text = normal_key(kind), "auto" if count is None else str(count).strip()
        if name != "image":
            if text not in ("0", "auto"):
                notes.append(f"{subject}.{name}: it is ignored: only text and images are served")
        elif not _COUNT.fullmatch(text):
            notes.append(f"{subject}.image: it is ignored, because it is not a whole number")
        elif text != "auto" and int(text) > MAX_IMAGES:
            notes.append(f"{subject}.image: it is lowered to {MAX_IMAGES}, which is the most")
            limits[kind] = Text(str(MAX_IMAGES), where)
        else:
            limits[kind] = Text(text, where)
    return limits


def _as_mapping(given: Any, where: str) -> Any:
    """vLLM takes JSON too, and `image=4,video=0` in its older releases."""
    if isinstance(given, str) and "{" in given:
        with contextlib.suppress(ConfigError):
            return parse(str(given), where)
    elif isinstance(given, str) and "=" in given:
        pairs = (item.partition("=") for item in given.split(","))
        return {Text(kind.strip(), where): Text(count, where) for kind, _, count in pairs}
    return given
