"""What a chat template does with images, found by rendering sample chats."""

import itertools

from router.chat.image_marks import PLACEHOLDER, image_mark, image_numbers, without_images
from router.chat.templates.template import ChatTemplate, TemplateMessage
from router.errors import ApiError

_MOVED = "(The image follows.)"


def shows_images(template: ChatTemplate) -> bool:
    return PLACEHOLDER in template.sample([{"role": "user", "content": image_mark(0)}])


def with_results_images_after(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Many templates take only text as a tool's result. Its images then come as the user's."""
    moved: list[TemplateMessage] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        numbers: list[int] = []
        for message in run:
            if role == "tool" and (own := image_numbers(message["content"])):
                numbers += own
                message = message | {"content": without_images(message["content"], _MOVED)}
            moved.append(message)
        if numbers:
            moved.append({"role": "user", "content": "".join(map(image_mark, numbers))})
    return moved


def require_all_shown(text: str, images: int) -> None:
    if (shown := text.count(PLACEHOLDER)) != images:
        raise ApiError(
            400,
            f"The chat has {images} images, but the model's chat template shows {shown}. Some"
            " templates take images only in the user's messages, and others take none.",
            "messages",
            "image_not_rendered",
        )
