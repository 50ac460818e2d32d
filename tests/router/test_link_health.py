from engine.protocol.address import Address
from engine.protocol.messages import AttemptId, Capacity, Counters, Report, Token
from router.config import WorkerEntry
from router.dispatch.actions import Failed
from router.dispatch.link_health import LinkHealth
from router.errors import ApiError
from router.routing.registry import WorkerRegistry

REPORT = Report("epoch", Capacity(100, 16, 8), Counters())


def make(names, absent=""):
    roles = {name: "prefill" if name[0] == "p" else "decode" for name in names.split()}
    registry = WorkerRegistry(WorkerEntry(n, role, Address(n, 1)) for n, role in roles.items())
    for name in roles:
        if name != absent:
            registry.update(name, REPORT)
    return registry, LinkHealth(registry)


def run_canaries(health, now, failing=()):
    """Ends each canary that is due, and returns their workers."""
    canaries = health.review(now)
    for request_id, workers in canaries.items():
        if workers in failing:
            health.observe(Failed(request_id, ApiError(503, "It was cut.")), now)
        else:
            health.observe(Token(AttemptId(request_id), 1, 0, "length"), now)
    assert health.review(now) == {}
    return list(canaries.values())


def test_a_link_is_used_only_after_its_canarys_last_token():
    _, health = make("p0 d0")
    [request_id] = health.review(0)
    health.observe(Token(AttemptId(request_id), 0, 0), 0)
    health.observe(Token(AttemptId("a client's"), 1, 0, "length"), 0)
    assert health.review(0) == {}
    assert (health.down_links, health.can_serve) == ({("p0", "d0")}, False)
    health.observe(Token(AttemptId(request_id), 1, 0, "length"), 0)
    assert health.needs_review(0)
    health.review(0)
    assert (health.down_links, health.can_serve, health.is_checked("p0")) == (set(), True, True)


def test_a_link_that_is_down_is_named_and_checked_again_later():
    _, health = make("p0 p1 d0")
    run_canaries(health, 0, failing=[("p1", "d0")])
    assert health.failures() == ["a canary request on p1 and d0 failed. It was cut."]
    assert (health.down_links, health.can_serve) == ({("p1", "d0")}, True)
    assert run_canaries(health, 1) == []
    assert run_canaries(health, 3) == [("p1", "d0")]
    assert (health.down_links, health.failures()) == (set(), [])


def test_a_failed_handoff_gets_its_link_one_canary_at_once():
    _, health = make("p0 p1 d0")
    run_canaries(health, 0)
    assert not health.needs_review(0)
    health.handoff_failed("p1", "d0")
    assert health.needs_review(0)
    assert list(health.review(0).values()) == [("p1", "d0")]
    health.handoff_failed("p1", "d0")
    assert health.review(0) == {}


def test_a_worker_that_comes_back_is_checked_anew_while_its_peer_stays_in_use():
    registry, health = make("p0 d0")
    run_canaries(health, 0)
    registry.remove("p0")
    registry.update("p0", REPORT)
    assert list(health.review(0).values()) == [("p0", "d0")]
    assert (health.down_links, health.can_serve) == ({("p0", "d0")}, True)


def test_only_a_cluster_without_prefill_workers_checks_decode_workers_alone():
    assert run_canaries(make("d0 d1")[1], 0) == [("d0",), ("d1",)]
    _, health = make("p0 d0", absent="p0")
    assert (run_canaries(health, 0), health.can_serve) == ([], True)


def test_each_worker_of_a_pooling_model_gets_a_canary_of_its_own():
    registry, health = make("p0 p1")
    registry.final_role = "prefill"
    assert health.canary.params.pooling
    assert run_canaries(health, 0, failing=[("p1",)]) == [("p0",), ("p1",)]
    assert (health.can_serve, len(health.failures())) == (True, 1)
    registry.remove("p0")
    registry.remove("p1")
    registry.update("p0", REPORT)
    health.review(1)
    assert (health.can_serve, health.unchecked_workers) == (False, {"p0"})
