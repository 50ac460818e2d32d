from tests.soak.run import complaints, soak


def test_a_short_soak(tiny, tmp_path):
    """Only ZMQ's frames pass the relay. tests/e2e/failover kills workers over Mooncake."""
    result = soak(tiny, tmp_path, "zmq", requests=300, faults=3, bytes_per_flip=3e6)
    assert complaints(result) == [], result
    assert result["restarts"] >= 3
    assert result["flipped_bits"] > 0
