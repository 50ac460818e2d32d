from tests.soak import operations
from tests.soak.run import complaints, soak


def test_a_short_soak(tiny, tmp_path):
    """tests/e2e/failover kills workers over ZMQ and Mooncake."""
    result = soak(tiny, tmp_path, "ipc", requests=300, faults=3, bytes_per_flip=3e5)
    assert complaints(result) == [], result
    assert result["restarts"] >= 3
    assert result["flipped_bits"] > 0 and result["damaged_slots"] > 0
    decode = result["after"]["decode-0"]  # A live prefill worker may have added a region.
    assert (decode["regions"] >= 2, decode["dead_regions"]) == (True, 0)


def test_a_short_soak_of_operations(tiny, tmp_path):
    """tests/e2e/failover kills the other kinds of process."""
    kills = ("router", "dispatcher", "spare dispatcher")
    steps = operations.steps_of(kills, ["keys and routers", "model"], rounds=1)
    models = tiny, operations.write_other_model(tmp_path / "second")
    result = operations.soak(models, tmp_path, "ipc", 100, steps, hosts=operations.on_one_host)
    assert operations.complaints(result) == [], result
    assert result["outcomes"]["right: first"] and result["outcomes"]["right: second"]
