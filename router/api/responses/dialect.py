"""The dialect of /v1/responses, and the routes of its stored responses."""

from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response as HttpResponse

from router.api.dialect import Dialect
from router.api.exchange import Exchange
from router.api.responses import mcp_client
from router.api.responses.body import REFUSED_IN_RESPONSES, ResponsesBody
from router.api.responses.encoder import Response, ResponsesEncoder
from router.api.responses.mcp_loop import McpLoop
from router.api.responses.store import StoreClient
from router.api.responses.turn import Turn
from router.config import RouterConfig
from router.errors import unsupported
from router.frontend.generation import Generation, Services
from router.session.client import DispatcherClient
from router.session.queries import DeleteResponse, ReadResponse


class Deleted(msgspec.Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class Responses:
    def __init__(self, config: RouterConfig, dispatcher: DispatcherClient) -> None:
        self._dispatcher, self._mcp_servers = dispatcher, config.mcp_servers
        if config.mcp_servers:
            mcp_client.load_sdk()
        self.dialect = Dialect(
            body_type=ResponsesBody,
            refused=REFUSED_IN_RESPONSES,
            resolve=lambda body, tenant: Turn(body, StoreClient(dispatcher, config, tenant)),
            to_request=lambda turn: turn.body.to_request(turn.items, turn.toolbox),
            encoder=_encoder,
            tool_loop=self._tool_loop,
            operation_id="respond",
            summary="Answer, and store the response.",
            reply_type=Response,
            example={"input": "Hi", "max_output_tokens": 16},
        )

    async def get_response(self, request: Request) -> HttpResponse:
        if request.query_params.get("stream") == "true":
            raise unsupported("Streaming a stored response", "stream")
        query = ReadResponse(request.scope["tenant"], request.path_params["name"])
        return HttpResponse(
            (await self._dispatcher.call(query)).data, media_type="application/json"
        )

    async def delete_response(self, request: Request) -> HttpResponse:
        response_id = request.path_params["name"]
        await self._dispatcher.call(DeleteResponse(request.scope["tenant"], response_id))
        return HttpResponse(
            msgspec.json.encode(Deleted(response_id)), media_type="application/json"
        )

    def _tool_loop(self, turn: Turn, exchange: Exchange, services: Services) -> McpLoop | None:
        has_mcp = any(tool.type == "mcp" for tool in turn.body.tools)
        return McpLoop(turn, exchange, services, self._mcp_servers) if has_mcp else None


def _encoder(turn: Turn, generation: Generation) -> ResponsesEncoder:
    encoder = ResponsesEncoder(turn, generation.request_id)
    encoder.follow(generation)
    return encoder
