"""Who gets a LoRA slot, on a worker and in the dispatcher, and where an adapter's requests go."""

from engine.protocol.address import Address
from engine.protocol.messages import (
    Adapter,
    AttemptId,
    Capacity,
    Counters,
    Report,
    ResumeRecord,
    SamplingParams,
)
from engine.scheduling.adapter_slots import AdapterSlots
from engine.scheduling.sequence import Sequence
from router.config import WorkerEntry
from router.dispatch.actions import Placed
from router.dispatch.dispatcher import Dispatcher
from router.routing.registry import WorkerRegistry
from tests.support.dispatching import Cluster

A, B, C = (Adapter(name, name, 8, f"/{name}") for name in "abc")


def record(adapter):
    return ResumeRecord((1,) * 40, SamplingParams(9), adapter=adapter)


def holder(slots, adapter):
    slots.acquire(sequence := Sequence(AttemptId(""), record(adapter), False, b"", 0, 16, False))
    return sequence


def test_a_sequence_waits_for_every_rank_and_the_stalest_adapter_goes():
    slots = AdapterSlots(2, ranks=2)
    first, second, other = holder(slots, A), holder(slots, A), holder(slots, B)
    of_a, _ = slots.take_loads()
    assert (slots.has_room(C), slots.has_room(A), slots.has_room(None)) == (False, True, True)
    slots.end_load(of_a, False)
    assert first.awaits_adapter
    slots.end_load(of_a, False)
    assert [each.awaits_adapter for each in (first, second, other)] == [False, False, True]
    for each in (other, first, second):
        slots.release(each)
    holder(slots, C)
    assert slots.digests == ("a", "c")
    assert not holder(slots, A).awaits_adapter


def test_the_end_of_an_abandoned_load_does_not_count_for_the_next():
    slots = AdapterSlots(1, ranks=1)
    slots.release(holder(slots, A))
    waiting = holder(slots, B)
    abandoned, wanted = slots.take_loads()
    assert slots.end_load(abandoned, has_failed=True) == [] and waiting.awaits_adapter
    assert slots.end_load(wanted, has_failed=True) == [waiting]
    slots.release(waiting)
    assert holder(slots, B).awaits_adapter and len(slots.take_loads()) == 1


def test_a_request_without_a_slot_holds_nobody_up_and_does_not_starve():
    cluster = Cluster(slots=2)
    for name, adapter in (("a1", A), ("a2", A), ("b1", B)):
        assert cluster.send(name, adapter=adapter)
    assert not cluster.send("c1", adapter=C)
    for index in range(40):  # So many would have used up the patience of a queue's head.
        assert cluster.send(f"base{index}") and cluster.send(f"a{index + 3}", adapter=A)
        cluster.end(f"base{index}/0")
        cluster.end(f"a{index + 3}/0")
        cluster.step()
    assert not cluster.send("b2", adapter=B)
    cluster.step()
    assert cluster.send("a-last", adapter=A)
    cluster.end("b1/0")
    assert set(cluster.rows) == {"a1", "a2", "a-last", "c1"}
    cluster.end("c1/0")
    assert "b2" in cluster.rows


def test_a_slot_opens_again_when_the_request_that_waited_has_gone():
    cluster = Cluster(slots=1)
    assert cluster.send("a1", adapter=A) and not cluster.send("b", adapter=B)
    assert not cluster.send("a2", adapter=A)
    cluster.end("b/0")
    cluster.step()
    assert set(cluster.rows) == {"a1", "a2"}


def test_requests_go_where_their_adapter_is_until_that_is_too_busy():
    roles = {"p0": "prefill", "p1": "prefill", "d0": "decode", "d1": "decode"}
    entries = [WorkerEntry(name, role, Address(name, 1)) for name, role in roles.items()]
    dispatcher = Dispatcher(WorkerRegistry(entries), 1024)
    for name in roles:
        slots = ("", "a" if "1" in name else "b")
        report = Report("epoch", Capacity(1000, 16, 64), Counters(), adapter_slots=slots)
        dispatcher.report(name, report)

    def place(name, adapter):
        dispatcher.submit([name], record(adapter))
        return next(each.workers for each in dispatcher.poll() if isinstance(each, Placed))

    for adapter, workers in ((A, ("p1", "d1")), (A, ("p1", "d1")), (B, ("p0", "d0"))):
        assert place("alone", adapter) == workers
        dispatcher.cancel("alone")
    assert {worker for index in range(40) for worker in place(str(index), A)} == roles.keys()
