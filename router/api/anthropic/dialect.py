"""The dialect of /v1/messages: its reply, its errors, and the route that counts tokens."""

import contextlib
import secrets
import sys
from typing import Any, Literal

import msgspec

from router.api.anthropic.body import REFUSED_IN_MESSAGES, CountTokensBody, MessagesBody
from router.api.dialect import Dialect, ReplyEncoder, named_event
from router.api.parsing import parse_body
from router.chat.parts import Arguments, CallEnd, CallStart, Content, Part, Reasoning
from router.client_json import Json, parse_object
from router.errors import ApiError
from router.executor import Checkpoint
from router.frontend.generation import Generation
from router.frontend.image_step import AfterImages, after_images
from router.frontend.models import Models
from router.frontend.output_processor import OutputDelta

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Each type of block has a type of delta, and a field for that delta's text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_AFTER_TEXT = b"}}\n\n"
_SIGNATURE = "unsigned"  # Some clients drop a thinking block whose signature is empty.


class MessageReply(msgspec.Struct, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[Json] = []
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: dict[str, int] = {}


class TokenCount(msgspec.Struct):
    input_tokens: int


class MessageErrorDetails(msgspec.Struct):
    type: str
    message: str


class MessageError(msgspec.Struct):
    error: MessageErrorDetails
    type: Literal["error"] = "error"


class MessagesEncoder(ReplyEncoder):
    def __init__(self, body: MessagesBody, generation: Generation) -> None:
        self._generation, self._is_stream = generation, body.stream
        self._reply = MessageReply(
            id=f"msg_{generation.request_id}", model=generation.prepared.model
        )
        self._block: Json | None = None  # This block is open. Unstreamed, `_texts` has its text.
        self._texts: list[str] = []
        self._index = 0
        self._before_text = b""
        self._events: list[bytes] = []

    def add(self, delta: OutputDelta) -> int:
        self.stream_delta(delta)
        return sys.getsizeof(delta.text)

    def whole(self) -> list[bytes]:
        self.stream_end(None)
        return [msgspec.json.encode(self._reply)]

    def stream_start(self) -> bytes:
        self._reply.usage = self._usage() | {"output_tokens": 0}
        self._emit("message_start", message=self._reply)
        return self._drain()

    def stream_delta(self, delta: OutputDelta) -> list[bytes]:
        for part in delta.as_parts():
            self._take(part)
        if delta.finish_reason == "stop" and delta.stop_string:
            self._reply.stop_reason, self._reply.stop_sequence = "stop_sequence", delta.stop_string
        elif delta.finish_reason:
            self._reply.stop_reason = _STOP_REASONS[delta.finish_reason]
        return [events] if (events := self._drain()) else []

    def stream_end(self, error: ApiError | None) -> bytes:
        if error:
            self._emit("error", error=message_error(error).error)
            return self._drain()
        if not (self._block or self._index):
            self._open({"type": "text", "text": ""})  # Clients read the first block unchecked.
        self._close()
        reply = self._reply
        reply.usage = self._usage()
        ending = {"stop_reason": reply.stop_reason, "stop_sequence": reply.stop_sequence}
        self._emit("message_delta", delta=ending, usage=reply.usage)
        self._emit("message_stop")
        return self._drain()

    def _take(self, part: Part) -> None:
        kind = self._block and self._block["type"]
        match part:
            case Content(text) if text:
                if kind != "text":
                    self._open({"type": "text", "text": ""})
                self._add(text)
            case Reasoning(text) if text:
                if kind != "thinking":
                    self._open({"type": "thinking", "thinking": "", "signature": ""})
                self._add(text)
            case CallStart(name):
                call_id = f"toolu_{secrets.token_hex(12)}"
                self._open({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case Arguments(text):
                self._add(text)
            case CallEnd():
                self._close()

    def _open(self, block: Json) -> None:
        self._close()
        self._block = block
        # A block's deltas differ only in their text, so the rest is encoded once.
        kind, field = _DELTAS[block["type"]]
        empty = {"index": self._index, "delta": {"type": kind, field: ""}}
        event = named_event("content_block_delta", empty)
        self._before_text = event.removesuffix(b'""' + _AFTER_TEXT)
        self._emit("content_block_start", index=self._index, content_block=block)

    def _add(self, text: str) -> None:
        if self._is_stream:
            self._events.append(self._before_text + msgspec.json.encode(text) + _AFTER_TEXT)
        else:
            self._texts.append(text)

    def _close(self) -> None:
        if not (block := self._block):
            return
        text, self._block, self._texts = "".join(self._texts), None, []
        if block["type"] == "tool_use":
            with contextlib.suppress(ApiError):  # The arguments were cut off, or are no object.
                block["input"] = parse_object(text.encode())
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            self._emit("content_block_delta", index=self._index, delta=signed)
        self._emit("content_block_stop", index=self._index)
        self._reply.content.append(block)
        self._index += 1

    def _usage(self) -> dict[str, int]:
        """Unlike OpenAI's, these input tokens leave out the cached ones."""
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._is_stream:
            self._events.append(named_event(kind, fields))

    def _drain(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def message_error(error: ApiError) -> MessageError:
    text = str(error.renamed({"stop": "stop_sequences"}))
    if error.code == "context_length_exceeded":  # On these words, Claude Code compacts its history.
        text = f"prompt is too long: {text}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return MessageError(MessageErrorDetails(kind, text))


def count_tokens(
    models: Models, data: bytes, checkpoint: Checkpoint
) -> TokenCount | AfterImages[TokenCount]:
    body = parse_body(data, CountTokensBody, REFUSED_IN_MESSAGES)
    processor, chat = models.choose(body.served_model), body.conversation()
    return after_images(
        processor.wanted_images(chat),
        lambda images, check: TokenCount(len(processor.tokenize(chat, False, check, images))),
        checkpoint,
    )


MESSAGES = Dialect(
    body_type=MessagesBody,
    refused=REFUSED_IN_MESSAGES,
    to_request=MessagesBody.to_request,
    encoder=MessagesEncoder,
    operation_id="message",
    summary="Answer a chat, as Anthropic's API does.",
    reply_type=MessageReply,
    example={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16},
)
