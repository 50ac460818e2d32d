"""Whatever bytes arrive, a decoder gives a message or a WireError."""

import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.protocol import wire
from engine.protocol.messages import Cancel, Decode, Poll, Prefill, Report, Returned, Tokens
from kvtransfer.handoff.protocol import Abort, Ack, Ask, Commit, Credit, Frame, KeepAlive

KINDS = (
    *(Prefill, Decode, Cancel, Poll, Tokens, Returned, Report),
    *(Ask, Frame, Credit, KeepAlive, Commit, Ack, Abort),
)
SECRET = "secret"
DECODER = wire.Decoder(
    (Prefill | Decode | Cancel | Poll | Tokens | Returned | Report)
    | (Ask | Frame | Credit | KeepAlive | Commit | Ack | Abort),
    SECRET,
)
fuzz = settings(derandomize=True, database=None, deadline=None, max_examples=100)

INTEGERS, TEXTS = st.integers(-(2**63), 2**64 - 1), st.text(max_size=5)
JUNK = st.recursive(
    st.none() | st.booleans() | INTEGERS | st.floats() | TEXTS | st.binary(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(TEXTS | INTEGERS, inner, max_size=3)
    ),
    max_leaves=4,
)


def values_of(kind):
    """Follows the messages' own types, so that a new field is covered at once."""
    types = msgspec.inspect
    match kind:
        case types.StructType(cls=cls, fields=fields):
            return st.builds(cls, *(values_of(field.type) for field in fields))
        case types.UnionType(types=options):
            return st.one_of(*map(values_of, options))
        case types.ListType(item_type=item):
            return st.lists(values_of(item), max_size=2)
        case types.VarTupleType(item_type=item):
            return st.lists(values_of(item), max_size=2).map(tuple)
        case types.TupleType(item_types=items):
            return st.tuples(*map(values_of, items))
        case types.DictType(key_type=key, value_type=value):
            return st.dictionaries(values_of(key), values_of(value), max_size=2)
        case types.LiteralType(values=options):
            return st.sampled_from(options)
    return {
        types.IntType: INTEGERS,
        types.StrType: TEXTS,
        types.BytesType: st.binary(max_size=16),
        types.FloatType: st.floats(allow_nan=False),
        types.BoolType: st.booleans(),
        types.NoneType: st.none(),
    }[type(kind)]


MESSAGES = st.one_of(*(values_of(msgspec.inspect.type_info(kind)) for kind in KINDS))


def signed(body):
    """As a peer with the secret and a bug would send it."""
    return wire.encode(msgspec.Raw(body), SECRET)


def assert_refused_or_sound(data):
    with contextlib.suppress(wire.WireError):
        message = DECODER.decode(data)
        again = wire.encode(message, SECRET)
        assert isinstance(message, KINDS)
        assert wire.encode(DECODER.decode(again), SECRET) == again


@fuzz
@given(MESSAGES)
def test_every_message_survives_a_round_trip_but_only_within_its_cluster(message):
    assert DECODER.decode(wire.encode(message, SECRET)) == message
    with pytest.raises(wire.WireError, match="not from this cluster"):
        DECODER.decode(wire.encode(message, "another"))


@fuzz
@given(st.binary(max_size=64), st.booleans())
def test_unsigned_bytes_are_refused(data, has_version):
    with pytest.raises(wire.WireError):
        DECODER.decode(bytes([wire.PROTOCOL_VERSION] * has_version) + data)


@fuzz
@given(MESSAGES, st.integers(0, 999), st.integers(0, 3), st.binary(max_size=6))
def test_a_signed_message_with_bytes_changed_is_refused_or_sound(message, at, cut, patch):
    body = msgspec.msgpack.encode(message)
    at %= len(body)
    assert_refused_or_sound(signed(body[:at] + patch + body[at + cut :]))


@fuzz
@given(MESSAGES, st.integers(0, 99), JUNK)
def test_a_signed_message_with_any_value_in_a_field_is_refused_or_sound(message, field, junk):
    fields = msgspec.to_builtins(message)
    names = [*fields, "unknown"]
    fields[names[field % len(names)]] = junk
    assert_refused_or_sound(signed(msgspec.msgpack.encode(fields)))


@pytest.mark.parametrize(
    "value", [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdb\xff\xff\xff\xff", b"\xa1\xff"]
)
@pytest.mark.parametrize("field", [b"\xa6tokens", b"\xa7unknown"])
def test_endless_nesting_false_lengths_and_broken_text_are_refused(field, value):
    with pytest.raises(wire.WireError):
        DECODER.decode(signed(b"\x82\xa4type\xa6Tokens" + field + value))
