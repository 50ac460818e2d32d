"""Answers a request that has `mcp` tools: the model and the tools take turns until it is done."""

import contextlib
import functools
import itertools
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from router.api.exchange import Exchange
from router.api.responses.encoder import ResponsesEncoder
from router.api.responses.items import InputItem, approval_requests
from router.api.responses.mcp_client import McpFailure, McpServer
from router.api.responses.tools import McpApprovals, McpFilter, NamedTool, ToolOrigin, flat_name
from router.api.responses.turn import Turn
from router.chat.conversation import AllowedTools, Conversation, ToolMode
from router.chat.tools.base import Tool
from router.client_json import held_bytes, parse_object
from router.errors import ApiError
from router.executor import Checkpoint
from router.frontend.generation import Generation, Services
from router.frontend.input_processor import PoolTokens
from router.images.loader import LoadedImage
from router.monitor.timer import RequestTimer

MAX_CALLS = 32  # A request's `max_tool_calls` may lower this.
_MAX_SERVERS = 16
_CLIENTS_ITEMS = ("function_call", "custom_tool_call", "mcp_approval_request")


class McpLoop:
    """It is built off the event loop."""

    def __init__(
        self, turn: Turn, exchange: Exchange, services: Services, allowed_urls: Collection[str]
    ) -> None:
        self._turn, self._exchange, self._services = turn, exchange, services
        servers = [McpServer(each, allowed_urls) for each in turn.body.tools if each.type == "mcp"]
        self._servers = {server.label: server for server in servers}
        if len(servers) > min(len(self._servers), _MAX_SERVERS):
            message = f"Give at most {_MAX_SERVERS} `mcp` tools, each with its own `server_label`."
            raise ApiError(400, message, "tools")
        # What is wrong with the request must show before any tool is called.
        # All rounds have one model.
        self._processor, self._adapter = services.models.choose_with_adapter(turn.body.model)
        request = replace(turn.body, tool_choice="auto").to_request(turn.items, turn.toolbox)
        self._wanted_images = self._processor.wanted_images(
            request.prompt, must_fit=True, adapter=self._adapter
        )
        self._images: list[LoadedImage] = []  # No round adds one, so they are loaded once.
        self._approved = _approved_calls(turn.items, self._servers)
        self._encoder = ResponsesEncoder(turn, exchange.request_id)
        self._size_bytes = held_bytes([turn.items, turn.body])
        asked = turn.body.max_tool_calls
        self._calls_left = MAX_CALLS if asked is None else min(asked, MAX_CALLS)

    async def serve(self) -> None:
        exchange, encoder, is_stream = self._exchange, self._encoder, self._turn.body.stream
        exchange.hold(self._size_bytes + encoder.held_bytes)
        if self._wanted_images:
            self._images = await exchange.image_loader().load(self._wanted_images)
        adapter, base = self._adapter, self._processor.served.names[0]
        encoder.response.model = adapter.name if adapter else base
        if not is_stream:
            await self._run()
            return await exchange.write_json(encoder.whole())
        await exchange.begin_stream()
        exchange.keep_alive()
        await exchange.write_pieces([encoder.stream_start()])
        failure = None
        try:
            await self._run()
        except ApiError as error:
            exchange.log_error(failure := error)
        await exchange.write_pieces([encoder.stream_end(failure)], is_last=True)

    async def _run(self) -> None:
        encoder, most_tokens = self._encoder, self._turn.body.max_output_tokens
        for server in self._servers.values():
            await self._add_tools(server)
        for request in self._approved[:MAX_CALLS]:
            named = {name: getattr(request, name) for name in ("server_label", "name", "arguments")}
            item = encoder.add_item("mcp_call", **named, approval_request_id=request.id)
            encoder.mcp_calls.append(item)
        await self._make_calls()
        for index in itertools.count():
            first, calls_left = len(encoder.response.output), self._calls_left
            await self._generate(index)
            has_called = bool(encoder.mcp_calls)
            await self._make_calls()
            written = {item["type"] for item in encoder.response.output[first:]}
            if not (has_called and calls_left) or not written.isdisjoint(_CLIENTS_ITEMS):
                return
            if most_tokens and encoder.output_tokens >= most_tokens:
                encoder.finish_reason = "length"
                return

    async def _add_tools(self, server: McpServer) -> None:
        """A list in the conversation is not trusted, since it could name any tool."""
        item = self._encoder.add_item("mcp_list_tools", server_label=server.label, tools=[])
        await self._flush()
        try:
            listed = await server.list_tools()
        except McpFailure as failure:
            item["error"] = f"The MCP server {server.label!r} did not list its tools: {failure}."
            self._encoder.end_item(item, "failed")
            raise ApiError(424, item["error"], "tools", "mcp_server_failed") from None
        self._hold(held_bytes(listed))
        allowed, approvals = server.definition.allowed_tools, server.definition.require_approval
        allowed = allowed if isinstance(allowed, McpFilter) else McpFilter(allowed)
        item["tools"] = [each for each in listed if allowed.matches(each)]
        for each in item["tools"]:
            name = flat_name(server.label, each["name"])
            tool = Tool.from_client(name, each["description"], each["input_schema"], False)
            is_free = approvals == "never"
            if isinstance(approvals, McpApprovals) and approvals.never:
                is_always = approvals.always and approvals.always.matches(each)
                is_free = approvals.never.matches(each) and not is_always
            origin = ToolOrigin(
                "mcp_call" if is_free else "mcp_approval_request", each["name"], server.label
            )
            self._turn.toolbox.add(tool, origin)
        self._encoder.end_item(item, "completed")

    async def _generate(self, index: int) -> None:
        services, exchange, encoder = self._services, self._exchange, self._encoder
        await self._flush()
        # Workers remember a request that has ended, so each round needs an id of its own.
        request_id = f"{exchange.request_id} round {index}" if index else exchange.request_id
        timer = RequestTimer(services.stats, request_id, exchange.tenant)
        await services.dispatcher.require_room(exchange.tenant, is_new=index == 0)
        pools = services.models.pool_tokens(self._processor)
        job = functools.partial(self._prepare, request_id, index == 0, pools)
        generation = await services.executor.run(self._size_bytes, job)
        # The request holds its images' files from one round to the next.
        round_bytes = generation.held_bytes - generation.prepared.image_bytes
        exchange.hold(round_bytes)
        async with (
            generation.submit(services, self._processor, is_new=index == 0) as events,
            contextlib.aclosing(generation.run(services, events, timer, lambda: None)) as deltas,
        ):
            encoder.follow(generation)
            async for delta in deltas:
                self._hold(len(delta.text) + encoder.token_bytes)
                if pieces := encoder.stream_delta(delta):
                    await exchange.write_pieces(pieces)
        exchange.hold(-round_bytes)

    def _prepare(
        self, request_id: str, is_first: bool, pools: PoolTokens, checkpoint: Checkpoint
    ) -> Generation:
        turn, encoder, body = self._turn, self._encoder, self._turn.body
        if not is_first or self._approved:  # The call that was required has been made.
            body = replace(body, tool_choice=_optional(body.tool_choice))
        if body.max_output_tokens:
            body = replace(body, max_output_tokens=body.max_output_tokens - encoder.output_tokens)
        written = msgspec.json.decode(
            msgspec.json.encode(encoder.response.output), type=list[InputItem]
        )
        request = body.to_request(turn.items + written, turn.toolbox)
        request = replace(request, tenant=self._exchange.tenant)
        if not self._calls_left and isinstance(chat := request.prompt, Conversation):
            origins = turn.toolbox.origins
            names = (
                t.name for t in chat.callable_tools() if origins[t.name].item_type != "mcp_call"
            )
            request = replace(
                request, prompt=replace(chat, tool_choice=AllowedTools(frozenset(names), False))
            )
        prepared = self._processor.prepare(request, pools, checkpoint, self._adapter, self._images)
        return Generation(request_id, request, prepared, self._exchange.caller)

    async def _make_calls(self) -> None:
        """A call that fails is reported to the model, which may try something else."""
        while self._encoder.mcp_calls:
            await self._flush()
            item = self._encoder.mcp_calls[0]
            try:
                if not self._calls_left:
                    raise McpFailure("this response may make no more calls")
                self._calls_left -= 1
                arguments = parse_object(str(item["arguments"] or "{}").encode(), "arguments")
                text, is_error = await self._servers[item["server_label"]].call(
                    item["name"], arguments
                )
            except (McpFailure, ApiError) as failure:
                item["error"] = {
                    "type": "mcp_protocol_error",
                    "code": -32603,
                    "message": str(failure),
                }
            else:
                self._hold(held_bytes(text))
                failed = {"error": {"type": "mcp_tool_execution_error", "content": text}}
                item |= failed if is_error else {"output": text}
            self._encoder.end_item(
                self._encoder.mcp_calls.pop(0), "failed" if "error" in item else "completed"
            )

    def _hold(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        self._exchange.hold(size_bytes)

    async def _flush(self) -> None:
        if events := self._encoder.drain():
            await self._exchange.write_pieces([events])


def _optional(choice: ToolMode | NamedTool) -> ToolMode | NamedTool:
    if isinstance(choice, NamedTool) and choice.type == "allowed_tools":
        return replace(choice, mode="auto")
    return "none" if choice == "none" else "auto"


def _approved_calls(items: list[InputItem], labels: Collection[str]) -> list[InputItem]:
    """Returns the approval requests that the client has granted, and that no call has followed."""
    granted = {
        i.approval_request_id for i in items if i.type == "mcp_approval_response" and i.approve
    }
    granted -= {item.approval_request_id for item in items if item.type == "mcp_call"}
    approved = [request for name, request in approval_requests(items).items() if name in granted]
    for request in approved:
        if request.need("server_label") not in labels or not isinstance(request.arguments, str):
            raise ApiError(
                400, "An approved call needs its `mcp` tool and its `arguments`.", "input"
            )
        request.need("name")
    return approved
