"""A request's failure, as the client is told of it."""

from collections.abc import Mapping


class ApiError(Exception):
    retry_after_s = 1  # The reply says so if its status is 429 or 503.

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def renamed(self, client_names: Mapping[str, str]) -> "ApiError":
        """Returns this error with its field under the name that the client knows it by."""
        if not (name := client_names.get(self.param or "")):
            return self
        return ApiError(
            self.status, str(self).replace(f"`{self.param}`", f"`{name}`"), name, self.code
        )


class TenantLimitError(ApiError):
    """A tenant has reached a limit of its own, however much room the cluster has."""

    def __init__(self, message: str, limit: str, retry_after_s: int = 1) -> None:
        super().__init__(429, message, code=f"{limit}_limit")
        self.retry_after_s = retry_after_s


def no_worker(role: str) -> ApiError:
    return ApiError(503, f"No {role} worker is available. See `cluster status`.")


def unsupported(what: str, param: str) -> ApiError:
    return ApiError(400, f"{what} is not supported.", param, "unsupported_parameter")


def wrong_route(model: str, lack: str) -> ApiError:
    """`lack` completes "does not"."""
    return ApiError(400, f"The model `{model}` does not {lack}.", "model", "unsupported_route")


def too_long(limit: int, detail: str, param: str) -> ApiError:
    # Clients match on the code, and on the words "maximum context length".
    message = f"This model's maximum context length is {limit} tokens. However, {detail}."
    return ApiError(400, message, param, "context_length_exceeded")


def over_limit(status: int, message: str, limit: str, param: str | None = None) -> ApiError:
    """The code names the limit, as the table in docs/limits.md does."""
    return ApiError(status, message, param, f"{limit}_limit")
