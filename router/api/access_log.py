"""The one log line that every HTTP request gets. It holds no body, query string or key."""

import logging
import re
import secrets
import time
from collections.abc import Iterable
from urllib.parse import quote

log = logging.getLogger("router.access")

HUNG_UP = 499  # This is nginx's status for a client that left before the reply began.
_CALLER_ID = re.compile(rb"[!-~]{1,128}")
_MAX_PATH_BYTES = 200


class AccessRecord:
    def __init__(
        self,
        client: tuple[str, int | None] | None,
        method: str,
        raw_path: bytes,
        headers: Iterable[tuple[bytes, bytes]],
    ) -> None:
        self.request_id = secrets.token_hex(16)
        # Callers' ids need not be unique, so a request always has an id of ours as well.
        given = next((value for name, value in headers if name == b"x-request-id"), b"")
        self.caller_id = given.decode() if _CALLER_ID.fullmatch(given) else ""
        self.status, self.sent_bytes = HUNG_UP, 0
        self.error_code: str | None = None  # The message could quote the request.
        self.tenant = ""  # It is set only if the cluster has tenants.
        self._client = "{}:{}".format(*client) if client else "-"
        self._target = f"{method} {quote(raw_path[:_MAX_PATH_BYTES], safe='/%:')}"
        self._started = time.monotonic()

    @property
    def header(self) -> tuple[bytes, bytes]:
        return b"x-request-id", (self.caller_id or self.request_id).encode()

    def write(self) -> None:
        log.info(
            'request %s %s "%s" %d %d B %.3f s%s%s%s',
            self.request_id,
            self._client,
            self._target,
            self.status,
            self.sent_bytes,
            time.monotonic() - self._started,
            f" tenant={self.tenant}" if self.tenant else "",
            f" error={self.error_code}" if self.error_code else "",
            f" caller_id={self.caller_id}" if self.caller_id else "",
        )
