"""Carries a chat's images through the steps that join and rewrite its messages as plain text.

Each mark is half of a surrogate pair. No text that was parsed from JSON or UTF-8 has one, so a
client cannot write a mark.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from router.chat.conversation import ChatImage, MessageContent
from router.client_json import Json

PLACEHOLDER = "\ud800"  # A template is made to write this in place of the model's placeholder.
_IMAGE = "\ud801"  # An image's number stands between two of these.
_BREAK = "\ud802"  # It stands between two parts of text.
_NUMBERED = re.compile(f"{_IMAGE}([0-9]+){_IMAGE}")


def image_mark(number: int) -> str:
    return f"{_IMAGE}{number}{_IMAGE}"


def marked_text(content: MessageContent, numbers: Iterator[int]) -> str:
    """Each image takes the next of the numbers."""
    if isinstance(content, str):
        return content
    runs = itertools.groupby(content, lambda part: isinstance(part, ChatImage))
    return "".join(
        "".join(image_mark(next(numbers)) for _ in run) if is_image else _BREAK.join(map(str, run))
        for is_image, run in runs
    )


def image_numbers(text: str) -> list[int]:
    return [int(number) for number in _NUMBERED.findall(text)]


def without_images(text: str, instead: str) -> str:
    return _NUMBERED.sub(instead, text).replace(_BREAK, "\n")


def template_content(content: Any, needs_list: bool) -> Any:
    """Returns a message's content as a template takes it: a list, if it has an image."""
    if isinstance(content, list):
        return [
            part
            for block in content
            for part in (_parts(block["text"]) if _IMAGE in block.get("text", "") else [block])
        ]
    return _parts(content) if needs_list or _IMAGE in content else content


def _parts(text: str) -> list[Json]:
    parts: list[Json] = []
    for index, between in enumerate(text.split(_IMAGE)):
        if index % 2:
            parts.append({"type": "image"})
        else:
            parts += map(_text_part, filter(None, between.split(_BREAK)))
    return parts or [_text_part("")]


def _text_part(text: str) -> Json:
    """Pixtral's first template looks for the text under `content`."""
    return {"type": "text", "text": text, "content": text}
