"""The KV store's connector: a prompt pauses for its lookup, and then for its fetch.

The lookup needs no blocks, so a prompt that the store lacks is still admitted as late as possible.
"""

from engine.protocol.kv_store import StoreCounters
from engine.protocol.messages import AttemptId, Request
from engine.scheduling.connector import KVConnector
from engine.scheduling.core import EngineCore
from engine.scheduling.events import Call
from engine.scheduling.output import SchedulerOutput
from engine.scheduling.sequence import Sequence
from kvtransfer.store.client import FetchEnded, Found, Landed, StoreClient
from kvtransfer.store.ops import Outcome, StoreOp


class StoreConnector(KVConnector):
    def __init__(self, core: EngineCore, is_up: bool) -> None:
        self._scheduler, self._pool, self._outbox = core.scheduler, core.pool, core.outbox
        self._ranks = core.settings.engine.shard.ranks
        self._block_size = core.scheduler.capacity.block_size
        self._counters = core.counters.kv_store = StoreCounters(is_up=is_up)
        self._client = StoreClient(core.settings, core.pool, self._counters)
        self._lookup_starts: dict[AttemptId, int] = {}  # The first block of each open lookup.
        self._stored_ends: dict[AttemptId, int] = {}  # Where each hit ends, until admission.
        self._offered_ends: dict[AttemptId, int] = {}
        self._fetching: Sequence | None = None

    def on_request(self, request: Request, sequence: Sequence, now: float) -> None:
        prefix = list(self._scheduler.prefix(sequence))
        cached = len(self._pool.find(prefix))
        if cached < len(prefix) and self._client.look_up(sequence.key, prefix[cached:], now):
            self._lookup_starts[sequence.key] = cached

    def on_step_timed(self, output: SchedulerOutput, elapsed_s: float) -> None:
        self._client.costs.computed(output.tokens, elapsed_s)

    def poll(self, now: float) -> bool:
        actions = self._client.poll(now)
        for action in actions:
            match action:
                case Found(key, blocks):
                    start = self._lookup_starts.pop(key, None)
                    if start is not None and blocks:
                        self._stored_ends[key] = start + blocks
                case Landed(blocks):
                    sequence = self._fetching
                    if sequence and self._scheduler.running.get(sequence.key) is sequence:
                        self._counters.hit_tokens += blocks * self._block_size
                        self._scheduler.load_blocks(sequence, blocks)
                case FetchEnded():
                    assert self._fetching is not None
                    self._scheduler.unpin(self._fetching)
                    self._fetching = None
                case _:
                    self._call_every_rank(action)
        return bool(actions)

    def external_blocks(self, sequence: Sequence) -> int:
        return self._stored_ends.get(sequence.key, 0)

    def holds_back(self, sequence: Sequence) -> bool:
        if sequence.key in self._lookup_starts or sequence is self._fetching:
            return True
        # Fetches take turns, and this one may find in the cache what the one before has brought.
        if self._fetching and (end := self._stored_ends.get(sequence.key)):
            return len(self._pool.find(self._scheduler.prefix(sequence))) < end
        return False

    def on_admitted(self, sequence: Sequence) -> None:
        if wanted := range(sequence.cached_blocks, self._stored_ends.pop(sequence.key, 0)):
            self._fetching = self._scheduler.pin(sequence.key)
            blocks = tuple(sequence.blocks[wanted.start : wanted.stop])
            self._client.fetch(self._hashes(sequence, wanted), blocks)

    def on_chunk_computed(self, sequence: Sequence, end: int) -> None:
        layout = self._client.layout
        # A longer prompt would push its own head out of the store.
        last = min(sequence.cached_blocks, layout.pool_blocks)
        fresh = range(self._offered_ends.get(sequence.key, 0), last)
        # Blocks are offered after the first token, which then pays nothing for it. But in a crowded
        # cache, the next prompt would evict them by then.
        is_crowded = 2 * self._pool.held > self._pool.size
        is_due = end >= sequence.prefill_end or (is_crowded and len(fresh) >= layout.piece_blocks)
        if fresh and is_due:
            self._offered_ends[sequence.key] = fresh.stop
            self._client.offer(self._hashes(sequence, fresh))

    def on_ended(self, key: AttemptId) -> None:
        self._client.cancel_lookup(key)
        if self._fetching and self._fetching.key == key:
            self._client.end_fetch()
        for table in (self._lookup_starts, self._stored_ends, self._offered_ends):
            table.pop(key, None)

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
