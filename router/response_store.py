"""Keeps responses in the dispatcher's memory, so that a later request can refer to them.

A response's input and each of its output items are entries of their own. A response lists the
entries of its whole conversation, so a long one stores each turn only once.

Each tenant has a store of its own. When they are full together, the largest one drops the entries
that it used longest ago, so a tenant cannot push out a smaller one's.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from router.errors import ApiError

_ENTRY_BYTES = 300  # This is about what an entry takes besides its data.
_LARGEST_SHARE = 4  # One conversation may fill only this part of the store.


def largest_conversation_bytes(store_bytes: int) -> int:
    return store_bytes // _LARGEST_SHARE


class _Entry(NamedTuple):
    data: bytes  # This is JSON: a response, or a list of items.
    used_at: float
    conversation: tuple[str, ...] = ()  # A response names its conversation's entries, in order.
    own_entries: int = 0  # So many of the last ones are its own.

    @property
    def size_bytes(self) -> int:
        return len(self.data) + 8 * len(self.conversation) + _ENTRY_BYTES


class ResponseStores:
    def __init__(
        self, size_bytes: int, ttl_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.size_bytes, self.ttl_s, self.clock = size_bytes, ttl_s, clock
        self._stores: dict[str, ResponseStore] = {}

    def of(self, tenant: str) -> "ResponseStore":
        return self._stores.setdefault(tenant, ResponseStore(self))

    def drop_old(self) -> None:
        stores, expired_at = self._stores.values(), self.clock() - self.ttl_s
        for store in stores:
            while store.oldest_use <= expired_at:
                store.drop_oldest()
        while sum(store.used_bytes for store in stores) > self.size_bytes:
            max(stores, key=lambda store: store.used_bytes).drop_oldest()


class ResponseStore:
    def __init__(self, shared: ResponseStores) -> None:
        self._shared, self._clock, self._drop_old = shared, shared.clock, shared.drop_old
        self.used_bytes = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()

    @property
    def oldest_use(self) -> float:
        return next((entry.used_at for entry in self._entries.values()), math.inf)

    def drop_oldest(self) -> None:
        self._remove(next(iter(self._entries)))

    def save(
        self, response_id: str, response: bytes, earlier: Sequence[str], own: Mapping[str, bytes]
    ) -> None:
        """`own` has the response's input and output, as lists of items by their keys."""
        now = self._clock()
        entries = {key: _Entry(data, now) for key, data in own.items()}
        entries[response_id] = _Entry(response, now, (*earlier, *own), len(own))
        for key in entries:
            self._remove(key)
        self._entries |= entries
        self.used_bytes += sum(entry.size_bytes for entry in entries.values())
        self._drop_old()

    def response(self, response_id: str) -> bytes:
        return self._response(response_id, 404, None).data

    def conversation(self, response_id: str) -> dict[str, bytes]:
        """Returns the lists of items that a response has seen and written, by their keys."""
        field = "previous_response_id"
        keys = self._response(response_id, 400, field).conversation
        entries = {key: entry.data for key in keys if (entry := self._use(key))}
        if len(entries) < len(keys):
            raise self._missing(400, f"An earlier turn of {response_id!r}", field)
        return entries

    def items(self, item_ids: Sequence[str], most_bytes: float = math.inf) -> dict[str, bytes]:
        """Returns each output item as a list of one. It stops once it has over `most_bytes`."""
        self._drop_old()
        found = {}
        for item_id in dict.fromkeys(item_ids):
            if item_id.startswith("resp_") or not (entry := self._use(item_id)):
                raise self._missing(400, f"The item {item_id[:100]!r}", "input")
            found[item_id] = entry.data
            if (most_bytes := most_bytes - len(entry.data)) < 0:
                break
        return found

    def delete(self, response_id: str) -> None:
        response = self._response(response_id, 404, None)
        for key in (response_id, *response.conversation[-response.own_entries :]):
            self._remove(key)

    def _response(self, response_id: str, status: int, field: str | None) -> _Entry:
        self._drop_old()
        if not ((entry := self._use(response_id)) and entry.conversation):
            raise self._missing(status, f"The response {response_id[:100]!r}", field)
        return entry

    def _use(self, key: str) -> _Entry | None:
        if entry := self._entries.pop(key, None):
            self._entries[key] = entry._replace(used_at=self._clock())
        return entry

    def _remove(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self.used_bytes -= entry.size_bytes

    def _missing(self, status: int, subject: str, field: str | None) -> ApiError:
        reason = (
            "It was not stored, has been deleted or dropped, or the cluster has restarted"
            if self._shared.size_bytes
            else "This server stores none (`router.response_store_size`)"
        )
        advice = ". Send the whole conversation as `input`" if field else ""
        code = "previous_response_not_found" if field == "previous_response_id" else "not_found"
        return ApiError(status, f"{subject} was not found. {reason}{advice}.", field, code)
