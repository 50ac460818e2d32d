"""What stands in for prefill/worker.py and decode/worker.py, around the real roles."""

import functools
from collections import defaultdict, deque
from types import SimpleNamespace

from decode.core import DecodeCore
from engine.protocol.messages import Counters
from engine.scheduling.output import StepResult
from kvtransfer.handoff.layout import slot_shape
from kvtransfer.handoff.protocol import Fingerprint, Frame, Remote
from prefill.core import PrefillCore
from tests.simulator import audit
from tests.simulator.model import Cache, checksum
from tests.simulator.network import DAMAGED
from tests.simulator.process import Lane, Process
from tests.simulator.world import require

_GUIDE = SimpleNamespace(can_look_ahead=True)


class Worker(Process):
    def __init__(self, world, network, shape, settings, curses, on_poisoned):
        """`curses` has the fate of whoever samples a (request id, position)."""
        super().__init__(world, network)
        self.settings, self.name = settings, settings.engine_id
        self.epoch, self.counters = world.name(self.name), Counters()
        self.peers = {}
        self._shape, self._curses, self._on_poisoned = shape, curses, on_poisoned
        self._cache = Cache(shape.layers, settings.engine.capacity)
        self.scrub = self._cache.scrub
        self._steps, self._copies, self._grammars = Lane(self), Lane(self), Lane(self)
        self._sampled = []  # It outlives a step, as the runner's buffer does.
        self.role = self._make_role(Fingerprint.of(settings, "stand-in", "hash"))
        network.listen(settings.address, self)

    def turn(self):
        self.role.turn(self.world.now)

    def take(self, peer, message):
        self.world.note(self.name, "<-", peer, message)
        if message is DAMAGED:
            self.role.reject(peer, self.world.now)
        else:
            self.role.take(peer, message, self.world.now)

    def send(self, peer, message, payload=None):
        if link := self.peers.get(peer):
            link.reply(message, payload)

    def compile(self, record, then):
        self._grammars.submit(self._step_s(), self.post, then, _GUIDE)

    def _compute(self, plan, layers):
        for row in plan.rows:
            require(row.matcher or not row.params.grammar, f"{row.key} runs without its grammar")
            token_ids = row.token_ids
            if row.feed_row >= 0:
                token_ids = [self._sampled[row.feed_row], *row.draft]
            for layer in layers:
                self._cache.write(layer, row, token_ids)

    def _end_step(self, plan, then):
        samples = []
        for row in plan.rows:
            for ahead in range(row.sample_count):
                curse = self._curses.get((row.key.request_id, row.samples + ahead))
                if curse == "poison":
                    self._on_poisoned(self)
                    return
                samples.append(-1 if curse == "nan" else self._cache.sample(row, ahead))
        self._sampled[: len(samples)] = samples
        self.post(self._record, plan, then, samples)

    def _record(self, plan, then, samples):
        self.role.timed(plan, self._shape.step_s)
        then(StepResult(samples))
        audit.blocks_are_conserved(self)
        size = self.settings.engine.capacity.block_size
        for sequence in self.role.scheduler.running.values():
            # Its last token has not been through the model, so a guess may lie in that slot.
            is_settled = sequence.published * size < len(sequence.tokens)
            require(is_settled, f"{sequence.key} has published a block that may still change")

    def _step_s(self):
        return self.world.about(0.8 if self.world.befalls("slow step") else self._shape.step_s)

    def _copy_s(self):
        return self.world.about(0.8 if self.world.befalls("slow copy") else self._shape.copy_s)


class PrefillWorker(Worker):
    def _make_role(self, fingerprint):
        self.staging = defaultdict(list)
        return PrefillCore(self, fingerprint)

    def run(self, plan, then):
        groups = self.role.layout.groups
        for index in range(len(groups)):
            self._steps.submit(self._step_s() / len(groups), self._compute_group, plan, index)
        self._steps.submit(self.world.about(self._shape.step_s / 4), self._end_step, plan, then)

    def offer(self, pack, room, packed):
        self._copies.submit(self._copy_s(), self._pack, pack, room.blocks, packed)

    def send_after_frames(self, peer, message):
        self._copies.submit(0, self.post, self.send, peer, message)

    def _compute_group(self, plan, index):
        self._compute(plan, self.role.layout.groups[index])
        self.post(self.role.announce, plan, index)

    def _pack(self, pack, blocks, packed):
        data = self._cache.pack(blocks, pack.extent)
        self.staging[pack.slot][: len(data)] = data
        remote = Remote(self.name, pack.slot) if self.settings.transfer.mooncake else None
        frame = Frame(pack.key, self.epoch, pack.serial, pack.extent, checksum(data), remote)

        def send():
            packed()
            self.send(pack.peer, frame, None if remote else self.staging[pack.slot][: len(data)])

        self.post(send)


class DecodeWorker(Worker):
    def _make_role(self, fingerprint):
        self._links = {}
        self.landing_slots, _ = slot_shape(self.settings)
        self.reads = 0  # Each holds a landing slot.
        self._backlog = deque()
        return DecodeCore(self, fingerprint)

    def run(self, plan, then):
        self._steps.submit(self._step_s(), self._step, plan, then)

    def send_to(self, source, message):
        if source not in self._links:
            take = functools.partial(self._take_from, source)
            self._links[source] = self.dial(self.epoch, source, take)
        self._links[source].send(message)

    def fetch(self, source, frame, inline, size_bytes, landed):
        if frame.remote:
            self._backlog.append((frame, landed))
            self._start_reads()
        else:
            landed(self._in_transit(inline), lambda: None)

    def unpack(self, data, frame, room, then):
        self._copies.submit(self._copy_s(), self._unpack, data, frame, room.blocks, then)

    def _step(self, plan, then):
        self._compute(plan, range(self._shape.layers))
        self._end_step(plan, then)

    def _take_from(self, source, message, payload):
        self.world.note(self.name, "<-", source.host, message)
        if message is DAMAGED:
            self.role.reject(None, self.world.now)
        else:
            self.role.take_from(source, message, payload, self.world.now)

    def _start_reads(self):
        while self._backlog and self.reads < self.landing_slots:
            self.reads += 1
            # A late one outlasts its loan, and so finds another frame in the slot.
            late_s = self.settings.transfer.timeout_s * self.world.befalls("late read")
            self.world.after(late_s + self._copy_s(), self._read, *self._backlog.popleft())

    def _read(self, frame, landed):
        data, size = None, len(frame.extent.layers) * len(frame.extent.tokens)
        for owner in self.network.listeners.values():
            if owner.name == frame.remote.segment:
                data = (owner.staging[frame.remote.address] + [0] * size)[:size]
        self.post(landed, data and self._in_transit(data), self._end_read)

    def _end_read(self):
        self.reads -= 1
        self._start_reads()

    def _in_transit(self, data):
        if self.world.befalls("failed read"):
            return None
        if self.world.befalls("corruption"):
            data[self.world.chance.randrange(len(data))] ^= 1
        return data

    def _unpack(self, data, frame, blocks, then):
        if is_intact := checksum(data) == frame.checksum:
            self._cache.unpack(data, blocks, frame.extent)
        self.post(then, is_intact)
