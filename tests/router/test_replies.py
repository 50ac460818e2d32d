import json
from pathlib import Path

import msgspec
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from engine.protocol.messages import AttemptId, Logprob, ResumeRecord, SamplingParams, Token
from router.api.openai.chat import CHAT
from router.api.openai.chat_body import ChatBody
from router.api.openai.completions import COMPLETIONS, CompletionBody
from router.api.openai.fields import StreamOptions
from router.api.registry import dialects
from router.api.responses.body import ResponsesBody
from router.api.tokenize import TokenizeBody
from router.chat.conversation import Conversation, ConversationMessage
from router.chat.parts import Arguments, CallStart, Content, Reasoning
from router.chat.splitter import ExpectedParts
from router.config import RouterConfig
from router.errors import ApiError
from router.frontend.detokenizer import Vocabulary
from router.frontend.generation import Generation
from router.frontend.input_processor import Echo, PreparedRequest
from router.frontend.output_processor import OutputDelta
from tests.support.models import byte_tokenizer
from tests.support.responses import LocalResponses

DIALECTS = dialects(LocalResponses(RouterConfig()))
RESPONSES = DIALECTS["/v1/responses"]
BODIES = [ChatBody(messages=[], stream=True), CompletionBody(prompt="", stream=True)]


def encoder_for(dialect, body, model="m"):
    records = [ResumeRecord((1, 2), SamplingParams(9))]
    prepared = PreparedRequest(model, records, [], ExpectedParts(), None)
    body = dialect.resolve(body, "default")
    return dialect.encoder(body, Generation("id", dialect.to_request(body), prepared))


def delta(text, parts=None):
    return OutputDelta(0, Token(AttemptId("id"), 2, 7), text, parts=parts)


def chunk(body, text, parts=None, **fields):
    dialect = CHAT if isinstance(body, ChatBody) else COMPLETIONS
    encoder = encoder_for(dialect, msgspec.structs.replace(body, **fields), "<text>")
    events = encoder.stream_start() + b"".join(encoder.stream_delta(delta(text, parts)))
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


@pytest.mark.parametrize("kind", [Content, Reasoning])
@pytest.mark.parametrize("text", ["", "<text>", '"\\\n\n🦀\x00'])
def test_so_is_a_middle_chunk_of_a_chat_that_is_split_into_parts(kind, text):
    full = chunk(BODIES[0], "unsplit", [kind(text)], return_token_ids=True)
    assert full["choices"][0].pop("token_ids") == [7]
    assert chunk(BODIES[0], "unsplit", [kind(text)]) == full


def test_a_response_that_fails_midway_closes_its_items_and_says_why():
    encoder = encoder_for(RESPONSES, ResponsesBody(input="Hi", stream=True))
    data = encoder.stream_start() + b"".join(
        encoder.stream_delta(delta("", [Content("So"), CallStart("f"), Arguments('{"a')]))
    )
    data += encoder.stream_end(ApiError(503, "Gone."))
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
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "api.md").read_text() + (docs / "agents.md").read_text()
    fields = set(TokenizeBody.__struct_fields__)
    for dialect in DIALECTS.values():
        fields |= {*dialect.body_type.__struct_fields__, *dialect.refused}
    assert [name for name in sorted(fields) if f"`{name}`" not in manual] == []


def test_a_prompts_scores_are_encoded_in_short_steps_and_once_for_all_choices():
    body = CompletionBody(prompt="", echo=True, logprobs=0, n=2, max_tokens=0)
    records = [ResumeRecord((1,) * 10_000, SamplingParams(1))]
    vocabulary = Vocabulary(byte_tokenizer().backend_tokenizer, frozenset())
    prepared = PreparedRequest("m", records, [Echo("", range(10_000))], ExpectedParts(), vocabulary)
    encoder = COMPLETIONS.encoder(body, Generation("id", body.to_request(), prepared))
    scores = [Logprob(-1.5, b"", b"")] * 9999
    first = OutputDelta(0, Token(AttemptId("id"), 0, 7, prompt_logprobs=scores), "")
    second = OutputDelta(1, Token(AttemptId("id"), 0, 7), "")
    assert max(encoder.add_prompt(first)) < 4096
    assert list(encoder.add_prompt(second)) == []
    assert encoder.add(first) == encoder.add(second) == 0
    choices = json.loads(b"".join(encoder.whole()))["choices"]
    assert [each["logprobs"]["token_logprobs"] for each in choices] == [[None] + [-1.5] * 9999] * 2


def test_the_first_token_after_the_reasoning_keeps_its_score():
    encoder = encoder_for(RESPONSES, ResponsesBody(input="Hi"))
    encoder._vocabulary = Vocabulary(byte_tokenizer().backend_tokenizer, frozenset())
    for index, part in enumerate([Reasoning("Hm"), Content("Yes"), Content(".")]):
        token = Token(AttemptId("id"), index, 7, logprob=Logprob(-index, b"", b""))
        encoder.add(OutputDelta(0, token, part.text, parts=[part]))
    [text] = json.loads(encoder.whole()[0])["output"][1]["content"]
    assert [score["logprob"] for score in text["logprobs"]] == [-1, -2]


def test_truncation_keeps_every_instruction():
    roles = ["user", "developer", "user", "assistant", "user"]
    chat = Conversation([ConversationMessage(role, "a") for role in roles])
    assert [message.role for message in chat.without_oldest_turns().messages] == roles[1:]
