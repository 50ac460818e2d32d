"""What a body hands on to a chat template."""

import pytest

from router.api.parsing import convert
from router.api.requests import ChatBody, ChatMessage
from router.api.responses_body import ResponsesBody

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("call", "call_id", "name", "arguments"),
    [
        ({"id": 0, "function": {"name": "f", "arguments": [1]}}, 0, "f", [1]),
        ({"id": None, "function": {"name": None, "arguments": None}}, "", "", {}),
        ({"id": "a", "function": None}, "a", "", {}),
    ],
)
def test_an_earlier_call_is_taken_as_the_client_kept_it(call, call_id, name, arguments):
    body = convert({"messages": [{"role": "assistant", "tool_calls": [call]}]}, ChatBody)
    [passed] = body.messages[0].for_template()["tool_calls"]
    assert (passed["id"], passed["function"]) == (call_id, {"name": name, "arguments": arguments})


def test_a_tools_schema_keeps_its_order():
    schema = {"properties": {}, "title": "F", "type": "object"}  # As pydantic writes it.
    tools = [{"function": {"name": "f", "parameters": schema}}]
    [tool] = convert({"messages": HELLO, "tools": tools}, ChatBody).tools
    assert list(tool.for_template()["function"]["parameters"]) == list(schema)


def test_an_input_item_whose_type_is_null_is_a_message():
    body = convert({"input": [HELLO[0] | {"type": None}]}, ResponsesBody)
    assert body.as_chat().messages == [ChatMessage("user", "Hello")]
