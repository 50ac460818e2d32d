"""The parts of a message's content, as chat completions and responses write them."""

from collections.abc import Sequence

import msgspec

from router.chat.conversation import ChatImage, MessageContent, content_of
from router.errors import ApiError, unsupported

_TEXT_KINDS = ("text", "input_text", "output_text", "refusal")
_IMAGE_KINDS = ("image_url", "input_image")


class ImageUrl(msgspec.Struct, frozen=True, omit_defaults=True):
    url: str
    detail: str | None = None


class ContentPart(msgspec.Struct, frozen=True, omit_defaults=True):
    """It has the fields of every type of part that we read. An image's `detail` has no effect."""

    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    image_url: ImageUrl | str | None = None
    detail: str | None = None
    file_id: str | None = None

    @property
    def url(self) -> str:
        return self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url or ""


def message_content(content: str | Sequence[ContentPart], field: str) -> MessageContent:
    if isinstance(content, str):
        return content
    return content_of(
        [
            _image(part, field) if part.type in _IMAGE_KINDS else part_text(part, field)
            for part in content
        ]
    )


def part_text(part: ContentPart, field: str, kinds: tuple[str, ...] = _TEXT_KINDS) -> str:
    if part.type not in kinds:
        raise unsupported(f"Content of type {part.type[:100]!r}", field)
    return part.text or part.refusal or ""


def _image(part: ContentPart, field: str) -> ChatImage:
    if part.url:
        return ChatImage(part.url)
    if part.file_id:
        raise unsupported("An image's `file_id`", field)
    raise ApiError(400, f"Content of type {part.type!r} needs a URL in `image_url`.", field)
