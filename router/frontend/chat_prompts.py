"""From a chat and its loaded images to a prompt's ids."""

import functools
import logging
from collections.abc import Callable, Mapping

from router.chat.conversation import ChatImage, Conversation
from router.chat.splitter import ExpectedParts
from router.config import ServedModel
from router.errors import ApiError, over_limit
from router.executor import Checkpoint
from router.frontend.chat_format import ChatFormat
from router.frontend.image_tokens import ImageTokens, Prompt
from router.frontend.prompt_limits import PromptLimits
from router.frontend.tokenizer import Tokenizer
from router.images.loader import LoadedImage

log = logging.getLogger(__name__)


class ChatPrompts:
    def __init__(self, served: ServedModel, tokenizer: Tokenizer, limits: PromptLimits) -> None:
        self._served, self._tokenizer, self._limits = served, tokenizer, limits
        self.text_format = ChatFormat(tokenizer.chat_template, served, tokenizer)
        log.info("%s", self.text_format.renderer.summary)
        self._image_tokens = served.vision and ImageTokens(served.vision, tokenizer)

    def format_of(self, chat: Conversation) -> ChatFormat:
        return self._image_format if chat.images else self.text_format

    def within_image_limit(self, chat: Conversation) -> Conversation:
        """Refuses a chat with too many images, unless it lets its oldest turns be left out."""
        served = self._served
        if not served.vision and chat.images:
            name, reason = served.names[0], served.text_only_reason
            message = f"The model `{name}` takes no images, because {reason}."
            raise ApiError(400, message, "messages", "unsupported_parameter")
        while (count := len(chat.images)) > served.max_images:
            if not (shorter := chat.may_drop_turns and chat.without_oldest_turns()):
                limit = f"the {served.max_images} that `limit_mm_per_prompt` allows"
                message = f"The request has {count} images, more than {limit}."
                raise over_limit(400, message, "images", "messages")
            chat = shorter
        return chat

    def encode(
        self,
        chat: Conversation,
        loaded: Mapping[ChatImage, LoadedImage],
        encode_text: Callable[[str], list[int]],
        checkpoint: Checkpoint,
    ) -> tuple[Prompt, ExpectedParts]:
        self._limits.require_renderable(chat)
        text, expected, images = self.format_of(chat).renderer.render(chat, checkpoint)
        if not self._image_tokens:
            return Prompt(encode_text(text)), expected
        return self._image_tokens.encode(text, [loaded[i] for i in images], encode_text), expected

    @functools.cached_property
    def _image_format(self) -> ChatFormat:
        """It is probed for the first image, so that the router starts no later."""
        assert self._served.vision
        template = self._tokenizer.image_template(self._served.vision.placeholder)
        return ChatFormat(template, self._served, self._tokenizer)
