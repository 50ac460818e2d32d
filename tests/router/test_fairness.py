"""How the dispatcher shares the queue and the workers between clients. No worker runs."""

import pytest

from engine.protocol.messages import (
    Token,
)
from router.dispatch.actions import Placed
from router.errors import ApiError
from router.routing import prefix_index
from router.routing.candidates import Routes
from tests.support.dispatching import Cluster


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(None) or real(*a, **k))
    return calls


@pytest.mark.parametrize("shape", [{"n": 128}, {"prompts": 1024}, {"n": 128, "prompts": 8}])
def test_a_lone_request_has_every_row_but_lends_one_to_a_newcomer(shape):
    cluster = Cluster(max_queued=1)
    cluster.send("large", **shape)
    assert cluster.rows == {"large": 64}
    cluster.send("hi")
    assert (cluster.rows, len(cluster.preempted)) == ({"large": 63, "hi": 1}, 1)
    cluster.end("hi/0")
    assert cluster.decoding[cluster.preempted[0]].attempt == 1


def test_requests_end_up_with_equal_shares_or_all_that_they_want():
    cluster = Cluster()
    for name, n in {"a": 128, "b": 128, "few": 4, "c": 128}.items():
        cluster.send(name, n=n)
    assert cluster.rows == {"a": 20, "b": 20, "c": 20, "few": 4}


def test_the_choice_with_the_least_to_compute_again_is_preempted():
    cluster = Cluster(rows=3)
    cluster.send("large", n=3)
    for name in ("large/0", "large/2"):
        cluster.dispatcher.token("d", Token(cluster.decoding[name], 1, 5))
    cluster.send("hi")
    assert cluster.preempted == ["large/1"]


def test_more_bulk_requests_than_rows_yield_nearly_half_of_them_and_no_more():
    cluster = Cluster()
    for index in range(80):
        cluster.send(f"bulk {index}", n=128)
    assert set(cluster.rows.values()) == {1}
    assert [cluster.send(f"hi {index}") for index in range(40)] == [True] * 32 + [False] * 8


def test_a_bulk_request_preempts_no_interactive_one_and_no_request_loses_its_only_choice():
    cluster = Cluster(rows=4)
    cluster.send("few", n=4)
    assert not cluster.send("bulk", n=9)
    assert [cluster.send(name) for name in "abcd"] == [True, True, True, False]


def test_a_newcomer_gets_blocks_and_a_prefill_row_too():
    cluster = Cluster(blocks=40, prefills_at_once=False)
    cluster.send("large", prompts=100)
    assert cluster.rows == {"large": 16}
    assert cluster.send("hi", size=170)  # It lacks three blocks.
    assert len(cluster.preempted) == 2


def test_a_long_prompt_takes_no_blocks_from_a_request_that_holds_fewer():
    cluster = Cluster(blocks=100)
    cluster.send("few", n=4)
    cluster.send("long", size=1000)
    assert not cluster.send("next", size=500)  # It lacks three blocks.
    assert cluster.rows == {"few": 4, "long": 1}


def test_the_queues_limit_counts_the_requests_that_have_nothing_on_a_worker():
    cluster = Cluster(rows=2, max_queued=3)
    assert [cluster.send(name, n=128) for name in "abcde"] == [True, True, False, False, False]
    with pytest.raises(ApiError, match="queue is full"):
        cluster.send("f")


def test_streams_that_are_never_read_leave_the_queue_and_the_workers_to_others():
    cluster = Cluster(max_queued=1)
    for index in range(80):
        assert cluster.send(f"unread {index}", n=128)
        cluster.dispatcher.pause(f"unread {index}/0")
        cluster.settle()
        assert not cluster.rows
    cluster.dispatcher.cancel("unread 0/0")
    cluster.dispatcher.resume("unread 0/0")
    cluster.settle()
    cluster.send("hi")
    assert cluster.rows == {"unread 0": 63, "hi": 1}


def test_short_prompts_pass_a_long_one_until_they_add_up_to_four_times_its_length():
    cluster = Cluster(blocks=8300)
    cluster.send("running", size=34_000)
    assert not cluster.send("long", size=128_000)
    passed = 0
    while cluster.send("short", size=872):
        cluster.end("short/0")
        passed += 872 + 128
    assert passed == 4 * 128_000
    cluster.end("running/0")
    assert cluster.rows == {"long": 1, "short": 1}


def test_long_prompts_that_come_together_do_not_use_up_each_others_patience():
    cluster = Cluster(blocks=100)
    for index in range(10):
        cluster.send(str(index), size=1000 - index)
    for index in range(10):
        assert cluster.send("hi")
        assert cluster.rows == {str(index): 1, "hi": 1}
        cluster.end("hi/0")
        cluster.end(f"{index}/0")


@pytest.mark.parametrize("is_outage", [False, True])
def test_the_work_for_an_arrival_or_a_hang_up_does_not_grow_with_the_queue(monkeypatch, is_outage):
    cluster = Cluster(rows=1)
    if is_outage:
        cluster.dispatcher.lose("d", "gone")
    searches = count_calls(monkeypatch, Routes, "find")
    for index in range(500):
        cluster.send(str(index), size=1000 - index)
    for index in range(500):
        cluster.end(f"{index}/0")
    # Each of the 1,000 events may place one request, and then finds no room for three candidates.
    assert 500 <= len(searches) <= 4 * 1000


def test_placing_stops_at_the_budget_and_goes_on_when_that_is_renewed():
    cluster = Cluster(budget_tokens=10_000, prefills_at_once=False)
    cluster.queue("large", size=4000, prompts=8)
    counts = []
    for _ in range(3):
        actions = cluster.dispatcher.poll() + cluster.dispatcher.poll()
        counts.append(sum(isinstance(action, Placed) for action in actions))
        cluster.dispatcher.renew_budget()
    assert counts == [3, 3, 2]


def test_a_spent_budget_fills_no_queue():
    cluster = Cluster(max_queued=1, budget_tokens=1)
    assert all(cluster.send(name) for name in "abcd")


def test_a_prompt_is_hashed_once_however_its_choices_mix_with_others(monkeypatch):
    cluster, hashings = Cluster(), count_calls(monkeypatch, prefix_index, "block_keys")
    for index in range(4):
        cluster.queue(str(index), size=100 + index, n=16)
    cluster.settle()
    assert (len(cluster.decoding), len(hashings)) == (64, 4)
