"""What clients send to /v1/chat/completions beyond the usual, through the official client."""

import json
import socket

import openai
import pytest

from tests.e2e.agents.conftest import KEY
from tests.support.models import MARKERS, SECOND_EOS
from tests.support.replies import scripted

HELLO = [{"role": "user", "content": "Hello"}]
FLAG = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": FLAG}} for name in "fg"]
THOUGHT = scripted("<think>", "1", "2", "</think>", "3", "4", "</s>")


def chat(cluster, messages=HELLO, **fields):
    fields = {"max_tokens": 200, "temperature": 0} | fields
    return cluster.client.chat.completions.create(
        model="tiny", messages=messages, extra_body=fields
    )


def prompt_of(cluster, **fields):
    tokens = cluster.http.post("/tokenize", content=json.dumps(fields)).json()["tokens"]
    return cluster.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_an_offer_of_http_2_is_declined_and_the_body_is_read(cluster):
    body = json.dumps({"messages": HELLO, "max_tokens": 2})
    request = (
        "POST /v1/chat/completions HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\n"
        "Upgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
        f"x-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with socket.create_connection(("127.0.0.1", cluster.base), 30) as connection:
        connection.sendall(
            f"{request}{request}GET / HTTP/1.1\r\nConnection: close\r\n\r\n".encode()
        )
        replies = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    assert (replies.count(b"HTTP/1.1 200"), replies.count(b'"chat.completion"')) == (3, 2)


def test_every_form_of_a_message_reaches_the_prompt(cluster):
    parts = [{"type": "thinking", "thinking": "Hm."}, "Blue", {"type": "refusal", "refusal": "No."}]
    messages = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": "B"},
        {"role": "user", "content": "cut \ud83d, whole 🦀, spelt \\ud83d"},
        {"role": "assistant", "content": parts, "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "C"},
        {"role": "system", "content": "D"},
    ]
    assert prompt_of(cluster, messages=messages) == (
        "<s>[system]A\n\nB\n[user]cut \ufffd, whole 🦀, spelt \\ud83d\n"
        '[assistant]<think>Hm.</think>Blue\nNo.<tool_call>\n{"name": "f", "arguments": {}}\n'
        "</tool_call>\n[tool]C\n[user]D\n[assistant]<think></think>"
    )


@pytest.mark.parametrize(
    ("fields", "may_think"),
    [
        ({}, False),
        ({"reasoning_effort": "high"}, True),
        ({"enable_thinking": True}, True),
        ({"enable_thinking": False, "reasoning_effort": "high"}, False),
        ({"enable_thinking": False, "chat_template_kwargs": {"thinking": True}}, True),
    ],
)
def test_a_request_overrides_the_servers_choice_of_thinking(cluster, fields, may_think):
    assert prompt_of(cluster, messages=HELLO, **fields).endswith("[assistant]") == may_think


def test_a_generous_max_tokens_is_cut_to_the_room_that_is_left(cluster):
    messages = [{"role": "user", "content": "a" * 4050}]
    reply = chat(cluster, messages, max_tokens=32_000, ignore_eos=True, top_k=40.0, seed="1")
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (4096, "length")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        chat(cluster, messages * 2, max_tokens=32_000)


@pytest.mark.parametrize(("side", "kept"), [("left", [3, 4]), ("right", [1, 2])])
def test_a_prompt_is_truncated_on_request(cluster, side, kept):
    reply = cluster.complete([1, 2, 3, 4], 1, truncate_prompt_tokens=2, truncation_side=side)
    assert reply["choices"][0]["prompt_token_ids"] == kept


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("<end>", "1", "stop"), ("1<end>", "", "stop"), ("<end>x", "12", "length")],
)
def test_a_stop_string_may_name_a_special_token(cluster, stop, text, reason):
    [choice] = cluster.complete("a", 3, stop=stop, **scripted("1", "<end>", "2"))["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    assert choice["token_ids"][1] == SECOND_EOS


def test_stop_strings_bind_the_answer_and_not_the_reasoning(cluster):
    message = chat(cluster, enable_thinking=True, stop=["2", "4"], **THOUGHT).choices[0].message
    assert (message.reasoning, message.content) == ("12", "3")


def test_reasoning_can_be_hidden_or_given_a_budget(cluster):
    hidden = chat(cluster, enable_thinking=True, include_reasoning=False, **THOUGHT).choices[0]
    assert (hidden.message.content, "reasoning" in hidden.message.to_dict()) == ("34", False)
    fields = {"enable_thinking": True, "thinking_token_budget": 1, "return_token_ids": True}
    [cut] = chat(cluster, **fields, **THOUGHT).choices
    assert (cut.message.reasoning, cut.message.content) == ("1", "234")
    assert cut.token_ids[2] == MARKERS["</think>"]


@pytest.mark.parametrize("name", "fg")
def test_only_an_allowed_tool_is_called_although_all_are_shown(cluster, name):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    [call] = chat(cluster, parallel_tool_calls=False, **fields).choices[0].message.tool_calls
    assert call.function.name == name
    assert prompt_of(cluster, messages=HELLO, **fields) == prompt_of(
        cluster, messages=HELLO, tools=TOOLS
    )


def test_the_older_functions_get_the_older_reply(cluster):
    functions = [tool["function"] for tool in TOOLS]
    [choice] = chat(cluster, functions=functions, function_call={"name": "g"}).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "g")
    assert json.loads(choice.message.function_call.arguments).keys() == {"on"}


def test_a_custom_tool_gets_plain_text_and_a_hosted_one_is_skipped(cluster):
    format = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'say "hi"'}}
    tools = [{"type": "custom", "custom": {"name": "p", "format": format}}, {"type": "web_search"}]
    choice = {"type": "custom", "custom": {"name": "p"}}
    message = chat(cluster, tools=tools, tool_choice=choice).choices[0].message
    assert (message.tool_calls[0].type, message.tool_calls[0].custom.input) == (
        "custom",
        'say "hi"',
    )
    assert '{"input": "say \\"hi\\""}' in prompt_of(cluster, messages=[*HELLO, message.to_dict()])


@pytest.mark.parametrize(
    "odd", [{"$ref": "#/nowhere"}, {"type": "string", "pattern": r"(a)\1"}, {"type": 1}]
)
def test_no_schema_fails_a_request_unless_its_tool_is_strict(cluster, odd):
    function = {"name": "f", "parameters": {"properties": {"a": odd}, "required": ["a"]}}
    fields = {"tool_choice": "required", "logit_bias": scripted("}")["logit_bias"]}
    reply = chat(cluster, tools=[{"function": function}], **fields)
    assert reply.choices[0].message.tool_calls[0].function.name == "f"
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat(cluster, tools=[{"function": function | {"strict": True}}], **fields)
