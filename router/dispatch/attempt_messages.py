"""The messages that start an attempt on its workers, and what sending them costs."""

from msgspec.structs import replace

from engine.protocol.messages import Decode, Prefill, Source
from router.dispatch.actions import Send
from router.dispatch.request import Request
from router.routing.decision import Decision
from router.routing.registry import WorkerRegistry

# Placing a request takes the dispatcher about as long as hashing and sending this many more tokens.
_PLACEMENT_TOKENS = 256
_IMAGE_BYTES_PER_TOKEN = 64  # So much of an image's file counts as one token.


def attempt_messages(
    request: Request, decision: Decision, registry: WorkerRegistry, tenant_weight: float
) -> list[Send]:
    record = replace(request.record, output_ids=tuple(request.output), tenant_weight=tenant_weight)
    key, first = request.key, decision.workers[0].engine_id
    if decision.workers[0].decodes:
        return [Send(first, Decode(key, record, None, decision.handoff_s))]
    if len(decision.workers) == 1:
        return [Send(first, Prefill(key, record, False))]
    prefill = Send(first, Prefill(key, record, True))
    if record.images:  # A worker that is handed the KV cache needs only their digests and places.
        record = replace(record, images=tuple(replace(each, data=b"") for each in record.images))
    source = Source(registry.entries[first].address, registry.alive[first].epoch)
    return [prefill, Send(decision.workers[1].engine_id, Decode(key, record, source))]


def placement_tokens(request: Request) -> int:
    """Returns what one attempt takes of the dispatcher's budget."""
    return request.tokens + _PLACEMENT_TOKENS + request.record.file_bytes // _IMAGE_BYTES_PER_TOKEN
