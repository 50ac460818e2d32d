"""One request of the Responses API, joined with what the store has of its conversation."""

import msgspec

from router.api.responses.body import ResponsesBody
from router.api.responses.items import InputItem, added_tools
from router.api.responses.store import StoreClient
from router.api.responses.tools import Toolbox
from router.errors import ApiError, over_limit

# The limits on a body's JSON do not cover what it refers to.
MAX_CONVERSATION_BYTES = 16 << 20
MAX_STORED_IMAGES_BYTES = 64 << 20  # Data URLs may take this much in addition.
MAX_ITEMS = 1 << 16
_ITEMS = msgspec.json.Decoder(list[InputItem])


class Turn:
    """It is built off the event loop."""

    def __init__(self, body: ResponsesBody, store: StoreClient) -> None:
        self.body, self.store = body, store
        self._stored_bytes = self._stored_items = self._image_bytes = 0
        previous = body.previous_response_id
        earlier = store.conversation(previous) if previous else {}
        self.earlier_keys = tuple(earlier)
        self.items = [item for data in earlier.values() for item in self._decoded(data)]
        self.earlier_bytes = self._stored_bytes
        references = [item.need("id") for item in body.own_items if item.is_reference]
        stored = store.items(references, MAX_CONVERSATION_BYTES) if references else {}
        own = [
            self._decoded(stored[item.need("id")])[0] if item.is_reference else item
            for item in body.own_items
        ]
        self.items += own
        self.own_input = msgspec.json.encode(own) if body.store and store.most_bytes else None
        self.toolbox = Toolbox([*body.tools, *added_tools(self.items)])

    def _decoded(self, data: bytes) -> list[InputItem]:
        self._stored_bytes += len(data)
        if self._stored_items > MAX_ITEMS:
            raise _too_large(f"{MAX_ITEMS:,} items")
        items = _ITEMS.decode(data)
        self._stored_items += len(items)
        self._image_bytes += sum(item.image_bytes for item in items)
        if self._image_bytes > MAX_STORED_IMAGES_BYTES:
            raise _too_large(f"{MAX_STORED_IMAGES_BYTES >> 20} MiB of data URLs")
        if self._stored_bytes - self._image_bytes > MAX_CONVERSATION_BYTES:
            raise _too_large(f"{MAX_CONVERSATION_BYTES >> 20} MiB besides its images")
        return items


def _too_large(limit: str) -> ApiError:
    message = f"The stored conversation has more than {limit}."
    return over_limit(400, message, "conversation_size", "input")
