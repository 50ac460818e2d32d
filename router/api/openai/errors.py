"""OpenAI's error body."""

from msgspec import Struct

from router.errors import ApiError

_TYPE_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}


class ErrorDetails(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Struct):
    error: ErrorDetails


def error_body(error: ApiError) -> Error:
    usual_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _TYPE_BY_STATUS.get(error.status, usual_type)
    return Error(ErrorDetails(str(error), error_type, error.param, error.code))
