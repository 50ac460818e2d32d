"""The messages of a session that are not about running requests.

A router calls the dispatcher for whatever covers the whole cluster. The dispatcher in turn sends
`Sync` to all routers. Once they have answered, it has all that they had counted or saved.
"""

import msgspec

from engine.protocol.messages import Adapter, Message
from router.adapter_table import AdapterChange
from router.monitor.stats import StatsUpdate
from router.session.messages import Error


class _Query(msgspec.Struct, frozen=True, tag=True):
    pass


class CheckLimits(_Query, frozen=True):
    """Asks whether a request would be refused now."""

    tenant: str
    is_new: bool


class ReadMetrics(_Query, frozen=True):
    pass


class ReadDashboard(_Query, frozen=True):
    after: float
    tenant: str | None


class ReadResponse(_Query, frozen=True):
    tenant: str
    response_id: str


class ReadConversation(_Query, frozen=True):
    tenant: str
    response_id: str


class ReadItems(_Query, frozen=True):
    tenant: str
    item_ids: list[str]
    most_bytes: int


class DeleteResponse(_Query, frozen=True):
    tenant: str
    response_id: str


class ChangeAdapter(_Query, frozen=True):
    """These are the arguments of `AdapterTable.change`. The answer comes once all routers know."""

    name: str
    adapter: Adapter | None
    may_replace: bool
    call_id: str


StoreQuery = ReadResponse | ReadConversation | ReadItems | DeleteResponse
Query = CheckLimits | ReadMetrics | ReadDashboard | ChangeAdapter | StoreQuery


class Call(Message, frozen=True):
    number: int
    query: Query


class Reply(Message, frozen=True):
    number: int
    data: bytes = b""
    entries: dict[str, bytes] = msgspec.field(default_factory=dict)
    error: Error | None = None


class SaveResponse(Message, frozen=True):
    """These are the arguments of `ResponseStore.save`."""

    tenant: str
    response_id: str
    response: bytes
    earlier: tuple[str, ...]
    own: dict[str, bytes]


class ForgetResponse(Message, frozen=True):
    """A response has been deleted, so no router may save it again."""

    response_id: str


class AdapterChanges(Message, frozen=True):
    """Both ends begin a session with all that they have. The dispatcher then sends any news."""

    changes: list[AdapterChange]


class Sync(Message, frozen=True):
    pass


class Synced(Message, frozen=True):
    stats: StatsUpdate
