"""Refuses a prompt that cannot fit before rendering or tokenizing it has cost much.

The tokenizer takes about 100 bytes of memory for each byte of text and 200 for each token, and
cannot be interrupted.
"""

import itertools

import msgspec

from router.chat.conversation import Conversation
from router.client_json import measure
from router.errors import over_limit, too_long
from router.executor import Checkpoint
from router.frontend.tokenizer import Tokenizer

MAX_REQUEST_TOKENS = 1 << 22  # This limits all of a request's prompts together, and their echoes.
MAX_COUNTED_TOKENS = 1 << 20  # /tokenize also counts what is too long for the model.
MAX_TEXT_BYTES = 3 << 20  # A long context raises this limit.
MAX_CHAT_VALUES = 1 << 17  # A long context raises this limit too.
_TEXT_BYTES_PER_TOKEN = 16  # Prose has about 4, and deeply indented code about 6.

_PIECE_CHARACTERS = 16 << 10
_MAX_UNCOUNTED_BYTES = 640 << 10
_EXTRA_TOKENS_PER_CUT = 128  # A cut may split a special token into its characters.


class PromptLimits:
    def __init__(self, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._tokenizer, self._max_model_len = tokenizer, max_model_len

    def require_renderable(self, chat: Conversation) -> None:
        if len(chat.messages) > (limit := self._max_model_len):
            raise too_long(limit, f"your chat has {len(chat.messages)} messages", "messages")
        # A template writes each of these values, and may indent it by hundreds of spaces.
        calls = itertools.chain.from_iterable(message.tool_calls for message in chat.messages)
        parts = [(chat.tools, chat.template_kwargs), *(call.arguments for call in calls)]
        left = most = max(MAX_CHAT_VALUES, limit)
        for part in parts:
            data = part.encode() if isinstance(part, str) else msgspec.json.encode(part)
            if (left := left - measure(data).values) < 0:
                message = f"The tools and calls have more than {most:,} JSON values."
                raise over_limit(400, message, "tool_values", "messages")

    def encode(
        self, text: str, add_special_tokens: bool, field: str, checkpoint: Checkpoint
    ) -> list[int]:
        """The result may still be a little too long for the context."""
        limit = self._max_model_len
        if self._is_surely_longer(text, limit, field, checkpoint):
            raise too_long(limit, f"your prompt has {len(text)} characters", field)
        return self._tokenizer.encode(text, add_special_tokens)

    def encode_any(
        self, text: str, add_special_tokens: bool, field: str, checkpoint: Checkpoint
    ) -> list[int]:
        """The text need not fit in the context."""
        limit = max(MAX_COUNTED_TOKENS, self._max_model_len)
        if self._is_surely_longer(text, limit, field, checkpoint):
            raise too_long(self._max_model_len, f"your text has over {limit:,} tokens", field)
        return self._tokenizer.encode(text, add_special_tokens)

    def _is_surely_longer(self, text: str, tokens: int, field: str, checkpoint: Checkpoint) -> bool:
        """Counts a long text's tokens in pieces, and stops as soon as there are too many."""
        checkpoint()
        if len(text) > tokens * self._tokenizer.longest_token:
            return True
        self._require_short(text, field)
        if len(text.encode()) <= max(min(6 * tokens, _MAX_UNCOUNTED_BYTES), _PIECE_CHARACTERS):
            return False
        for start in range(0, len(text), _PIECE_CHARACTERS):
            count = len(self._tokenizer.encode(text[start : start + _PIECE_CHARACTERS], False))
            if (tokens := tokens - count + _EXTRA_TOKENS_PER_CUT) < 0:
                return True
            checkpoint()
        return False

    def _require_short(self, text: str, field: str) -> None:
        most = max(MAX_TEXT_BYTES, _TEXT_BYTES_PER_TOKEN * self._max_model_len)
        if len(text) > most or len(text.encode()) > most:
            detail = f"your prompt is longer than the {most:,} bytes of text that are tokenized"
            raise too_long(self._max_model_len, detail, field)


def require_few_tokens(tokens: int, field: str) -> None:
    if tokens > MAX_REQUEST_TOKENS:
        what = "reply would echo" if field == "echo" else "prompts have"
        message = f"The {what} more than {MAX_REQUEST_TOKENS} tokens. Send fewer prompts at once."
        raise over_limit(400, message, "request_tokens", field)
