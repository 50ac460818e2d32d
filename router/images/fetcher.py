"""Fetches images from the hosts in `router.allowed_media_domains`, and from no others.

A URL is parsed once, and the client connects to the very object whose host was checked. A URL may
hold a secret, so no error repeats more of it than its host.
"""

import asyncio
from collections.abc import Callable, Collection

import aiohttp
from yarl import URL

from engine.errors import ImageError

MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 8192
_LEAST_PIECE_BYTES = 4 << 10  # Each object costs more than a few bytes.
_REDIRECTS = (301, 302, 303, 307, 308)
# An image's file is compressed already, and a further encoding could expand without bound.
_HEADERS = (("Accept", "image/*"), ("Accept-Encoding", "identity"), ("User-Agent", "kvbaton"))


async def fetch(
    text: str, domains: Collection[str], timeout_s: float, reserve: Callable[[int], None]
) -> list[bytes]:
    """Returns the file in pieces. `reserve` hears of bytes before they are kept, and may raise."""
    url = _allowed(text, None, domains)
    try:
        async with asyncio.timeout(timeout_s), _session() as session:
            for _ in range(1 + MAX_REDIRECTS):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _read(response, reserve)
                    url = _allowed(response.headers["Location"], url, domains)
    except TimeoutError:
        raise ImageError(f"the host {url.raw_host!r} did not send it in time") from None
    except aiohttp.ClientConnectorCertificateError:
        raise ImageError(f"the certificate of the host {url.raw_host!r} is not trusted") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        kind = type(error).__name__
        raise ImageError(f"it cannot be fetched from the host {url.raw_host!r} ({kind})") from None
    raise ImageError(f"its URL redirects more than {MAX_REDIRECTS} times")


def _session() -> aiohttp.ClientSession:
    """Without `trust_env`, it uses neither a proxy nor .netrc."""
    return aiohttp.ClientSession(
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        trust_env=False,
    )


def _allowed(text: str, base: URL | None, domains: Collection[str]) -> URL:
    """A redirect has a `base`, which is the URL that it came from."""
    subject = "the URL that it redirects to" if base else "its URL"
    if len(text) > MAX_URL_CHARACTERS:
        raise ImageError(f"{subject} has more than {MAX_URL_CHARACTERS:,} characters")
    # Parsers disagree on what these characters mean.
    if "\\" in text or not (text := text.strip()).isprintable():
        raise ImageError(f"{subject} has a backslash or a control character")
    try:
        # A signed URL stays valid only if its escapes are sent as they are.
        url = URL(text, encoded=text.isascii() and " " not in text)
        url = base.join(url) if base else url
        host, _ = (url.raw_host or "").lower(), url.port  # Reading the port checks it.
    except ValueError:
        raise ImageError(f"{subject} is not valid") from None
    if url.scheme not in ("http", "https"):
        raise ImageError(f"{subject} is neither an http nor an https URL")
    if "@" in url.raw_authority:
        raise ImageError(f"{subject} has a user's name or a password")
    if host not in domains:
        listed = "which is not listed in `router.allowed_media_domains`"
        raise ImageError(f"{subject} names the host {host[:200]!r}, {listed}")
    return url


async def _read(response: aiohttp.ClientResponse, reserve: Callable[[int], None]) -> list[bytes]:
    host = f"the host {response.url.raw_host!r}"
    if response.status != 200:
        raise ImageError(f"{host} answered with the status {response.status}")
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ImageError(f"{host} sent it with a Content-Encoding, which was not asked for")
    # A file that says how long it is gets its memory, or a refusal, before it is read.
    reserve(reserved_bytes := response.content_length or 0)
    pieces, size_bytes = [b""], 0
    async for piece in response.content.iter_any():
        if (size_bytes := size_bytes + len(piece)) > reserved_bytes:
            reserve(size_bytes - reserved_bytes)
            reserved_bytes = size_bytes
        pieces.append(pieces.pop() + piece if len(pieces[-1]) < _LEAST_PIECE_BYTES else piece)
    return pieces
