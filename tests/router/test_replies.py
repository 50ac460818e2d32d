import json
from pathlib import Path

import msgspec
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from engine.protocol.messages import AttemptId, ResumeRecord, SamplingParams, Token
from router.api.chat import ChatReply
from router.api.completions import CompletionReply
from router.api.requests import ChatBody, CompletionBody, StreamOptions, TokenizeBody
from router.api.responses import ResponsesReply
from router.api.responses_body import REFUSED_IN_RESPONSES, ResponsesBody
from router.chat.parts import Arguments, Call, Content
from router.chat.splitter import Expected
from router.errors import ApiError
from router.frontend.generation import Generation
from router.frontend.input_processor import Job
from router.frontend.output_processor import OutputDelta

BODIES = [ChatBody(messages=[], stream=True), CompletionBody(prompt="", stream=True)]


def answer_to(body):
    answer = Generation("id", body)
    answer.job = Job([ResumeRecord((1, 2), SamplingParams(9))], [], Expected(), None)
    return answer


def piece(text, parts=None):
    return OutputDelta(0, Token(AttemptId("id"), 2, 7), text, parts=parts)


def chunk(body, text, **fields):
    kind = ChatReply if isinstance(body, ChatBody) else CompletionReply
    reply = kind(answer_to(msgspec.structs.replace(body, **fields)), "<text>")
    events = reply.opening() + reply.events(piece(text))
    assert events.startswith(b"data: ") and events.endswith(b"\n\n") and events.count(b"\n") == 2
    return json.loads(events.removeprefix(b"data: ")) | {"created": 0}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.parametrize("text", ["", "<text>", '"\\\n\n🦀\x00'])
def test_a_middle_chunk_is_the_same_with_or_without_token_ids(body, include_usage, text):
    options = StreamOptions(include_usage)
    full = chunk(body, text, stream_options=options, return_token_ids=True)
    assert full["choices"][0].pop("token_ids") == [7]
    assert chunk(body, text, stream_options=options) == full


def test_a_response_that_fails_midway_closes_its_items_and_says_why():
    body = ResponsesBody(input="Hi", stream=True)
    reply = ResponsesReply(answer_to(body.as_chat()), "m", body)
    data = reply.opening() + reply.events(piece("", [Content("So"), Call("f"), Arguments('{"a')]))
    data += reply.ending(ApiError(503, "Gone."))
    events = [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: ")]
    *_, error, last = map(TypeAdapter(ResponseStreamEvent).validate_python, events)
    assert (error.type, error.message, events[-2]["error"]["message"]) == (
        "error",
        "Gone.",
        "Gone.",
    )
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert [item.status for item in last.response.output] == ["completed", "incomplete"]


def test_the_manual_says_what_becomes_of_every_field():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    kinds = (ChatBody, CompletionBody, ResponsesBody, TokenizeBody)
    fields = {name for kind in kinds for name in kind.__struct_fields__} | {*REFUSED_IN_RESPONSES}
    assert [name for name in sorted(fields) if f"`{name}`" not in manual] == []
