"""Which adapter each of a worker's LoRA slots has, and which sequences hold it.

A sequence takes its slot when it is admitted, and sits steps out until every rank has loaded the
adapter. An adapter that nobody holds stays, until another needs the slot.
"""

from dataclasses import dataclass, field

from engine.protocol.messages import Adapter
from engine.scheduling.events import LoadAdapter
from engine.scheduling.output import NO_ADAPTER
from engine.scheduling.sequence import Sequence


@dataclass(eq=False)
class _Slot:
    index: int
    digest: str = ""
    load: LoadAdapter | None = None  # This load is under way.
    ranks_left: int = 0  # So many ranks have yet to end it.
    holders: dict[Sequence, None] = field(default_factory=dict)
    last_use: int = 0


class AdapterSlots:
    def __init__(self, slots: int, ranks: int) -> None:
        self.size, self._ranks = slots, ranks
        self._slots = [_Slot(index) for index in range(slots)]
        self._loads: list[LoadAdapter] = []
        self._uses = 0

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(slot.digest for slot in self._slots)

    def has_room(self, adapter: Adapter | None) -> bool:
        return adapter is None or self._find(adapter) is not None

    def acquire(self, sequence: Sequence) -> None:
        """The caller has checked `has_room`."""
        if not (adapter := sequence.record.adapter):
            return
        slot = self._find(adapter)
        assert slot
        if slot.digest != adapter.digest:
            # A rank loads in order, so this load prevails over one that is still under way.
            slot.digest, slot.ranks_left = adapter.digest, self._ranks
            slot.load = LoadAdapter(slot.index, adapter)
            self._loads.append(slot.load)
        slot.holders[sequence] = None
        sequence.adapter_slot, sequence.awaits_adapter = slot.index, slot.load is not None

    def release(self, sequence: Sequence) -> None:
        """No step in flight may have the sequence. A second call does nothing."""
        if sequence.adapter_slot != NO_ADAPTER:
            slot, sequence.adapter_slot = self._slots[sequence.adapter_slot], NO_ADAPTER
            del slot.holders[sequence]
            self._uses = slot.last_use = self._uses + 1

    def take_loads(self) -> list[LoadAdapter]:
        """Returns the loads that every rank is to begin."""
        loads, self._loads = self._loads, []
        return loads

    def end_load(self, load: LoadAdapter, has_failed: bool) -> list[Sequence]:
        """Hears from one rank. After a failure, it returns the sequences that have to end."""
        slot = self._slots[load.slot]
        if slot.load is not load:
            return []
        if has_failed:
            slot.digest, slot.load = "", None
            return list(slot.holders)
        slot.ranks_left -= 1
        if not slot.ranks_left:
            slot.load = None
            for sequence in slot.holders:
                sequence.awaits_adapter = False
        return []

    def _find(self, adapter: Adapter) -> _Slot | None:
        if own := next((slot for slot in self._slots if slot.digest == adapter.digest), None):
            return own
        free = (slot for slot in self._slots if not slot.holders)
        return min(free, key=lambda slot: (bool(slot.digest), slot.last_use), default=None)
