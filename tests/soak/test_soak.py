import pytest

from tests.soak.run import complaints, soak
from tests.support import needs


@pytest.mark.parametrize(("transport", "faults"), [("zmq", 3), ("mooncake", 2)])
def test_a_short_soak(tiny, tmp_path, transport, faults):
    if transport == "mooncake":
        needs.mooncake()
    # Mooncake's frames pass no relay, so there the noise has far fewer bytes to hit.
    bytes_per_flip = 3e6 if transport == "zmq" else 300e3
    result = soak(tiny, tmp_path, transport, 300, faults, bytes_per_flip=bytes_per_flip)
    assert complaints(result) == [], result
    assert result["restarts"] >= faults
    assert result["flipped_bits"] > 0
