"""The table of API dialects. To add one, write a Dialect and give it a row."""

from typing import Any

from router.api.anthropic.dialect import MESSAGES, MessageError, message_error
from router.api.dialect import Dialect
from router.api.openai.chat import CHAT
from router.api.openai.completions import COMPLETIONS
from router.api.openai.errors import Error, error_body
from router.api.responses.dialect import Responses
from router.api.responses.encoder import responses_error
from router.errors import ApiError


def dialects(responses: Responses) -> dict[str, Dialect[Any]]:
    return {
        "/v1/completions": COMPLETIONS,
        "/v1/chat/completions": CHAT,
        "/v1/responses": responses.dialect,
        "/v1/messages": MESSAGES,
    }


def error_at(path: str, error: ApiError) -> Error | MessageError:
    """Returns the error in the shape, and with the fields' names, that a path's clients know."""
    if path.startswith("/v1/messages"):
        return message_error(error)
    return responses_error(error) if path.startswith("/v1/responses") else error_body(error)
