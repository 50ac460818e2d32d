"""An answer's pieces in OpenAI's shapes, whole or as stream chunks."""

import time
from collections.abc import Iterator
from typing import Any

from router.answer import Piece
from router.api.schema import ChatBody, CompletionBody


class ReplyFormat:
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

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        last, text = pieces[-1], "".join(piece.text for piece in pieces)
        content = (
            {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        )
        reply = self._reply(content, pieces, is_first=True)
        return reply | {"usage": _usage(last)}

    def chunks(self, piece: Piece) -> Iterator[dict[str, Any]]:
        """A chunk for every token, even one without text, so that clients can time them."""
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
