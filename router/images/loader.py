"""Turns the images of one request into checked files, without holding up the event loop.

It takes them one by one, so a request that is over a limit fails before the rest are decoded.
"""

import hashlib
import importlib
import re
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from engine.errors import ImageError
from engine.protocol.messages import MAX_IMAGES_BYTES
from engine.vision.inspection import ImageLayout
from router.chat.conversation import ChatImage
from router.errors import ApiError, over_limit, too_long
from router.executor import SizedExecutor
from router.images.data_url import is_inline, read_inline
from router.images.inspector import ImageInspector

FETCH_TIMEOUT_S = 30  # All of a request's fetches share this time.
_HTTP = re.compile(r"\s{0,256}https?:", re.IGNORECASE)


class LoadedImage(NamedTuple):
    data: bytes
    digest: bytes
    layout: ImageLayout


class WantedImages(NamedTuple):
    """A request's images, and what its model allows."""

    images: Sequence[ChatImage]
    inspector: ImageInspector
    max_tokens: int | None  # The context has so many. A prompt that may be cut has no limit.


def import_fetcher() -> None:
    """The import is slow, so only a router that may fetch makes it, and before any request."""
    importlib.import_module("router.images.fetcher")


class ImageLoader:
    def __init__(
        self,
        executor: SizedExecutor,
        domains: Collection[str],
        tenant: str,
        hold: Callable[[int], None],
    ) -> None:
        """`hold` takes so many bytes of the router's memory for the request, or raises."""
        self._executor, self._domains, self._tenant, self._hold = executor, domains, tenant, hold
        self._fetch_left_s: float = FETCH_TIMEOUT_S
        self.held_bytes = 0

    async def load(self, wanted: WantedImages) -> list[LoadedImage]:
        loaded, tokens, count = [], 0, len(wanted.images)
        for number, image in enumerate(wanted.images, 1):
            try:
                data, digest = await self._read(image)
                layout = await wanted.inspector.inspect(data, digest, self._tenant)
            except ImageError as error:
                message = f"Image {number} of {count} cannot be used: {error}."
                raise ApiError(400, message, "messages", "invalid_image") from None
            loaded.append(LoadedImage(data, digest, layout))
            tokens += layout.tokens
            if wanted.max_tokens and tokens >= wanted.max_tokens:
                detail = f"{number} of your {count} images alone take {tokens} tokens"
                raise too_long(wanted.max_tokens, detail, "messages")
        return loaded

    async def _read(self, image: ChatImage) -> tuple[bytes, bytes]:
        """Returns the file and its digest."""
        if not is_inline(image):
            pieces = await self._fetch(image.source)
            return await self._executor.run(sum(map(len, pieces)), lambda _: _digested(pieces))
        data, digest = await self._executor.run(
            len(image.source), lambda checkpoint: _digested(read_inline(image, checkpoint))
        )
        self._reserve(len(data))
        return data, digest

    async def _fetch(self, url: str) -> list[bytes]:
        if not _HTTP.match(url):
            raise ImageError("its URL must begin with `data:`, `http:` or `https:`")
        if not self._domains:
            raise ImageError(
                "this server fetches no URLs, since `router.allowed_media_domains` is empty."
                " Send it as a data URL"
            )
        from router.images.fetcher import fetch  # See import_fetcher.

        started = time.monotonic()
        pieces = await fetch(url, self._domains, self._fetch_left_s, self._reserve)
        self._fetch_left_s -= time.monotonic() - started
        return pieces

    def _reserve(self, size_bytes: int) -> None:
        if self.held_bytes + size_bytes > MAX_IMAGES_BYTES:
            message = f"The images' files have more than {MAX_IMAGES_BYTES >> 20} MiB together."
            raise over_limit(400, message, "images_size", "messages")
        self._hold(size_bytes)
        self.held_bytes += size_bytes


def _digested(pieces: list[bytes]) -> tuple[bytes, bytes]:
    """For a large file, both steps release the GIL."""
    data = b"".join(pieces)
    return data, hashlib.sha256(data).digest()
