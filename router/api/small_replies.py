"""Small replies that are written in one go."""

from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Scope

from router.api.registry import error_at
from router.errors import ApiError


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: ApiError, path: str) -> Response:
    response = json_response(error_at(path, error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after_s)
    return response


def refusal(error: ApiError, scope: Scope) -> Response:
    """Is `error_response` for a request, whose access line then names the error."""
    scope["access_record"].error_code = error.code
    return error_response(error, scope["path"])
