import random
from unittest.mock import Mock

import pytest

from engine.protocol.address import Address
from engine.protocol.messages import (
    AttemptId,
    Cancel,
    Capacity,
    Counters,
    Decode,
    Prefill,
    Report,
    ResumeRecord,
    Returned,
    SamplingParams,
    Token,
    Tokens,
)
from router.config import WorkerEntry
from router.dispatch.actions import Failed, Interrupted, Landed, Placed, Send
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.link_health import CANARY
from router.dispatch.request import ParentRequest, Request
from router.dispatch.table import RequestTable
from router.errors import ApiError
from router.routing.registry import WorkerRegistry
from router.tenants import TenantTable

LARGE = Capacity(100, 16, 8)
A, A_AGAIN, B = AttemptId("a"), AttemptId("a", 1), AttemptId("b")


def make(decode=LARGE, prefill=LARGE, max_queued=10, failover_timeout_s=0):
    roles = {"p0": "prefill", "p1": "prefill", "d": "decode"}
    entries = [WorkerEntry(name, role, Address(name, 1)) for name, role in roles.items()]
    dispatcher = Dispatcher(WorkerRegistry(entries), max_queued, failover_timeout_s)
    for name in roles:
        dispatcher.report(name, Report("epoch", decode if name == "d" else prefill, Counters()))
    return dispatcher


def submit(dispatcher, name, size=20, max_tokens=9):
    dispatcher.require_capacity()
    dispatcher.submit([name], ResumeRecord((1,) * size, SamplingParams(max_tokens)))
    return dispatcher.poll()


def sent(actions, kind=(Prefill, Decode)):
    return {
        a.engine_id: a.message
        for a in actions
        if isinstance(a, Send) and isinstance(a.message, kind)
    }


def placed(actions):
    return {a.request_id: a.workers for a in actions if isinstance(a, Placed)}


def failed(actions):
    return {a.request_id: a.error.status for a in actions if isinstance(a, Failed)}


def hear(dispatcher, *names, epoch="epoch"):
    for name in names:
        dispatcher.report(name, Report(epoch, LARGE, Counters()))


def advance(dispatcher, key, positions):
    for position in positions:
        dispatcher.token("d", Token(key, position, 5))


@pytest.mark.parametrize("seed", range(5))
def test_a_message_of_tokens_does_what_its_tokens_do_one_by_one(seed):
    draw, together, singly = random.Random(seed), make(), make()
    for dispatcher in (together, singly):
        dispatcher._mark_harmless = Mock(wraps=dispatcher._mark_harmless)
        submit(dispatcher, "a", max_tokens=150)
    key, position = A, 0
    while position < 150:
        if draw.random() < 0.05:
            for dispatcher in (together, singly):
                dispatcher.returned("d", Returned(key, "preempted"))
            key = AttemptId("a", key.attempt + 1)
        else:
            token = Token(key, position, 5, "length" if position == 149 else None)
            stale = Token(AttemptId("a", key.attempt - 1), position, 6)
            tokens = [stale, Token(key, position + 1, 6), token, token]
            together.tokens("d", Tokens(tokens))
            for each in tokens:
                singly.token("d", each)
            position += 1
        assert together.poll() == singly.poll()
        assert state_of(together) == state_of(singly)
    assert together.running == together.queued == 0


def state_of(dispatcher):
    blocks = [worker.blocks for worker in dispatcher.registry.workers.values()]
    requests = [(r.state, r.output, r.charged_tokens) for r in dispatcher._requests.by_id.values()]
    return blocks, requests, dispatcher._mark_harmless.call_count


def test_both_workers_are_told_at_once():
    messages = sent(submit(make(), "a"))
    assert messages["p0"].hand_off
    assert messages["d"].source.address == Address("p0", 1)


def test_a_one_token_answer_needs_no_decode_worker():
    [(name, message)] = sent(submit(make(), "a", max_tokens=1)).items()
    assert (name, message.hand_off) == ("p0", False)


def test_idle_prefill_workers_take_turns_and_a_busy_one_is_avoided():
    dispatcher, picks = make(), []
    for name in "abcd":
        picks += sent(submit(dispatcher, name), Prefill)
        dispatcher.cancel(name)
    for name, size in zip("efg", [500, 20, 20], strict=True):
        picks += sent(submit(dispatcher, name, size), Prefill)
    assert picks == ["p0", "p1", "p0", "p1", "p0", "p1", "p1"]


def test_only_the_current_attempts_next_position_is_accepted():
    dispatcher = make()
    submit(dispatcher, "a")
    first, second = Token(A, 0, 5), Token(A, 1, 6)
    for name, token in [("d", first), ("d", second), ("p0", first), ("d", Token(A_AGAIN, 2, 7))]:
        dispatcher.token(name, token)
    assert dispatcher.poll() == [first, Landed("a"), second]


def test_a_first_token_that_ends_the_answer_cancels_the_handoff():
    dispatcher = make()
    submit(dispatcher, "a")
    dispatcher.token("p0", Token(A, 0, 2, "stop"))
    assert sent(dispatcher.poll(), Cancel)["d"] == Cancel(A)
    assert dispatcher.running == 0


@pytest.mark.parametrize("decode", [Capacity(3, 16, 8), Capacity(100, 16, 1)])
def test_a_request_waits_in_the_router_until_decode_has_capacity(decode):
    dispatcher = make(decode)
    submit(dispatcher, "a")
    assert submit(dispatcher, "b") == submit(dispatcher, "later", size=19) == []
    dispatcher.cancel("a")
    assert [*placed(dispatcher.poll())][:1] == ["b"]


@pytest.mark.parametrize("generated", range(40))
def test_a_running_answer_takes_up_blocks_as_it_grows(generated):
    blocks = LARGE.blocks_for(20 + generated + 2) + 1
    for spare, starts in [(0, True), (-1, False)]:
        dispatcher = make(Capacity(blocks + spare, 16, 8), Capacity(100, 7, 8))
        submit(dispatcher, "a", max_tokens=generated + 2)
        for position in range(generated):
            dispatcher.token("d" if position else "p0", Token(A, position, 5))
        assert ("b" in placed(submit(dispatcher, "b", size=1))) == starts


def test_no_block_stays_counted_however_requests_end():
    dispatcher, chance, keys = make(Capacity(9, 16, 3)), random.Random(0), [A]
    for index in range(2000):
        key, name = chance.choice(keys[-6:]), chance.choice(["p0", "p1", "d"])
        match chance.randrange(6):
            case 0 if dispatcher.queued < 10:
                dispatcher.submit([str(index)], ResumeRecord((1,) * 13, SamplingParams(9)))
            case 1:
                dispatcher.cancel(key.request_id)
            case 2:
                dispatcher.returned(name, Returned(key, chance.choice(["preempted", "handoff"])))
            case 3:
                dispatcher.report(name, Report(str(index // 50), Capacity(9, 16, 3), Counters()))
            case _:
                dispatcher.token(name, Token(key, chance.randrange(2), 5))
        keys += [message.key for message in sent(dispatcher.poll()).values()]
    assert len(set(keys)) > 100
    dispatcher.fail_all(ApiError(503, "over"))
    dispatcher.poll()
    assert "whole pool" in placed(submit(dispatcher, "whole pool", size=9 * 16 - 2, max_tokens=2))
    assert list(sent(submit(dispatcher, "other", size=9 * 16, max_tokens=1))) in (["p0"], ["p1"])


def test_a_prefill_worker_is_free_again_only_after_the_handoff():
    dispatcher = make(prefill=Capacity(100, 16, 1))
    assert [len(sent(submit(dispatcher, name))) for name in "abc"] == [2, 2, 0]
    dispatcher.token("p0", Token(A, 0, 5))
    assert sent(dispatcher.poll()) == {}
    dispatcher.token("d", Token(A, 0, 5))
    assert sent(dispatcher.poll())["p0"].key == AttemptId("c")


def test_a_full_queue_refuses_and_a_cancel_frees_a_place():
    dispatcher = make(Capacity(100, 16, 1), max_queued=1)
    submit(dispatcher, "a")
    submit(dispatcher, "b")
    with pytest.raises(ApiError) as refusal:
        submit(dispatcher, "c")
    assert refusal.value.status == 429
    dispatcher.cancel("b")
    submit(dispatcher, "c")
    assert (dispatcher.running, dispatcher.queued) == (1, 1)


def test_pinned_requests_pass_a_full_queue():
    dispatcher = make(Capacity(100, 16, 1), max_queued=1)
    for name in "abc":
        dispatcher.submit_pinned(name, CANARY, ("p0", "d"))
        dispatcher.poll()
    assert (dispatcher.running, dispatcher.queued) == (1, 2)


def test_a_pinned_request_overtakes_the_queue_and_keeps_its_workers_when_preempted():
    dispatcher = make(Capacity(100, 16, 1))
    submit(dispatcher, "a")
    submit(dispatcher, "b")
    dispatcher.submit_pinned("pinned", CANARY, ("p0", "d"))
    dispatcher.cancel("a")
    assert placed(dispatcher.poll()) == {"pinned": ("p0", "d")}
    dispatcher.returned("d", Returned(AttemptId("pinned"), "preempted"))
    assert placed(dispatcher.poll()) == {"pinned": ("p0", "d")}


def test_a_pinned_request_fails_with_its_worker_and_waits_for_none():
    dispatcher = make(Capacity(100, 16, 1), failover_timeout_s=60)
    for name in ("placed", "queued"):
        dispatcher.submit_pinned(name, CANARY, ("p0", "d"))
    dispatcher.poll()
    dispatcher.lose("p0", "gone")
    errors = {a.request_id: str(a.error) for a in dispatcher.poll() if isinstance(a, Failed)}
    assert errors == {"placed": "p0 was lost: gone.", "queued": "p0 does not answer."}


def test_a_transition_that_is_not_in_the_table_is_refused_and_changes_nothing():
    table = RequestTable(TenantTable(), max_queued=1, slack_tokens=0)
    request = Request(A, CANARY, ParentRequest("a"))
    table.add(request)
    with pytest.raises(RuntimeError, match="request a is queued, so it cannot land"):
        table.move(request, "land")
    assert (request.state, table.queue.candidates(), table.placed) == ("queued", [request], 0)


def test_a_preempted_request_resumes_through_a_prefill_worker_however_often():
    dispatcher = make()
    submit(dispatcher, "a")
    for attempt in range(6):
        dispatcher.token("d", Token(AttemptId("a", attempt), attempt, 50 + attempt))
        dispatcher.returned("d", Returned(AttemptId("a", attempt), "preempted"))
        [message] = sent(dispatcher.poll(), Prefill).values()
        assert message.key.attempt == attempt + 1
        assert message.record.output_ids == tuple(range(50, 51 + attempt))


def test_a_resumed_request_too_long_for_prefill_is_prefilled_by_decode():
    dispatcher = make(prefill=Capacity(1, 20, 8))
    submit(dispatcher, "a")
    dispatcher.token("d", Token(A, 0, 5))
    dispatcher.returned("d", Returned(A, "preempted"))
    [(name, message)] = sent(dispatcher.poll()).items()
    assert (name, message.source) == ("d", None)


def test_both_ends_report_one_failed_handoff_and_after_two_decode_prefills():
    dispatcher = make()
    messages = sent(submit(dispatcher, "a"))
    for attempt in (1, 2):
        assert len(messages) == 2
        for name, message in messages.items():
            dispatcher.returned(name, Returned(message.key, "handoff", "cut"))
        messages = sent(dispatcher.poll())
        assert messages["d"].key.attempt == attempt
    assert (list(messages), messages["d"].source) == (["d"], None)


def test_lost_workers_are_routed_around_until_no_decode_worker_is_left():
    dispatcher = make()
    dispatcher.lose("p0", "gone")
    assert sent(submit(dispatcher, "a")).keys() == {"p1", "d"}
    dispatcher.lose("p1", "gone")
    hear(dispatcher, "d")
    assert sent(dispatcher.poll())["d"].source is None
    advance(dispatcher, A_AGAIN, range(3))
    submit(dispatcher, "b")
    dispatcher.lose("d", "gone")
    assert failed(dispatcher.poll()) == {"a": 503, "b": 503}


def test_requests_wait_for_a_decode_workers_restart_but_not_forever():
    dispatcher = make(failover_timeout_s=60)
    submit(dispatcher, "a")
    dispatcher.lose("d", "gone")
    assert failed(submit(dispatcher, "b")) == {}
    dispatcher.review()
    assert dispatcher.poll(59) == []
    hear(dispatcher, "d", epoch="new")
    assert {a.message.key for a in dispatcher.poll(59) if isinstance(a, Send)} == {A_AGAIN, B}
    dispatcher.lose("d", "gone")
    assert failed(dispatcher.poll(100)) == {}
    dispatcher.review()
    assert failed(dispatcher.poll(160)) == {"a": 503, "b": 503}


def test_each_outage_gives_a_request_the_whole_wait_wherever_it_is_in_the_queue():
    narrow = Capacity(100, 16, 1)
    dispatcher = make(narrow, failover_timeout_s=60)
    dispatcher.lose("d", "gone")
    for name in "abc":
        submit(dispatcher, name)
    dispatcher.report("d", Report("new", narrow, Counters()))
    assert sent(dispatcher.poll(1))["d"].key == A
    dispatcher.lose("d", "gone")
    assert failed(dispatcher.poll(100)) == {}


def test_nothing_waits_for_a_worker_that_the_supervisor_has_given_up():
    dispatcher = make(failover_timeout_s=60)
    submit(dispatcher, "a")
    dispatcher.registry.replace([WorkerEntry("d", "decode", Address("d", 1), "failed")])
    dispatcher.review()
    assert failed(dispatcher.poll()) == {"a": 503}


def test_a_request_that_kills_two_workers_is_failed_and_its_neighbour_is_not():
    dispatcher = make(failover_timeout_s=60)
    dispatcher.lose("p1", "gone")
    submit(dispatcher, "a")
    submit(dispatcher, "b")
    dispatcher.lose("p0", "gone")
    assert sent(dispatcher.poll()) == {}  # Decode may have died too: it has yet to answer.
    hear(dispatcher, "d")
    assert [a.message.key for a in dispatcher.poll() if isinstance(a, Send)] == [A_AGAIN]
    dispatcher.lose("d", "gone")
    hear(dispatcher, "d", epoch="new")
    assert [m.key.request_id for m in sent(dispatcher.poll()).values()] == ["b"]
    assert failed(dispatcher.poll(1)) == {"a": 500}


def test_a_worker_that_answers_again_was_not_killed():
    dispatcher = make(failover_timeout_s=60)
    submit(dispatcher, "a")
    dispatcher.lose("p0", "it died")
    for now in range(0, 50, 10):
        hear(dispatcher, "p1", "d")
        assert sent(dispatcher.poll(now)).keys() == {"p1", "d"}
        dispatcher.lose("p1", "its connection closed")
        assert failed(dispatcher.poll(now) + dispatcher.poll(now + 0.9)) == {}
    assert failed(dispatcher.poll(41)) == {"a": 500}
    assert dispatcher.running == dispatcher.queued == 0


@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_a_request_with_a_strike_is_kept_from_a_poison_request_without_one(is_withdrawn):
    dispatcher = make(failover_timeout_s=60)
    submit(dispatcher, "a")
    submit(dispatcher, "b")
    advance(dispatcher, A, range(4))
    advance(dispatcher, B, range(1))
    dispatcher.lose("d", "a's fifth token killed it")
    hear(dispatcher, "p0", "p1")
    hear(dispatcher, "d", epoch="new")
    assert {order.key for order in sent(dispatcher.poll()).values()} == {A_AGAIN}
    if is_withdrawn:
        dispatcher.cancel("a")
    else:
        advance(dispatcher, A_AGAIN, range(4, 7))
    # Its step may still run, or its fatal token may be a later one that the router never saw.
    for _ in range(4):
        assert sent(dispatcher.poll()) == {}
        hear(dispatcher, "p0", "p1")
        hear(dispatcher, "d", epoch="new")
    assert sent(dispatcher.poll())["d"].key == AttemptId("b", 1)


def test_a_poison_token_may_lie_far_beyond_the_little_that_the_router_had_heard():
    dispatcher = make(failover_timeout_s=60)
    for key in (A, B):
        submit(dispatcher, key.request_id)
        advance(dispatcher, key, range(1))
    dispatcher.lose("d", "its later tokens were lost with its connection")
    hear(dispatcher, "p0", "p1")
    hear(dispatcher, "d", epoch="new")
    [first] = {order.key for order in sent(dispatcher.poll()).values()}
    advance(dispatcher, first, range(1, 4))
    for _ in range(4):
        assert sent(dispatcher.poll()) == {}
        hear(dispatcher, "p0", "p1")
        hear(dispatcher, "d", epoch="new")
    assert {first, sent(dispatcher.poll())["d"].key} == {A_AGAIN, AttemptId("b", 1)}


def test_answers_without_a_strike_resume_together():
    dispatcher = make(failover_timeout_s=60)
    for key in (A, B):
        submit(dispatcher, key.request_id)
        advance(dispatcher, key, range(4))
    dispatcher.lose("d", "gone")
    hear(dispatcher, "d", epoch="new")
    dispatcher.poll()
    assert dispatcher.running == 2


def test_an_answer_that_gets_on_outlives_any_number_of_deaths():
    dispatcher = make(failover_timeout_s=60)
    key = sent(submit(dispatcher, "a", max_tokens=99))["d"].key
    for death in range(20):
        advance(dispatcher, key, range(3 * death, 3 * death + 3))
        dispatcher.lose("d", "gone")
        hear(dispatcher, "p0", "p1")
        hear(dispatcher, "d", epoch=str(death))
        actions = dispatcher.poll(now=10 * death)
        assert failed(actions) == {}
        order = sent(actions)["d"]
        key = order.key
        assert (key.attempt, len(order.record.output_ids)) == (death + 1, 3 * death + 3)


def test_a_paused_request_leaves_its_workers_and_takes_no_place_in_the_queue():
    dispatcher = make(max_queued=1)
    submit(dispatcher, "a")
    advance(dispatcher, A, range(4))
    dispatcher.pause("a")
    assert sent(dispatcher.poll(), Cancel) == {"d": Cancel(A)}
    assert [*placed(submit(dispatcher, "b"))] == ["b"]
    dispatcher.resume("a")
    assert sent(dispatcher.poll())["d"].record.output_ids == (5,) * 4


def test_a_new_epoch_means_that_the_worker_has_forgotten_its_requests():
    dispatcher = make()
    submit(dispatcher, "a")
    dispatcher.report("d", Report("new", LARGE, Counters()))
    assert sent(dispatcher.poll())["d"].key == A_AGAIN


def choices(dispatcher, count=3, max_tokens=9):
    params = SamplingParams(max_tokens, prompt_logprobs=1)
    dispatcher.submit("abcdefghijkl"[:count], ResumeRecord((1,) * 20, params))
    return dispatcher.poll()


def test_further_choices_follow_the_first_to_its_workers_once_its_kv_has_landed():
    dispatcher = make()
    route = placed(choices(dispatcher))["a"]
    assert (dispatcher.running, dispatcher.queued) == (1, 2)
    dispatcher.token(route[0], Token(A, 0, 5))
    assert not placed(dispatcher.poll())
    dispatcher.token("d", Token(A, 0, 5))
    actions = dispatcher.poll()
    assert (actions[0], placed(actions)) == (Landed("a"), {"b": route, "c": route})
    order = sent(actions)[route[0]]
    assert (order.key.choice, order.record.choice_group, order.record.scores_prompt) == (
        2,
        "a",
        False,
    )


def test_choices_wait_for_capacity_where_their_prompt_is_cached():
    dispatcher = make(prefill=Capacity(100, 16, 2))
    route = placed(choices(dispatcher, 5))["a"]
    dispatcher.token("d", Token(A, 0, 5))
    assert placed(dispatcher.poll()) == {"b": route, "c": route}


@pytest.mark.parametrize(("max_tokens", "following"), [(1, ["b", "c"]), (9, ["b"])])
def test_a_leader_that_ends_on_prefill_is_succeeded_unless_no_kv_has_to_move(max_tokens, following):
    dispatcher = make()
    route = placed(choices(dispatcher, max_tokens=max_tokens))["a"]
    dispatcher.token(route[0], Token(A, 0, 5, "stop"))
    assert placed(dispatcher.poll()) == dict.fromkeys(following, route)


def test_a_prompt_that_kills_workers_gets_no_more_tries_for_having_choices():
    dispatcher = make()
    actions = choices(dispatcher)
    for _ in range(2):
        dispatcher.lose(placed(actions)["a"][0], "it died")
        for _ in range(5):
            hear(dispatcher, *dispatcher.registry.alive)
        actions = dispatcher.poll()
        assert Interrupted("a", "worker_lost") in actions
    actions = dispatcher.poll(now=5)
    assert (failed(actions), placed(actions)) == (dict.fromkeys("abc", 500), {})
    assert (dispatcher.running, dispatcher.queued) == (0, 0)


def test_a_grammar_that_cannot_be_followed_is_the_clients_error():
    dispatcher = make()
    submit(dispatcher, "a")
    dispatcher.returned("d", Returned(A, "grammar", "too complex"))
    assert failed(dispatcher.poll()) == {"a": 400}
