"""The Responses dialect over a store of its own, with no dispatcher in between."""

import dataclasses

from router.api.responses.dialect import Responses
from router.api.responses.turn import Turn
from router.response_store import ResponseStores, largest_conversation_bytes


class LocalResponses(Responses):
    def __init__(self, config):
        super().__init__(config, None)
        store = self.store = ResponseStores(config.response_store_size, 60).of("default")
        store.most_bytes = largest_conversation_bytes(config.response_store_size)
        self.dialect = dataclasses.replace(self.dialect, resolve=lambda body, _: Turn(body, store))
