from tests.soak.run import complaints, soak


def test_a_short_soak(tiny, tmp_path):
    """tests/e2e/failover kills workers over ZMQ and Mooncake."""
    result = soak(tiny, tmp_path, "ipc", requests=300, faults=3, bytes_per_flip=3e5)
    assert complaints(result) == [], result
    assert result["restarts"] >= 3
    assert result["flipped_bits"] > 0 and result["damaged_slots"] > 0
    assert result["after"]["decode-0"]["regions"] == 2
