"""A peer that has the cluster's secret may still send nonsense. Neither end may act on it."""

import random

import msgspec
from hypothesis import example, given, settings
from hypothesis import strategies as st

from decode.policy import DecodePolicy
from engine.config import TransferSettings
from engine.models.spec import KVSpec
from engine.protocol.address import Address
from engine.protocol.messages import (
    AttemptId,
    Counters,
    Decode,
    Poll,
    ResumeRecord,
    Returned,
    SamplingParams,
    Source,
    Token,
    Tokens,
)
from engine.scheduling.core import EngineCore
from engine.scheduling.events import Call, CallEnded, Received, RunStep, Send
from kvtransfer.handoff.connectors import ReceiveConnector
from kvtransfer.handoff.layout import Extent
from kvtransfer.handoff.links import Link, Links
from kvtransfer.handoff.protocol import (
    Abort,
    Ack,
    Ask,
    Commit,
    Credit,
    Ended,
    Fingerprint,
    Frame,
    KeepAlive,
)
from kvtransfer.handoff.receiver import Receiver
from kvtransfer.handoff.sender import Pack, Sender
from tests.simulator.model import VOCABULARY
from tests.simulator.shape import Shape

# Two layers in two groups, with four tokens to a frame.
LAYERS, HEADS, START, END, SLOTS = 2, 4096, 2, 8, 4
FINGERPRINT = Fingerprint(1, "float32", (KVSpec(HEADS, 32, "float32"),) * LAYERS, "zmq", "model")
KEY, OTHER, PREFILL, TIMEOUT_S = AttemptId("a"), AttemptId("b"), Address("prefill", 1), 10
FIRST = Token(KEY, 0, 42)
FRAMES = [
    Frame(KEY, "epoch", 10 * layer + start, Extent(layer, layer + 1, start, end, 0, HEADS), 0)
    for layer in range(LAYERS)
    for start, end in [(START, 6), (6, END)]
]
fuzz = settings(derandomize=True, database=None, deadline=None, max_examples=200)

NUMBERS = st.integers(-1, END + 2) | st.sampled_from([-(2**63), 2**31, 2**63, 2**64 - 1])
KEYS, EPOCHS = st.sampled_from([KEY, KEY, OTHER]), st.sampled_from(["epoch", "epoch", "old"])
NUMBERED = [name for name in Extent.__struct_fields__ if name != "kind"]
CHANGES = st.dictionaries(st.sampled_from(NUMBERED), NUMBERS, max_size=2)


def altered(frame, changes, serial, kind):
    extent = msgspec.structs.replace(frame.extent, kind=kind, **changes)
    return msgspec.structs.replace(frame, extent=extent, serial=serial)


TO_RECEIVER = st.one_of(
    st.builds(
        altered, st.sampled_from(FRAMES), CHANGES, NUMBERS, st.sampled_from(["kv", "kv", ""])
    ),
    st.builds(Frame, KEYS, EPOCHS, NUMBERS, st.builds(Extent, *[NUMBERS] * 6), NUMBERS),
    st.builds(Commit, KEYS, EPOCHS, st.builds(Token, KEYS, NUMBERS, NUMBERS)),
    st.builds(KeepAlive, KEYS),
    st.builds(Abort, KEYS, st.text(max_size=1)),
)
FINGERPRINTS = st.sampled_from([FINGERPRINT] * 3 + [msgspec.structs.replace(FINGERPRINT, cache=())])
LINK = st.builds(Link, st.sampled_from(["zmq", "ipc", ""]), NUMBERS)
LINKS = st.builds(Links, LINK, st.none() | LINK)
TO_SENDER = st.one_of(
    st.builds(Ask, KEYS, FINGERPRINTS, NUMBERS, st.just(END) | NUMBERS, LINKS),
    st.builds(Credit, NUMBERS),
    st.builds(Ack, KEYS),
    st.builds(Abort, KEYS, st.text(max_size=1)),
)


@fuzz
@given(
    st.lists(st.tuples(st.integers(0, 5), st.booleans(), TO_RECEIVER), max_size=3),
    st.lists(st.sampled_from([1, 2]), min_size=len(FRAMES), max_size=len(FRAMES)),
    st.integers(0, len(FRAMES)),
)
@example([], [1, 1, 1, 1], 1)  # One serial for all, and the commit overtakes the last.
def test_decode_writes_only_what_it_asked_for_and_commits_only_all_of_it(edits, serials, slow):
    """A true handoff has messages added or replaced, and its last `slow` frames land late."""
    frames = zip(FRAMES, serials, strict=True)
    script = [msgspec.structs.replace(frame, serial=serial) for frame, serial in frames]
    script.append(Commit(KEY, "epoch", FIRST))
    for at, replaces, message in edits:
        script[at : at + replaces] = [message]
    receiver, fetching, written, ends = Receiver(FINGERPRINT, TIMEOUT_S, Links()), [], [], []
    asked = [(layer, token) for layer in range(LAYERS) for token in range(START, END)]

    def land(frame):
        written.extend((layer, t) for layer in frame.extent.layers for t in frame.extent.tokens)
        receiver.landed(PREFILL, frame, None)

    def poll(now):
        for ended in (action for action in receiver.poll(now) if isinstance(action, Ended)):
            ends.append(ended)
            if ended.failure is None:
                assert sorted(written) == asked

    receiver.open(KEY, Source(PREFILL, "epoch"), START, END, 0)
    for message in script:
        if not isinstance(message, Frame):
            receiver.receive(PREFILL, message, 0)
        elif receiver.offered(PREFILL, message, 0):
            extent = message.extent
            assert 0 <= extent.first_layer < extent.end_layer <= LAYERS
            assert START <= extent.start < extent.end <= END
            assert receiver.layout.size_bytes(extent) <= receiver.layout.least_frame_bytes
            fetching.append(message)
        while len(fetching) > slow:
            land(fetching.pop(0))
        poll(0)
    for frame in fetching:
        land(frame)
        poll(0)
    poll(TIMEOUT_S)
    assert [ended.key for ended in ends] == [KEY]
    assert len(written) == len(set(written))
    assert len(receiver) == 0


@fuzz
@given(st.lists(st.tuples(st.sampled_from([b"one", b"two"]), TO_SENDER), max_size=8), st.data())
def test_prefill_reads_only_what_it_has_computed_and_gets_its_slots_back(script, data):
    sender, actions = Sender(FINGERPRINT, "epoch", TIMEOUT_S, Links()), []
    opens_at = data.draw(st.integers(0, len(script)))
    for index, item in enumerate([*script, None]):
        if index == opens_at:
            sender.open(KEY, END, 0)
            for group in range(LAYERS):
                sender.advance(KEY, group, END)
            sender.finish(FIRST)
        if item:
            sender.receive(*item, 0)
        actions += sender.poll(0)
    actions += sender.poll(TIMEOUT_S)
    for pack in (action for action in actions if isinstance(action, Pack)):
        assert pack.key == KEY
        assert 0 <= pack.extent.start < pack.extent.end <= END
        assert pack.extent.layers in sender.layout.groups
    assert [action.key for action in actions if isinstance(action, Ended)] == [KEY]

    sender.open(fresh := AttemptId("fresh"), 99, TIMEOUT_S)
    sender.receive(b"one", Ask(fresh, FINGERPRINT, 0, 99), TIMEOUT_S)
    sender.advance(fresh, 0, 99)
    assert sorted(pack.slot for pack in sender.poll(TIMEOUT_S)) == list(range(SLOTS))


@settings(fuzz, max_examples=30)
@given(NUMBERS)
@example(-1)
@example(VOCABULARY - 1)
@example(VOCABULARY)
def test_a_commits_token_reaches_the_model_only_if_it_is_in_the_vocabulary(token_id):
    drawn = Shape(random.Random(0)).settings("decode", "decode")
    worker_settings = msgspec.structs.replace(drawn, transfer=TransferSettings(1))
    policy = DecodePolicy(worker_settings.engine)
    core = EngineCore(worker_settings, "decode", 9, Counters(), policy)
    core.add_connector(ReceiveConnector(core, FINGERPRINT))
    request = Decode(KEY, ResumeRecord((1,), SamplingParams(9)), Source(PREFILL, "epoch"))
    core.step([Received(b"router", Poll()), Received(b"router", request)], 0)
    extents = [Extent(layer, layer + 1, 0, 1, 0, HEADS) for layer in range(LAYERS)]
    messages = [Frame(KEY, "epoch", serial, extent, 0) for serial, extent in enumerate(extents)]
    messages.append(Commit(KEY, "epoch", Token(KEY, 0, token_id)))
    events, actions = [Received(PREFILL, message, b"bytes") for message in messages], []
    while events:  # Every fetch and every copy succeeds.
        actions += (latest := core.step(events, 0))
        events = [CallEnded(a.then, True) for a in latest if isinstance(a, Call) and a.then]
    is_known = 0 <= token_id < VOCABULARY
    [told] = [a.message for a in actions if isinstance(a, Send) and a.peer == b"router"]
    assert isinstance(told, Tokens if is_known else Returned)
    assert any(isinstance(a, RunStep) for a in actions) == bool(core.pool.held) == is_known
