"""The KV store's connector: a prompt pauses for its lookup, and then for its fetch.

The lookup needs no blocks, so a prompt that the store lacks is still admitted as late as possible.
A model with windows or states goes on from a checkpoint, so its fetch counts only as a whole.
"""

from dataclasses import dataclass

from engine.protocol.kv_store import StoreCounters
from engine.protocol.messages import AttemptId, Request
from engine.scheduling.connector import KVConnector
from engine.scheduling.core import EngineCore
from engine.scheduling.events import Call
from engine.scheduling.output import SchedulerOutput
from engine.scheduling.sequence import Sequence
from kvtransfer.store.checkpoints import CheckpointLanding, Lookup, checkpoint_names
from kvtransfer.store.client import FetchEnded, Found, Landed, StoreClient
from kvtransfer.store.layout import Place
from kvtransfer.store.ops import Outcome, StoreOp


@dataclass
class _Fetch:
    sequence: Sequence
    blocks: int
    values_left: int
    checkpoint: CheckpointLanding


class StoreConnector(KVConnector):
    def __init__(self, core: EngineCore, is_up: bool) -> None:
        self._scheduler, self._pool, self._outbox = core.scheduler, core.pool, core.outbox
        self._ranks, self._groups = core.settings.engine.shard.ranks, core.scheduler.kv.groups
        self._block_size = core.scheduler.capacity.block_size
        self._counters = core.counters.kv_store = StoreCounters(is_up=is_up)
        self._client = StoreClient(core.settings, core.scheduler.kv, self._counters)
        self._layout = self._client.layout
        self._lookups: dict[AttemptId, Lookup] = {}
        self._stored_ends: dict[AttemptId, int] = {}  # Where each hit ends, until admission.
        self._offered_ends: dict[AttemptId, int] = {}
        self._fetch: _Fetch | None = None

    def on_request(self, request: Request, sequence: Sequence, now: float) -> None:
        prefix = list(self._scheduler.prefix(sequence))
        if (cached := self._scheduler.cached_prefix(sequence)) < len(prefix):
            lookup = Lookup(sequence, prefix, cached, self._groups, self._layout)
            if self._client.look_up(sequence.key, lookup.names, len(prefix) - cached, now):
                self._lookups[sequence.key] = lookup

    def on_step_timed(self, output: SchedulerOutput, elapsed_s: float) -> None:
        self._client.costs.computed(output.tokens, elapsed_s)

    def poll(self, now: float) -> bool:
        actions = self._client.poll(now)
        for action in actions:
            match action:
                case Found(key, missing):
                    lookup = self._lookups.pop(key, None)
                    if lookup and missing is not None and (end := lookup.finish(missing)):
                        self._stored_ends[key] = end
                case Landed(values):
                    self._land(values)
                case FetchEnded():
                    assert self._fetch is not None
                    self._fetch.checkpoint.release()
                    self._scheduler.unpin(self._fetch.sequence)
                    self._fetch = None
                case _:
                    self._call_every_rank(action)
        return bool(actions)

    def external_blocks(self, sequence: Sequence) -> int:
        return self._stored_ends.get(sequence.key, 0)

    def holds_back(self, sequence: Sequence) -> bool:
        if sequence.key in self._lookups or (self._fetch and sequence is self._fetch.sequence):
            return True
        # Fetches take turns, and this one may find in the cache what the one before has brought.
        if self._fetch and (end := self._stored_ends.get(sequence.key)):
            return self._scheduler.cached_prefix(sequence) < end
        return False

    def on_admitted(self, sequence: Sequence) -> None:
        if not (wanted := range(sequence.cached_blocks, self._stored_ends.pop(sequence.key, 0))):
            return
        checkpoint = CheckpointLanding(self._groups, self._layout)
        has_room = checkpoint.reserve(self._hashes(sequence, range(wanted.stop)))
        own = wanted if self._layout.has_kv else range(0)
        if not (has_room and (names := self._hashes(sequence, own) + checkpoint.names)):
            return checkpoint.release()
        places: list[Place] = [*sequence.blocks[own.start : own.stop], *checkpoint.places]
        self._fetch = _Fetch(self._scheduler.pin(sequence.key), len(wanted), len(names), checkpoint)
        self._client.fetch(names, tuple(places), len(wanted) if self._groups else 0)

    def on_chunk_computed(self, sequence: Sequence, end: int) -> None:
        layout, is_last = self._layout, end >= sequence.prefill_end
        # A longer prompt would push its own head out of the store.
        last = min(sequence.cached_blocks, layout.pool_blocks)
        fresh = range(self._offered_ends.get(sequence.key, 0), last if layout.has_kv else 0)
        # Blocks are offered after the first token, which then pays nothing for it. But in a crowded
        # cache, the next prompt would evict them by then.
        is_crowded = 2 * self._pool.held > self._pool.size
        if fresh and (is_last or (is_crowded and len(fresh) >= layout.piece_blocks)):
            self._offered_ends[sequence.key] = fresh.stop
            self._client.offer(self._hashes(sequence, fresh))
        for place in sorted(sequence.checkpoints.likely) if is_last and self._groups else ():
            if 0 < place <= last or (place and not layout.has_kv):
                hashes = self._hashes(sequence, range(place))
                self._client.offer(checkpoint_names(hashes, self._groups, layout))

    def on_ended(self, key: AttemptId) -> None:
        self._client.cancel_lookup(key)
        if self._fetch and self._fetch.sequence.key == key:
            self._client.end_fetch()
        for table in (self._lookups, self._stored_ends, self._offered_ends):
            table.pop(key, None)

    def _land(self, values: int) -> None:
        fetch = self._fetch
        if not fetch or self._scheduler.running.get(fetch.sequence.key) is not fetch.sequence:
            return
        fetch.values_left -= values
        if self._groups and fetch.values_left:
            return
        blocks = fetch.blocks if self._groups else values
        fetch.checkpoint.cache()
        self._counters.hit_tokens += blocks * self._block_size
        self._scheduler.load_blocks(fetch.sequence, blocks)

    def _hashes(self, sequence: Sequence, blocks: range) -> list[bytes]:
        return [sequence.block_hash(index, self._block_size) for index in blocks]

    def _call_every_rank(self, op: StoreOp) -> None:
        outcomes: list[Outcome] = []

        def gather(outcome: Outcome, now: float) -> None:
            outcomes.append(outcome)
            if len(outcomes) == self._ranks:
                self._client.finish(Outcome.of_ranks(outcomes), now)

        # The first rank comes last, since on a CPU it copies before it tells any later one.
        self._outbox += [Call(rank, op, gather) for rank in reversed(range(self._ranks))]
