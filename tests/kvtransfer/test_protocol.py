"""Both ends of the handoff, joined in memory on a clock of our own."""

import random
from collections import Counter

import msgspec
import pytest

from engine.models.spec import KVSpec, LatentSpec
from engine.protocol.address import Address
from engine.protocol.messages import AttemptId, Source, Token
from kvtransfer.handoff import links, receiver, sender
from kvtransfer.handoff.layout import Layout
from kvtransfer.handoff.links import CREDITS_PER_PEER, Links
from kvtransfer.handoff.protocol import Ask, Commit, Credit, Ended, Fingerprint, Frame

# 16 layers in 8 groups, with 64 tokens to a frame.
FINGERPRINT = Fingerprint(1, "float32", (KVSpec(16, 256, "float32"),) * 16, "zmq", "model")
KEY, PREFILL, TIMEOUT_S = AttemptId("a"), Address("127.0.0.1", 28000), 10
FIRST = Token(KEY, 0, 42)
ZMQ = Links()


class Link:
    def __init__(self, decode_fingerprint=FINGERPRINT, offers=(ZMQ, ZMQ)):
        self.now = 0.0
        self.sender = sender.Sender(FINGERPRINT, "epoch", TIMEOUT_S, offers[0])
        self.receiver = receiver.Receiver(decode_fingerprint, TIMEOUT_S, offers[1])
        self.fetching = []
        self.written, self.prefill_ended, self.decode_ended = [], [], []

    def open(self, start=0, end=100, epoch="epoch"):
        self.sender.open(KEY, end, self.now)
        self.receiver.open(KEY, Source(PREFILL, epoch), start, end, self.now)

    def prefill(self, tokens=100, groups=range(8), is_last=True):
        for group in groups:
            self.sender.advance(KEY, group, tokens)
        if is_last:
            self.sender.finish(FIRST)

    def turn(self, alter=lambda message: message, land=True):
        """`alter` may change a message on its way, or drop it by returning None."""
        for action in self.receiver.poll(self.now):
            if isinstance(action, Ended):
                self.decode_ended.append(action)
            elif message := alter(action.message):
                self.sender.receive(b"decode", message, self.now)
        for action in self.sender.poll(self.now):
            if isinstance(action, Ended):
                self.prefill_ended.append(action)
            elif isinstance(action, sender.Pack):
                header = action.key, "epoch", action.serial, action.extent, 0
                self.deliver(alter(Frame(*header, transport=action.transport)))
            else:
                self.deliver(alter(action.message))
        while land and self.fetching:
            self.land(self.fetching.pop())  # Reads may finish in any order.

    def deliver(self, message):
        if isinstance(message, Frame):
            if self.receiver.offered(PREFILL, message, self.now):
                self.fetching.append(message)
        elif message:
            self.receiver.receive(PREFILL, message, self.now)

    def land(self, frame, failure=None):
        if frame.key in self.receiver and not failure:
            self.written += [(n, t) for n in frame.extent.layers for t in frame.extent.tokens]
        self.receiver.landed(PREFILL, frame, failure)

    def run(self, turns=12, seconds_each=0.0, **options):
        for _ in range(turns):
            self.turn(**options)
            self.now += seconds_each

    def assert_succeeded(self, start=0, end=100):
        assert sorted(self.written) == [(n, t) for n in range(16) for t in range(start, end)]
        assert (self.prefill_ended, self.decode_ended) == ([Ended(KEY)], [Ended(KEY, first=FIRST)])
        assert len(self.sender) == len(self.receiver) == 0

    def assert_failed(self, reason):
        for [ended] in (self.prefill_ended, self.decode_ended):
            assert reason in ended.failure
        assert len(self.sender) == len(self.receiver) == 0


@pytest.mark.parametrize("start", [0, 48, 99])
def test_exactly_the_tokens_that_decode_lacks_arrive_once(start):
    link = Link()
    link.open(start)
    link.prefill(40, is_last=False)
    link.run()
    link.prefill()
    link.run()
    link.assert_succeeded(start)


def test_a_layer_group_lands_while_later_ones_are_still_computed():
    link = Link()
    link.open()
    link.prefill(groups=[0], is_last=False)
    link.run()
    assert {layer for layer, _ in link.written} == {0, 1}
    assert link.decode_ended == []


def test_an_ask_that_overtakes_its_request_is_parked():
    link = Link()
    link.receiver.open(KEY, Source(PREFILL, "epoch"), 0, 100, 0)
    link.run()
    link.sender.open(KEY, 100, 0)
    link.prefill()
    link.run()
    link.assert_succeeded()


def test_a_request_that_comes_after_its_abort_ends_at_once():
    link = Link()
    link.receiver.open(KEY, Source(PREFILL, "epoch"), 0, 100, 0)
    link.run(turns=3, seconds_each=TIMEOUT_S / 2)
    link.sender.open(KEY, 100, link.now)
    link.run()
    assert "gave up" in link.prefill_ended[0].failure


def test_the_commit_waits_for_frames_that_are_still_being_read():
    link = Link()
    link.open(end=10)
    link.prefill(10)
    link.turn()
    link.run(land=False)
    assert link.fetching
    assert link.decode_ended == link.prefill_ended == []
    link.run()
    link.assert_succeeded(end=10)


def test_a_frame_that_lands_after_a_cancel_is_not_written_and_returns_its_credit():
    link = Link()
    link.open()
    link.prefill()
    link.turn(land=False)
    link.receiver.cancel(KEY)
    link.run()
    assert link.written == []
    link.sender.cancel(KEY, link.now)
    link.sender.open(other := AttemptId("b"), 1000, 0)
    link.sender.receive(b"decode", Ask(other, FINGERPRINT, 0, 1000), 0)
    link.sender.advance(other, 0, 1000)
    assert len(link.sender.poll(0)) == CREDITS_PER_PEER


def start_sending(prefill, peer):
    prefill.open(key := AttemptId(peer.decode()), 1000, 0)
    prefill.receive(peer, Ask(key, FINGERPRINT, 0, 1000), 0)
    prefill.advance(key, 0, 1000)
    return prefill.poll(0)


def test_any_number_of_stalled_peers_hold_only_their_own_credits_and_slots():
    prefill, slots = Link().sender, []
    for peer in (b"%d" % number for number in range(20)):
        packs = start_sending(prefill, peer)
        assert [pack.peer for pack in packs] == [peer] * CREDITS_PER_PEER
        slots += [pack.slot for pack in packs]
    assert slots == list(range(20 * CREDITS_PER_PEER))


def test_a_peer_is_stalled_if_it_owes_an_answer_and_not_if_it_is_slow_or_owes_none():
    prefill = Link().sender
    start_sending(prefill, b"takes no frame")
    prefill.open(AttemptId("never asks"), 1000, 0)
    for name, start in (("never acknowledges", 1000), ("waits its turn", 0)):
        prefill.open(key := AttemptId(name), 1000, 0)
        prefill.receive(name.encode(), Ask(key, FINGERPRINT, start, 1000), 0)
    prefill.finish(Token(AttemptId("never acknowledges"), 0, 42))
    serial = start_sending(prefill, b"slow")[-1].serial
    prefill.receive(b"slow", Credit(serial), sender.STALL_S / 2)

    def failed(now):
        prefill.fail_stalled(now)
        return {a.key.request_id for a in prefill.poll(now) if isinstance(a, Ended)}

    assert failed(0.9 * sender.STALL_S) == set()
    assert failed(sender.STALL_S) == {"takes no frame", "never asks", "never acknowledges"}


def test_a_longer_timeout_gives_a_peer_longer_before_it_counts_as_stalled():
    prefill = sender.Sender(FINGERPRINT, "epoch", 150, ZMQ)
    start_sending(prefill, b"takes no frame")
    for now, failures in ((9.9, 0), (10.1, 1)):
        prefill.fail_stalled(now)
        assert sum(isinstance(action, Ended) for action in prefill.poll(now)) == failures


def test_a_slow_prefill_outlasts_the_timeout():
    link = Link()
    link.open()
    link.run(turns=100, seconds_each=1)
    link.prefill()
    link.run()
    link.assert_succeeded()


@pytest.mark.parametrize("turns_before_the_cut", range(6))
def test_each_side_ends_alone_when_the_link_is_cut(turns_before_the_cut):
    link = Link()
    link.open(end=200)
    link.prefill(200)
    link.run(turns_before_the_cut)
    link.run(turns=TIMEOUT_S + 2, seconds_each=1, alter=lambda message: None)
    link.assert_failed("worker")


def test_a_bad_checksum_fails_both_sides():
    link = Link()
    link.open()
    link.prefill()
    link.turn(land=False)
    link.land(link.fetching.pop(0), "a frame failed its checksum")
    link.run()
    link.assert_failed("checksum")
    assert link.written == []


@pytest.mark.parametrize(("serial", "reason"), [(1, "a frame was lost"), (16, "without all")])
def test_a_lost_frame_never_ends_in_a_commit(serial, reason):
    link = Link()
    link.open()
    link.prefill()
    link.run(alter=lambda m: None if isinstance(m, Frame) and m.serial == serial else m)
    link.assert_failed(reason)


@pytest.mark.parametrize("change", [{"end": 101}, {"end": 0}, {"end_layer": 3}, {"end_head": 8}])
def test_a_frame_outside_the_request_is_refused(change):
    def alter(message):
        if isinstance(message, Frame):
            extent = msgspec.structs.replace(message.extent, **change)
            return msgspec.structs.replace(message, extent=extent)
        return message

    link = Link()
    link.open()
    link.prefill()
    link.run(alter=alter)
    link.assert_failed("out of range")
    assert link.written == []


def test_frames_from_another_epoch_are_refused():
    link = Link()
    link.open(epoch="older")
    link.prefill()
    link.run()
    link.assert_failed("restarted")


@pytest.mark.parametrize(
    "change",
    [
        {"protocol": 2},
        {"dtype": "bfloat16"},
        {"model": "other"},
        {"cache": FINGERPRINT.cache[:8]},
        {"generation": 1},
    ],
)
def test_workers_that_differ_move_no_bytes(change):
    link = Link(msgspec.structs.replace(FINGERPRINT, **change))
    link.open()
    link.prefill()
    link.run()
    link.assert_failed(f"differ in {next(iter(change))}")
    assert link.written == []


def test_with_random_loss_decode_commits_only_a_whole_cache_and_both_sides_end():
    outcomes = set()
    for seed in range(200):
        link, chance = Link(), random.Random(seed)
        link.open()
        link.prefill()
        link.run(60, 1, alter=lambda m, chance=chance: None if chance.random() < 0.03 else m)
        [ended], [_] = link.decode_ended, link.prefill_ended
        outcomes.add(ended.first)
        assert not ended.first or len(set(link.written)) == 1600, seed
    assert outcomes == {None, FIRST}


def test_a_commit_from_another_worker_is_ignored():
    link = Link()
    link.open(start=100)
    link.receiver.receive(Address("127.0.0.1", 28100), Commit(KEY, "epoch", FIRST), 0)
    link.run()
    assert link.decode_ended == []


def test_a_frame_holds_at_least_one_token_of_the_widest_model():
    layout = Layout((KVSpec(128, 256, "float32"),) * 160)
    extent = layout.next_extent(next(iter(layout.lanes)), 5, 99)
    assert (extent.tokens, layout.size_bytes(extent)) == (range(5, 6), layout.least_frame_bytes)


def offer(host, zmq_mib=4, ipc_mib=4):
    return Links(links.Link("zmq", zmq_mib << 20), links.Link("ipc", ipc_mib << 20), host)


@pytest.mark.parametrize(
    ("offers", "transport", "tokens"),
    [
        ((offer("a", 8, 32), offer("a", 16, 16)), "ipc", 256),
        ((offer("a", 8, 32), offer("b", 16, 16)), "zmq", 128),
        ((offer("a", 8, 32), ZMQ), "zmq", 64),  # Decode's ranks are on several hosts.
    ],
)
def test_a_link_has_its_own_transport_and_the_largest_frame_that_both_ends_take(
    offers, transport, tokens
):
    link = Link(offers=offers)
    link.open(end=300)
    link.prefill(300)
    link.turn(land=False)
    assert (link.fetching[0].transport, len(link.fetching[0].extent.tokens)) == (transport, tokens)
    link.run(turns=20)
    link.assert_succeeded(end=300)


@pytest.mark.parametrize("change", [{"transport": "mooncake"}, {"transport": "zmq"}])
def test_a_frame_that_its_transport_cannot_hold_is_refused(change):
    link = Link(offers=[offer("a", 4, 16)] * 2)
    link.open(end=300)
    link.prefill(300)
    link.run(alter=lambda m: msgspec.structs.replace(m, **change) if isinstance(m, Frame) else m)
    link.assert_failed("out of range")
    assert link.written == []


def test_decode_never_starts_from_a_slot_that_was_given_away_while_it_was_read_in_place():
    """Decode freezes between a frame's checksum and its copy, and misses the abort."""
    link = Link(offers=[offer("a")] * 2)
    link.open(end=10)
    link.prefill(10)
    link.turn()
    link.turn(land=False)
    assert len(link.fetching) == CREDITS_PER_PEER
    assert [action.key for action in link.sender.poll(TIMEOUT_S) if isinstance(action, Ended)] == [
        KEY
    ]
    link.run(turns=3, seconds_each=TIMEOUT_S / 2)
    assert [ended.first for ended in link.decode_ended] == [None]


@pytest.mark.parametrize("tp_sizes", [(1, 4), (4, 1), (4, 4), (2, 8)], ids=str)
def test_no_rank_needs_more_slots_than_it_has_credits(tp_sizes):
    specs = (KVSpec(4, 256, "float32"), LatentSpec(512, 64, "float32")) * 8
    fingerprint = msgspec.structs.replace(FINGERPRINT, cache=specs, ranks=tp_sizes)
    prefill, in_flight, chance = (
        sender.Sender(fingerprint, "", TIMEOUT_S, ZMQ),
        [],
        random.Random(0),
    )
    prefill.open(KEY, 5000, 0)
    prefill.receive(b"decode", Ask(KEY, fingerprint, 0, 5000), 0)
    for group in range(8):
        prefill.advance(KEY, group, 5000)
    sent_bytes = most_in_flight = 0
    while in_flight := in_flight + prefill.poll(0):
        most_in_flight = max(most_in_flight, len(in_flight))
        slots = {(pack.extent.sender, pack.slot) for pack in in_flight}
        assert len(slots) == len(in_flight) and max(slot for _, slot in slots) < CREDITS_PER_PEER
        landing = Counter(rank for pack in in_flight for rank in pack.extent.receivers)
        assert max(landing.values()) <= CREDITS_PER_PEER
        pack = in_flight.pop(chance.randrange(len(in_flight)))
        sent_bytes += prefill.layout.size_bytes(pack.extent)
        prefill.receive(b"decode", Credit(pack.serial), 0)
    assert sent_bytes == 5000 * sum(spec.token_bytes for spec in specs)
    assert most_in_flight > CREDITS_PER_PEER or min(tp_sizes) == 1
