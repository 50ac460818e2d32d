"""Stands in for a worker's sockets, threads and model, around the real engine core."""

import functools
from collections import Counter, defaultdict
from types import SimpleNamespace

from decode.policy import DecodePolicy
from engine.protocol.messages import Counters
from engine.scheduling.core import EngineCore
from engine.scheduling.events import (
    Call,
    CallEnded,
    CompileGrammar,
    EncodeImage,
    ImageEncoded,
    LayerCached,
    LoadAdapter,
    PoisonBlock,
    Received,
    RunStep,
    Send,
    StepEnded,
)
from engine.scheduling.output import StepResult
from kvtransfer.handoff.connectors import ReceiveConnector, SendConnector
from kvtransfer.handoff.links import CREDITS_PER_PEER
from kvtransfer.handoff.ops import FetchFrame, Packed, PackFrame, ReleaseFrame, UnpackFrame
from kvtransfer.handoff.protocol import Fingerprint, Remote
from kvtransfer.transports.registry import transport_info
from prefill.policy import PrefillPolicy
from tests.simulator import audit
from tests.simulator.images import POISON, Features, with_features
from tests.simulator.model import Cache, adapted, checksum
from tests.simulator.network import DAMAGED
from tests.simulator.process import Lane, Process
from tests.simulator.world import require

_MATCHER = SimpleNamespace(can_look_ahead=True, mask_s=0.01)


class Worker(Process):
    def __init__(self, world, network, shape, settings, curses, on_poisoned, on_error, collectives):
        """`curses` has the fate of whoever samples a (request id, position)."""
        super().__init__(world, network)
        self.settings, self.name = settings, settings.engine_id
        self.epoch, self.counters = world.name(self.name), Counters()
        self.peers, self._links = {}, {}
        self._shape, self._curses, self._on_poisoned = shape, curses, on_poisoned
        self._on_error, self._collectives = on_error, collectives
        self.cache = Cache(shape, settings.engine)
        self._steps, self._copies, self._grammars = Lane(self), Lane(self), Lane(self)
        self._adapter_reads, self._lora_slots = Lane(self), {}
        self._encodes = Lane(self)
        self._events = []
        self._sampled = []  # It outlives a step, as the runner's buffer does.
        self.staging = defaultdict(list)
        self.reads = Counter()  # Each holds a landing slot. The keys are the peers' epochs.
        self.fetched = {}
        policy, connector = self.role
        blocks = settings.engine.capacity.blocks
        self.core = EngineCore(settings, self.epoch, blocks, self.counters, policy(settings.engine))
        self.handoff = connector(self.core, Fingerprint.of(settings, "stand-in", "hash"))
        self.core.add_connector(self.handoff)
        network.listen(settings.address, self)

    def turn(self):
        events, self._events = self._events, []
        try:
            actions = self.core.step(events, self.world.now)
        except TimeoutError:  # Another group of its replica is silent, and so the process ends.
            return self._on_error(self)
        for action in actions:
            match action:
                case Send(peer, message, payload):
                    self._send(peer, message, payload)
                case RunStep(output, watched_layers):
                    self.world.totals["lockstep", "dummy steps"] += output.model_input.is_dummy
                    run = functools.partial(self._run, output, watched_layers)
                    self._collectives.enter(self.name, output, run)
                case Call(_, op, then):
                    self._call(op, functools.partial(self._reply, then))
        if any(isinstance(event, StepEnded) for event in events):
            audit.blocks_are_conserved(self)
            audit.cached_blocks_are_final(self)

    def take(self, peer, message, payload=None):
        self.world.note(self.name, "<-", getattr(peer, "host", peer), message)
        self._events.append(Received(peer, None if message is DAMAGED else message, payload))

    def _happens(self, event):
        self.post(lambda: self._events.append(event))

    def _reply(self, then, result):
        self._happens(CallEnded(then, result))

    def _send(self, peer, message, payload):
        if isinstance(peer, bytes | str):
            if link := self.peers.get(peer):
                link.reply(message, payload and payload())
            return
        if peer not in self._links:
            self._links[peer] = self.dial(self.epoch, peer, functools.partial(self.take, peer))
        self._links[peer].send(message)

    def _call(self, op, reply):
        match op:
            case PoisonBlock(block, group):
                self.cache.scrub(block, group)
            case CompileGrammar():
                self._grammars.submit(self._step_s(), reply, _MATCHER)
            case LoadAdapter():
                write = functools.partial(self._steps.submit, self._copy_s(), self._load, op, reply)
                self._adapter_reads.submit(self._step_s(), write)
            case EncodeImage(image):
                require(self.settings.engine.encodes_images, f"{self.name} has no vision tower")
                # A slow one outlasts a handoff's deadline.
                late_s = self.settings.transfer.timeout_s * self.world.befalls("slow step")
                elapsed_s = late_s + self.world.about(self._shape.images.encode_s)
                self._encodes.submit(elapsed_s, self._encode, image, elapsed_s, reply)
            case PackFrame():
                self._copies.submit(self._copy_s(), self._pack, op, reply)
            case FetchFrame() if transport_info(op.frame.transport).is_read_in_place:
                self._map(op, reply)
            case FetchFrame() if op.frame.remote:
                self._start_read(op, reply)
            case FetchFrame():
                self._land(op, op.inline, reply)
            case UnpackFrame():
                self._start_unpack(op, reply)
            case ReleaseFrame(fetch_id):
                frame, _ = self.fetched.pop(fetch_id)
                if frame.remote:
                    self.reads -= Counter([frame.epoch])

    def _run(self, output, watched_layers):
        ends = sorted({*watched_layers, self._shape.layers - 1})
        for first, last in zip([0, *(end + 1 for end in ends)], ends, strict=False):
            layers, is_watched = range(first, last + 1), last in watched_layers
            duration_s = self._step_s() / len(ends)
            self._steps.submit(duration_s, self._compute, output, layers, is_watched)
        sampling_s = self.world.about(self._shape.step_s / 4) if watched_layers else 0
        self._steps.submit(sampling_s, self._sample, output)

    def _compute(self, output, layers, is_watched):
        if output.model_input.is_dummy:
            return
        if layers.start == 0:
            self.cache.update_tables(output.model_input)
        slots = output.model_input.adapter_slots or [None] * len(output.rows)
        for row, slot in zip(output.rows, slots, strict=True):
            require(row.matcher or not row.params.grammar, f"{row.key} runs without its grammar")
            token_ids = row.token_ids
            if row.feed_row >= 0:
                token_ids = [self._sampled[row.feed_row], *row.draft]
            if row.images:
                token_ids = with_features(row, token_ids, self._shape.images.bidirectional_tokens)
            for layer in layers:
                self.cache.write(layer, row, adapted(token_ids, self._lora_slots.get(slot)))
        if is_watched:
            self._happens(LayerCached(output, layers[-1]))

    def _sample(self, output):
        samples = [0] if output.model_input.is_dummy else []
        for row in () if samples else output.rows:
            for ahead in range(row.sample_count):
                curse = self._curses.get((row.key.request_id, row.samples + ahead))
                if curse == "poison":
                    self._on_poisoned(self)
                    return
                samples.append(-1 if curse == "nan" else self.cache.sample(row, ahead))
        self._sampled[: len(samples)] = samples
        elapsed_s = self._shape.step_s * (0.8 + 0.2 * output.tokens)
        self._happens(StepEnded(output, StepResult(samples), elapsed_s))

    def _load(self, op, reply):
        self.world.totals["adapters", "replaced" if op.slot in self._lora_slots else "loaded"] += 1
        self._lora_slots[op.slot] = op.adapter
        reply("")

    def _encode(self, image, elapsed_s, reply):
        if image.data == POISON:
            self.world.totals["images", "killed a worker"] += 1
            return self._on_poisoned(self)
        self.world.totals["images", "encoded"] += 1
        reply(ImageEncoded(Features(image.data), elapsed_s))

    def _pack(self, op, reply):
        data = self.cache.pack(op.location, op.extent)
        self.staging[op.slot][: len(data)] = data
        if op.transport != "zmq":
            reply(Packed(checksum(data), Remote(self.name, op.slot)))
        else:  # The slot is read when the frame is sent, as a view of it would be.
            reply(Packed(checksum(data), None, lambda: self.staging[op.slot][: len(data)]))

    def _start_read(self, op, reply):
        self.reads[op.frame.epoch] += 1
        if self.reads[op.frame.epoch] > CREDITS_PER_PEER:
            return self._land(op, None, reply)
        # A late one outlasts its lease, and so finds another frame in the slot.
        late_s = self.settings.transfer.timeout_s * self.world.befalls("late read")
        self.world.after(late_s + self._copy_s(), self._read, op, reply)

    def _read(self, op, reply):
        frame, data = op.frame, None
        size = self.cache.count_values(frame.extent)
        for owner in self.network.listeners.values():
            if owner.name == frame.remote.segment:
                data = (owner.staging[frame.remote.address] + [0] * size)[:size]
        self._land(op, data, reply)

    def _land(self, op, data, reply):
        if data and self.world.befalls("failed read"):
            data = None
        if data and self.world.befalls("corruption"):
            data[self.world.chance.randrange(len(data))] ^= 1
        self.fetched[op.fetch_id] = op.frame, lambda: data
        reply(data is not None)

    def _map(self, op, reply):
        """The slot outlives its owner, who may also give it to another frame at any time."""
        frame, size = op.frame, self.cache.count_values(op.frame.extent)
        owners = [x for x in self.network.listeners.values() if x.epoch == frame.epoch]
        slots = [owner.staging[frame.remote.address] for owner in owners]
        self.fetched[op.fetch_id] = frame, lambda: slots[0][:size]
        reply(bool(slots) and not self.world.befalls("failed read"))

    def _start_unpack(self, op, reply):
        """The checksum is taken first, and a frame is written whether or not that holds."""
        frame, read = self.fetched[op.fetch_id]
        is_intact, duration_s = checksum(read()) == frame.checksum, self._copy_s()
        if transport_info(frame.transport).is_read_in_place:
            duration_s += self.settings.transfer.timeout_s * self.world.befalls("late read")

        def unpack():
            self.cache.unpack(read(), op.location, frame.extent)
            reply(is_intact)

        self._copies.submit(duration_s, unpack)

    def _step_s(self):
        return self.world.about(0.8 if self.world.befalls("slow step") else self._shape.step_s)

    def _copy_s(self):
        return self.world.about(0.8 if self.world.befalls("slow copy") else self._shape.copy_s)


class PrefillWorker(Worker):
    role = PrefillPolicy, SendConnector


class DecodeWorker(Worker):
    role = DecodePolicy, ReceiveConnector
