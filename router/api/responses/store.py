"""One tenant's stored responses, as a router reaches them in the dispatcher."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from router.config import RouterConfig
from router.response_store import largest_conversation_bytes
from router.session import queries
from router.session.client import DispatcherClient


class StoreClient:
    """The methods that read block, so they must be called off the event loop."""

    def __init__(self, dispatcher: DispatcherClient, config: RouterConfig, tenant: str) -> None:
        self._dispatcher, self._tenant = dispatcher, tenant
        self.most_bytes = largest_conversation_bytes(config.response_store_size)

    def save(
        self, response_id: str, response: bytes, earlier: Sequence[str], own: Mapping[str, bytes]
    ) -> None:
        save = queries.SaveResponse(self._tenant, response_id, response, tuple(earlier), dict(own))
        self._dispatcher.responses.save(save, time.monotonic())

    def conversation(self, response_id: str) -> dict[str, bytes]:
        return self._read(queries.ReadConversation(self._tenant, response_id))

    def items(self, item_ids: list[str], most_bytes: int) -> dict[str, bytes]:
        return self._read(queries.ReadItems(self._tenant, item_ids, most_bytes))

    def _read(self, query: queries.Query) -> dict[str, bytes]:
        call = self._dispatcher.call(query)
        return asyncio.run_coroutine_threadsafe(call, self._dispatcher.loop).result().entries
