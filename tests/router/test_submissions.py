"""A router's table of requests, and its copies of stored responses, with no connection."""

import pytest

from engine.protocol.messages import AttemptId, ResumeRecord, SamplingParams, Token
from router.config import RouterConfig
from router.dispatch.actions import Failed
from router.dispatch.request import History
from router.errors import ApiError
from router.session.messages import Admitted, Events, Submit
from router.session.queries import SaveResponse
from router.session.response_backup import ResponseBackup
from router.session.submissions import MAX_LOST_DISPATCHERS, Submissions

RECORD = ResumeRecord((1,), SamplingParams(99))


def token(name, position, finish_reason=None):
    return Token(AttemptId(name), position, 70 + position, finish_reason)


def admitted(*names):
    sent, read = [], []
    submissions = Submissions(sent.append)
    submissions.open("first")
    submissions.submit(Submit([(list(names), RECORD)]), read.append, 0)
    submissions.take(Events([Admitted(names[0])]))
    return submissions, sent, read


def test_a_request_comes_again_with_each_choices_tokens_and_without_those_that_ended():
    submissions, sent, _ = admitted("a", "b", "c")
    submissions.take(Events([[token("a", 0, "stop"), token("b", 0), token("b", 1)]]))
    submissions.lose(1)
    submissions.open("second")
    assert sent[-1].history == History(1, True, {"b": [70, 71]}, ("a",))


def test_a_token_that_follows_a_lost_one_is_not_passed_on():
    submissions, _, read = admitted("a")
    submissions.take(Events([[token("a", 0), token("a", 2), token("a", 3, "stop")]]))
    assert (read[1:], len(submissions.live)) == ([token("a", 0)], 1)


@pytest.mark.parametrize(
    ("is_new_dispatcher", "gains_tokens", "fails"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_only_a_request_that_may_kill_dispatchers_is_given_up(
    is_new_dispatcher, gains_tokens, fails
):
    submissions, _, read = admitted("a")
    for loss in range(MAX_LOST_DISPATCHERS):
        assert submissions.live
        if gains_tokens:
            submissions.take(Events([[token("a", loss)]]))
        submissions.lose(loss)
        submissions.open(str(loss) if is_new_dispatcher else "first")
    assert (isinstance(read[-1], Failed), not submissions.live) == (fails, fails)


def test_the_queue_has_its_limit_while_there_is_no_dispatcher():
    submissions, _, read = admitted("a")
    submissions.lose(0)
    submissions.require_room(1)
    submissions.submit(Submit([(["b"], RECORD)]), read.append, 0)
    with pytest.raises(ApiError, match="queue is full"):
        submissions.require_room(1)


def test_a_dispatcher_gets_the_responses_that_it_lacks_within_the_stores_limits():
    sent = []
    config = RouterConfig(replicas=2, response_store_size=13_000, response_store_ttl_s=60)
    backup = ResponseBackup(config, lambda save: sent.append(save.response_id))

    def connect(epoch):
        sent.clear()
        backup.connect(epoch)
        return "".join(sent)

    connect("first")
    for now, name in enumerate("abcd"):
        if name == "d":
            backup.disconnect()
        backup.save(SaveResponse("default", name, b"x" * 1000, (), {}), now)
    assert [connect("first"), connect("second")] == ["d", "bcd"]
    backup.drop_old(61.5)
    assert connect("third") == "cd"
