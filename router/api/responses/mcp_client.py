"""Lists and calls the tools of an MCP server, which the cluster file must name.

Each operation has a session of its own. The SDK follows no redirect to another origin.
"""

import asyncio
import contextlib
import functools
import importlib
import logging
import re
import ssl
from collections.abc import AsyncIterator, Collection
from typing import TYPE_CHECKING

import msgspec

from router.api.responses.tools import ToolDefinition
from router.chat.tools.base import MAX_TOOLS
from router.client_json import Json
from router.errors import ApiError

if TYPE_CHECKING:
    from mcp import Client

TIMEOUT_S = 60
MAX_RESULT_BYTES = 1 << 20
_HEADER = re.compile(r"[\w-]+: [ -~]*", re.ASCII)
# With one of these, a client could reach another site behind the listed address.
_OWN_HEADERS = re.compile("(?i)host|connection|upgrade|content-length|transfer-encoding")


class McpFailure(Exception):
    """The server could not be reached, or broke the protocol. It holds no header's value."""


def load_sdk() -> None:
    """The import takes a second, which no request should wait for."""
    importlib.import_module("mcp.client.streamable_http")
    for name in ("mcp", "httpx2"):  # Their messages may quote a tool's arguments.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    _trust()


@functools.cache
def _trust() -> ssl.SSLContext:
    """Reading the system's certificates for each session would hold up the event loop."""
    return ssl.create_default_context()


class McpServer:
    def __init__(self, definition: ToolDefinition, allowed_urls: Collection[str]) -> None:
        if not (definition.server_label and definition.server_url):
            raise ApiError(400, "An `mcp` tool needs a `server_label` and a `server_url`.", "tools")
        asked = definition.server_url.rstrip("/")
        if not (url := next((each for each in allowed_urls if each.rstrip("/") == asked), None)):
            message = f"The MCP server {asked[:200]!r} is not listed in `router.mcp_servers`."
            raise ApiError(400, message, "tools", "mcp_server_not_allowed")
        self.definition, self.label, self._url = definition, definition.server_label, url
        self._headers = dict(definition.headers or {})
        if token := definition.authorization:
            self._headers["Authorization"] = f"Bearer {token.removeprefix('Bearer ')}"
        for name, value in self._headers.items():
            if _OWN_HEADERS.fullmatch(name) or not _HEADER.fullmatch(f"{name}: {value}"):
                raise ApiError(400, f"The MCP header {name[:100]!r} cannot be sent.", "tools")

    async def list_tools(self) -> list[Json]:
        """Returns the tools as an `mcp_list_tools` item has them."""
        tools: list[Json] = []
        cursor = None
        async with self._session() as client:
            while len(tools) <= MAX_TOOLS:
                page = await client.list_tools(cursor=cursor)
                for tool in page.tools:
                    hints = tool.annotations and tool.annotations.model_dump(
                        by_alias=True, exclude_none=True
                    )
                    listed = {"name": tool.name, "description": tool.description}
                    tools.append(listed | {"input_schema": tool.input_schema, "annotations": hints})
                if not (cursor := page.next_cursor):
                    break
        return tools

    async def call(self, name: str, arguments: Json) -> tuple[str, bool]:
        """Returns the result's text, and whether it reports an error."""
        async with self._session() as client:
            result = await client.call_tool(name, arguments)
        texts = [
            getattr(getattr(block, "resource", block), "text", f"({block.type} left out)")
            for block in result.content
        ]
        if not texts and result.structured_content is not None:
            texts = [msgspec.json.encode(result.structured_content).decode()]
        if len((text := "\n".join(texts)).encode(errors="replace")) > MAX_RESULT_BYTES:
            raise McpFailure(f"its result is larger than {MAX_RESULT_BYTES >> 20} MiB")
        return text, result.is_error

    @contextlib.asynccontextmanager
    async def _session(self) -> AsyncIterator["Client"]:
        import httpx2
        from mcp import Client, MCPError
        from mcp.client.streamable_http import streamable_http_client

        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                httpx2.AsyncClient(headers=self._headers, timeout=None, verify=_trust()) as http,
                Client(streamable_http_client(self._url, http_client=http)) as client,
            ):
                yield client
        except TimeoutError:
            raise McpFailure(f"it did not answer within {TIMEOUT_S} s") from None
        except Exception as error:  # The SDK lets its HTTP client's errors out, in groups.
            cause = error
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            reason = str(cause)[:300] if isinstance(cause, MCPError) else type(cause).__name__
            raise McpFailure(reason) from None
