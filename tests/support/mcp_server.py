"""A real MCP server on loopback, in a thread of this process."""

import contextlib
import socket
import threading
from typing import Literal

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations


@contextlib.contextmanager
def mcp_server():
    """Yields its URL, and a list that gets each call's tool and Authorization header."""
    server, calls = MCPServer("weather", log_level="CRITICAL"), []

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def sky(city: Literal["Oslo", "Lima"], context: Context) -> str:
        calls.append(("sky", context.request_context.request.headers.get("authorization")))
        return f"It rains in {city}."

    @server.tool()
    def broken(really: Literal[True]) -> str:
        calls.append(("broken", None))
        raise ValueError

    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(server.streamable_http_app(), log_config=None, ws="none")
        http = uvicorn.Server(config)
        thread = threading.Thread(target=http.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread.start()
        try:
            yield url, calls
        finally:
            http.should_exit = http.force_exit = True
            thread.join()
