"""An answer's pieces in OpenAI's shapes, whole or as a stream's events."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec

from router.answer import Piece
from router.api.schema import ChatBody, CompletionBody

_TEXT_MARK = "<text>"


def event(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


class ReplyFormat:
    __slots__ = ("_around_text", "_body", "_head", "_is_chat")

    def __init__(self, request_id: str, model: str, body: ChatBody | CompletionBody) -> None:
        self._body = body
        self._is_chat = isinstance(body, ChatBody)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{request_id}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        # Between the first and the last, chunks differ only in their text, unless asked for more.
        self._around_text: tuple[bytes, bytes] | None = None
        if body.stream and not (
            body.return_token_ids or body.stream_options.continuous_usage_stats
        ):
            [chunk] = self._chunks(Piece(0, _TEXT_MARK, None, (), 2, 0))
            before, _, after = event(chunk).rpartition(msgspec.json.encode(_TEXT_MARK))
            self._around_text = before, after

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        last, text = pieces[-1], "".join(piece.text for piece in pieces)
        content = (
            {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        )
        reply = self._reply(content, pieces, is_first=True)
        return reply | {"usage": _usage(last)}

    def events(self, piece: Piece) -> bytes:
        """An event for every token, even one without text, so that clients can time them."""
        if self._around_text and piece.completion_tokens > 1 and not piece.finish_reason:
            return msgspec.json.encode(piece.text).join(self._around_text)
        return b"".join(map(event, self._chunks(piece)))

    def _chunks(self, piece: Piece) -> Iterator[dict[str, Any]]:
        is_first, options = piece.completion_tokens == 1, self._body.stream_options
        role = {"role": "assistant"} if is_first else {}
        content = (
            {"delta": role | {"content": piece.text}} if self._is_chat else {"text": piece.text}
        )
        chunk = self._reply(content, [piece], is_first)
        if options.include_usage:
            chunk["usage"] = _usage(piece) if options.continuous_usage_stats else None
        yield chunk
        if options.include_usage and piece.finish_reason:
            yield self._head | {"choices": [], "usage": _usage(piece)}

    def _reply(
        self, content: dict[str, Any], pieces: list[Piece], is_first: bool
    ) -> dict[str, Any]:
        last = pieces[-1]
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": last.finish_reason}
        reply = self._head | {"choices": [choice]}
        if self._body.return_token_ids:
            choice["token_ids"] = [piece.token_id for piece in pieces]
            if is_first:  # Where vLLM puts them.
                (reply if self._is_chat else choice)["prompt_token_ids"] = last.prompt_ids
        return reply


def _usage(piece: Piece) -> dict[str, Any]:
    return {
        "prompt_tokens": len(piece.prompt_ids),
        "completion_tokens": piece.completion_tokens,
        "total_tokens": len(piece.prompt_ids) + piece.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": piece.cached_tokens},
    }
