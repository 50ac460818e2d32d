"""The bodies and replies of vLLM's /tokenize and /detokenize."""

from typing import Annotated

from msgspec import Meta, Struct

from router.api.openai.chat_body import ChatBody, ChatMessage
from router.api.openai.fields import REFUSED
from router.api.parsing import convert, parse_body
from router.chat.conversation import Conversation
from router.client_json import parse_object
from router.errors import ApiError


class TokenizeBody(Struct, frozen=True):
    """With a `prompt`, or else with `messages` and any other fields of a chat."""

    model: str = ""
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeBody(Struct, frozen=True, kw_only=True):
    model: str = ""
    tokens: Annotated[list[int], Meta(max_length=1 << 20)]


class Detokenized(Struct):
    prompt: str


def parse_tokenize(data: bytes) -> tuple[TokenizeBody, str | Conversation]:
    fields = parse_object(data)
    body = convert(fields, TokenizeBody, {})
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "Give either `prompt` or `messages`.", "prompt")
    if body.prompt is not None:
        return body, body.prompt
    return body, convert(fields, ChatBody, REFUSED).conversation()


def parse_detokenize(data: bytes) -> DetokenizeBody:
    return parse_body(data, DetokenizeBody, {})
