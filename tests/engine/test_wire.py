import pytest

from engine.protocol import wire
from engine.protocol.messages import AttemptId, Cancel, Poll

MESSAGE = Cancel(AttemptId("a#b:c-d", 2))


def test_any_flipped_or_missing_byte_is_noticed():
    decoder, data = wire.Decoder(Cancel | Poll), wire.encode(MESSAGE)
    assert decoder.decode(data) == MESSAGE
    for at in range(len(data)):
        for broken in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(wire.WireError):
                decoder.decode(broken)


def test_a_message_for_someone_else_is_refused():
    with pytest.raises(wire.WireError, match="Cancel"):
        wire.Decoder(Poll).decode(wire.encode(MESSAGE))
