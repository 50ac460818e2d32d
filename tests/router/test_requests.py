"""Each dialect's body becomes the one internal request, and errors name the client's fields."""

import json

import pytest

from router.api.openai.chat import CHAT
from router.api.openai.completions import COMPLETIONS
from router.api.small_replies import error_response
from router.chat.conversation import ConversationMessage
from router.chat.templates.template import template_message, template_tool
from router.config import RouterConfig
from router.errors import ApiError
from tests.support.responses import LocalResponses

RESPONSES = LocalResponses(RouterConfig()).dialect
HELLO = [{"role": "user", "content": "Hello"}]


def request_of(dialect, **fields):
    return dialect.to_request(dialect.parse(json.dumps(fields).encode()))


def test_a_chat_and_a_response_that_say_the_same_become_the_same_request():
    shared = {"temperature": 0.5, "stop": "x", "logit_bias": {"7": 1}, "tool_choice": "required"}
    function, call = {"name": "f", "description": "Does it."}, {"name": "f", "arguments": "{}"}
    chat = request_of(
        CHAT,
        messages=[
            {"role": "system", "content": "Be brief."},
            *HELLO,
            {"role": "assistant", "content": "So.", "tool_calls": [{"id": "1", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": "wet"},
        ],
        tools=[{"function": function}],
        max_tokens=5,
        **shared,
    )
    assert (chat.sampling.temperature, chat.stop, chat.logit_bias) == (0.5, ("x",), {7: 1})
    assert chat == request_of(
        RESPONSES,
        instructions="Be brief.",
        input=[
            *HELLO,
            {"role": "assistant", "content": "So."},
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": "wet"},
        ],
        tools=[{"type": "function", **function}],
        max_output_tokens=5,
        **shared,
    )


@pytest.mark.parametrize(
    ("dialect", "fields", "field"),
    [
        (COMPLETIONS, {"prompt": "a", "guided_regex": "a"}, "guided_regex"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}}, "response_format"),
        (RESPONSES, {"input": "a", "text": {"format": {"type": "json_object"}}}, "text"),
    ],
)
def test_a_format_remembers_the_field_that_set_it(dialect, fields, field):
    assert request_of(dialect, **fields).output_format.field == field


@pytest.mark.parametrize(
    ("path", "field"), [("/v1/responses", "input"), ("/v1/chat/completions", "messages")]
)
def test_an_error_about_the_conversation_names_the_clients_field(path, field):
    response = error_response(ApiError(400, "`messages` is wrong.", "messages"), path)
    error = json.loads(response.body)["error"]
    assert (error["message"], error["param"]) == (f"`{field}` is wrong.", field)


@pytest.mark.parametrize(
    ("call", "call_id", "name", "arguments"),
    [
        ({"id": 0, "function": {"name": "f", "arguments": [1]}}, 0, "f", [1]),
        ({"id": None, "function": {"name": None, "arguments": None}}, "", "", {}),
        ({"id": "a", "function": None}, "a", "", {}),
    ],
)
def test_an_earlier_call_is_taken_as_the_client_kept_it(call, call_id, name, arguments):
    request = request_of(CHAT, messages=[{"role": "assistant", "tool_calls": [call]}])
    [passed] = template_message(request.prompt.messages[0], iter(()))["tool_calls"]
    assert (passed["id"], passed["function"]) == (call_id, {"name": name, "arguments": arguments})


def test_a_tools_schema_keeps_its_order():
    schema = {"properties": {}, "title": "F", "type": "object"}  # This is pydantic's order.
    tools = [{"function": {"name": "f", "parameters": schema}}]
    [tool] = request_of(CHAT, messages=HELLO, tools=tools).prompt.tools
    assert list(template_tool(tool)["function"]["parameters"]) == list(schema)


def test_an_input_item_whose_type_is_null_is_a_message():
    request = request_of(RESPONSES, input=[HELLO[0] | {"type": None}])
    assert request.prompt.messages == [ConversationMessage("user", "Hello")]
