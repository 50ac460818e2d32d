"""/v1/messages, through Anthropic's official client."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

HELLO = [{"role": "user", "content": "Hello"}]
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"name": "f", "description": "Switches.", "input_schema": FLAG}]
OPEN = {"chat_template_kwargs": {"greeting": "<think>"}}  # The prompt begins the reasoning.


def exactly(text):
    return {"format": {"type": "json_schema", "schema": {"const": text}}}


def ask(cluster, **options):
    """Returns the reply, which must be valid in the client's types, and the same if streamed."""
    options = {"model": "tiny", "max_tokens": 100, "messages": HELLO} | options
    options["extra_body"] = options.get("extra_body", {}) | {"temperature": 0}
    messages = cluster.anthropic.messages
    whole = Message.model_validate(messages.create(**options).to_dict())
    with messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    with messages.with_streaming_response.create(stream=True, **options) as response:
        lines = [line.split(": ", 1)[1] for line in response.iter_lines() if line]
    events = map(pydantic.TypeAdapter(RawMessageStreamEvent).validate_json, lines[1::2])
    assert [event.type for event in events] == lines[::2]
    assert (lines[0], *lines[-4::2]) == ("message_start", "message_delta", "message_stop")

    def essence(reply):
        fields = {"type", "text", "thinking", "signature", "name", "input"}
        blocks = [block.model_dump(include=fields) for block in reply.content]
        return blocks, reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens

    assert essence(whole) == essence(streamed)
    return whole


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({}, '"abcd"', "end_turn", None),
        ({"max_tokens": 3}, '"ab', "max_tokens", None),
        ({"stop_sequences": ["x", "cd"]}, '"ab', "stop_sequence", "cd"),
        ({"stop_sequences": ['"']}, "", "stop_sequence", '"'),
    ],
)
def test_an_answer_says_why_it_ended(cluster, options, text, reason, sequence):
    reply = ask(cluster, output_config=exactly("abcd"), **options)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        text,
        reason,
        sequence,
    )


def test_a_thought_and_a_call_go_back_as_the_same_prompt_as_a_chats(cluster):
    thinking = {"type": "enabled", "budget_tokens": 5}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first = ask(cluster, tools=TOOLS, tool_choice=choice, thinking=thinking, extra_body=OPEN)
    thought, call = first.content
    assert (thought.type, call.name, first.stop_reason) == ("thinking", "f", "tool_use")
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "42"}],
    }
    turns = [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
    ]
    options = {
        "system": [{"type": "text", "text": "Be"}],
        "messages": HELLO + turns,
        "tools": TOOLS,
    }
    second = ask(cluster, max_tokens=8, **options)
    counted = cluster.anthropic.messages.count_tokens(model="tiny", **options)
    assert counted.input_tokens == prompt_tokens(second.usage)

    made = {"function": {"name": "f", "arguments": json.dumps(call.input)}}
    chat = [
        {"role": "system", "content": "Be"},
        *HELLO,
        {"role": "assistant", "reasoning": thought.thinking, "tool_calls": [made]},
        {"role": "tool", "content": "42"},
        {"role": "user", "content": "So?"},
    ]
    tools = [{"function": {"name": "f", "description": "Switches.", "parameters": FLAG}}]
    same = cluster.client.chat.completions.create(
        model="tiny", messages=chat, tools=tools, max_tokens=8, temperature=0
    )
    assert (same.usage.prompt_tokens, same.choices[0].message.content) == (
        counted.input_tokens,
        second.content[0].text,
    )


def test_a_last_message_of_the_assistants_is_continued(cluster):
    begun = [*HELLO, {"role": "assistant", "content": "So"}]
    count = cluster.anthropic.messages.count_tokens(model="tiny", messages=begun).input_tokens
    assert count == 1 + len("[user]Hello\n[assistant]So")


def test_the_shape_of_claude_codes_requests_gets_answers_from_the_cache(cluster):
    def send(nonce, messages):
        cached = {"cache_control": {"type": "ephemeral"}}
        billing = f"x-anthropic-billing-header: cc_version=2.1.177; cc_entrypoint=cli; cch={nonce};"
        body = {
            "model": "claude-sonnet-4-5",
            "max_tokens": 32_000,
            "system": [
                {"type": "text", "text": billing},
                {"type": "text", "text": "Be " * 300} | cached,
            ],
            "messages": messages,
            "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
            "metadata": {"user_id": "a"},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"} | exactly("a"),
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        reply = cluster.http.post("/v1/messages?beta=true", json=body)
        return Message.model_validate_json(reply.text).usage

    assert cluster.http.head("/", headers={"Authorization": ""}).status_code == 200
    reminder = {"role": "system", "content": "<total_tokens>1 left</total_tokens>"}
    first = send("fa690", [*HELLO, reminder])
    second = send(
        "36ee5", [*HELLO, reminder, {"role": "assistant", "content": "a"}, *HELLO, reminder]
    )
    assert second.cache_read_input_tokens > prompt_tokens(first) - 16


@pytest.mark.parametrize(
    ("options", "status", "kind", "words"),
    [
        (
            {"extra_headers": {"X-Api-Key": "x", "Authorization": ""}},
            401,
            "authentication_error",
            "key",
        ),
        ({"model": "other"}, 404, "not_found_error", "`other` does not exist"),
        ({"system": "a" * 5000}, 400, "invalid_request_error", "prompt is too long"),
        ({"system": [{"type": "image"}]}, 400, "invalid_request_error", "'image' is not supported"),
        ({"extra_body": {"mcp_servers": [{}]}}, 400, "invalid_request_error", "`mcp_servers`"),
    ],
)
def test_an_error_has_anthropics_shape(cluster, options, status, kind, words):
    with pytest.raises(anthropic.APIStatusError, match=words) as refusal:
        cluster.anthropic.messages.create(
            **{"model": "tiny", "max_tokens": 1, "messages": HELLO} | options
        )
    body = refusal.value.body
    assert (refusal.value.status_code, body["type"], body["error"]["type"]) == (
        status,
        "error",
        kind,
    )
