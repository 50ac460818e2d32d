"""Shares a worker's prompt tokens between tenants, by their weights."""

from collections.abc import Sequence

from engine.protocol.messages import ResumeRecord

# A tenant that had no prompt here may compute this many chunks before it takes turns with the
# others. A short prompt is then not interleaved with those of a tenant that always has some.
_HEAD_START_CHUNKS = 8


class TenantShares:
    def __init__(self, chunk_tokens: int) -> None:
        self._head_start_tokens = _HEAD_START_CHUNKS * chunk_tokens
        # These are each tenant's tokens over its weight, since the worker last had no prompt.
        self._service: dict[str, float] = {}
        self._present: set[str] = set()

    def charge(self, record: ResumeRecord, tokens: int) -> None:
        if record.tenant in self._service:
            self._service[record.tenant] += tokens / record.tenant_weight

    def sort_keys(self, records: Sequence[ResumeRecord]) -> list[tuple[float, str, int]]:
        """Takes the records of all unfinished prompts. The one with the lowest key goes first."""
        service, weights = self._service, {each.tenant: each.tenant_weight for each in records}
        if not records:
            service.clear()
        # Tenants that have left count too, in case all that are here now have just arrived.
        stayed = [service[name] for name in self._present & weights.keys()]
        level = min(stayed) if stayed else max(service.values(), default=0.0)
        for name in weights.keys() - self._present:
            least = level - self._head_start_tokens / weights[name]
            service[name] = max(service.get(name, least), least)
        self._present = set(weights)
        return [(service[each.tenant], each.tenant, each.priority) for each in records]
