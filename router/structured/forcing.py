"""Decides whether llguidance may force a grammar's fixed text.

Where only one text can follow, llguidance can allow only the tokenizer's own tokens for it, which
keeps a small model from spelling a key letter by letter. But it then writes all of that text out
and tokenizes it for every mask, and repeats and references can make a few bytes into gigabytes.
So text is forced only in a grammar that is still short when those are written out.
"""

import re
from typing import Any

from router.structured.keywords import Schema, referred_to

MAX_FORCED_CHARS = 32 << 10
_REPEATS = ("minItems", "minLength", "minProperties")


def pattern_chars(pattern: str) -> int:
    """Returns a bound on the pattern's fixed text. It stops counting beyond MAX_FORCED_CHARS."""
    chars = len(pattern)
    for count in re.findall(r"\{([^,}]*)", pattern):
        if chars > MAX_FORCED_CHARS or not re.fullmatch("[0-9]{1,9}", count):
            return MAX_FORCED_CHARS + 1
        chars *= max(1, int(count))
    return chars


def schema_chars(schema: Schema) -> int:
    """Returns a bound on the schema's fixed text. It stops counting beyond MAX_FORCED_CHARS."""
    waiting: list[tuple[Any, int]] = [(schema, 1)]
    chars = 0
    while waiting and chars <= MAX_FORCED_CHARS:
        node, times = waiting.pop()
        if isinstance(node, list):
            chars += times * len(node)
            waiting += [(item, times) for item in node]
        elif not isinstance(node, dict):
            chars += times * len(str(node))
        else:
            times *= max([1, *(node[key] for key in _REPEATS if isinstance(node.get(key), int))])
            chars += times * sum(map(len, node))
            waiting += [(value, times) for value in node.values()]
            if isinstance(pattern := node.get("pattern"), str):
                chars += times * pattern_chars(pattern)
            if "$ref" in node:
                waiting.append((target := referred_to(node, schema), times))
                if target is None:
                    return MAX_FORCED_CHARS + 1
            # An inner id changes what the references below it mean.
            if node is not schema and isinstance(node.get("$id", node.get("id")), str):
                return MAX_FORCED_CHARS + 1
    return chars
