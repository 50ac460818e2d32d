"""Stored responses, and the tools that coding agents send, through the official client."""

import json

import openai
import pytest

from tests.support.replies import scripted, stream_response

FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FUNCTION = {"type": "function", "name": "f", "parameters": FLAG, "strict": False}
HELLO = {"role": "user", "content": "Hello"}


def create(cluster, **options):
    options = {"max_output_tokens": 100, "temperature": 0} | options
    return cluster.client.responses.create(model="tiny", **options)


def test_three_ways_to_go_on_give_the_same_answer(cluster):
    options = {"tools": [FUNCTION], "max_output_tokens": 60}
    first = create(
        cluster,
        input="Hello",
        instructions="Once.",
        tool_choice={"type": "function", "name": "f"},
        **options,
    )
    [call] = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "42"}
    replies = [
        create(cluster, input=[HELLO, call, result], **options),
        create(
            cluster, input=[HELLO, {"type": "item_reference", "id": call.id}, result], **options
        ),
        create(cluster, input=[result], previous_response_id=first.id, **options),
    ]
    assert len({(each.usage.input_tokens, each.output_text) for each in replies}) == 1
    assert replies[2].previous_response_id == first.id


def test_a_response_is_read_back_until_it_is_deleted(cluster):
    first = create(cluster, input="Hello", max_output_tokens=3, metadata={"a": "b"})
    second = create(cluster, input="More", max_output_tokens=3, previous_response_id=first.id)
    assert cluster.client.responses.retrieve(first.id).to_dict() == first.to_dict()
    assert first.id[5:] not in cluster.http.get("/dashboard/data").text
    cluster.client.responses.delete(first.id)
    unstored = create(cluster, input="Hello", max_output_tokens=3, store=False)
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            cluster.client.responses.retrieve(gone.id)
    with pytest.raises(openai.BadRequestError, match="An earlier turn") as refusal:
        create(cluster, input="More", previous_response_id=second.id)
    assert refusal.value.code == "previous_response_not_found"


def test_a_namespaced_and_a_custom_tool_are_called_by_their_own_names(cluster):
    format = {"type": "grammar", "syntax": "regex", "definition": "a\nb"}
    custom = {"type": "custom", "name": "patch", "format": format}
    tools = [
        FUNCTION,
        {"type": "namespace", "name": "mcp__x__", "description": "X", "tools": [FUNCTION]},
        custom,
    ]
    options = {"input": "Hello", "tools": tools, "temperature": 0}
    named = {"type": "function", "name": "f", "namespace": "mcp__x__"}
    [call] = stream_response(cluster, tool_choice=named, **options)[1].output
    assert (call.type, call.namespace, call.name) == ("function_call", "mcp__x__", "f")
    kinds, final = stream_response(
        cluster, tool_choice={"type": "custom", "name": "patch"}, **options
    )
    assert kinds[3:5] == ["custom_tool_call_input.delta", "custom_tool_call_input.done"]
    assert [(item.type, item.input) for item in final.output] == [("custom_tool_call", "a\nb")]


def test_the_shape_of_codexs_second_request_gets_an_answer(cluster):
    def message(role, text):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
    body = {
        "model": "tiny",
        "instructions": "You are a coding agent.",
        "input": [
            message("developer", "Ask before you write."),
            message("user", "Fix it."),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
            message("assistant", "I will.") | {"phase": "commentary"},
            {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
            {"type": "custom_tool_call", "call_id": "1", "name": "apply_patch", "input": "***"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "Done."},
            {
                "type": "function_call",
                "call_id": "2",
                "namespace": "mcp__x__",
                "name": "f",
                "arguments": "{}",
            },
            {
                "type": "function_call_output",
                "call_id": "2",
                "output": [{"type": "input_text", "text": "1"}],
            },
            message("developer", "The sandbox has changed."),
        ],
        "tools": [
            FUNCTION,
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
            {"type": "namespace", "name": "mcp__x__", "description": "X", "tools": [FUNCTION]},
            {"type": "web_search", "external_web_access": False},
            {"type": "image_generation", "output_format": "png"},
            {
                "type": "tool_search",
                "execution": "client",
                "description": "Finds.",
                "parameters": FLAG,
            },
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-session",
        "text": {"verbosity": "low"},
        "client_metadata": {"a": "b"},
    }
    reply = cluster.http.post("/v1/responses", json=body | scripted("§", "</s>"))
    assert json.loads(reply.text.rpartition("data: ")[2])["type"] == "response.completed"


def test_log_probabilities_come_with_the_text(cluster):
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    _, final = stream_response(
        cluster, input="Hello", extra_body=scripted("1", "2", "</s>"), **options
    )
    scores = final.output[0].content[0].logprobs
    assert [(each.token, len(each.top_logprobs)) for each in scores[:2]] == [("1", 2), ("2", 2)]


def test_the_oldest_turns_are_left_out_only_on_request(cluster):
    turn = [{"role": "user", "content": "a" * 500}, {"role": "assistant", "content": "b"}]
    options = {"input": [*turn * 12, HELLO], "instructions": "Be", "max_output_tokens": 1}
    assert 2500 < create(cluster, truncation="auto", **options).usage.input_tokens < 4096
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(cluster, **options)


def test_the_id_in_the_logs_does_not_open_a_stored_response(cluster):
    reply = create(cluster, input="Hello", max_output_tokens=1)
    assert reply.id.startswith(f"resp_{reply._request_id}")
    with pytest.raises(openai.NotFoundError):
        cluster.client.responses.retrieve(f"resp_{reply._request_id}")


def test_an_mcp_tool_is_refused_where_its_credentials_would_be_stored(cluster):
    mcp = {"type": "mcp", "server_label": "s", "server_url": cluster.mcp_url, "authorization": "k"}
    for options in (
        {"input": [{"type": "additional_tools", "tools": [mcp]}, HELLO]},
        {"input": "Hello", "tools": [{"type": "namespace", "name": "n", "tools": [mcp]}]},
    ):
        with pytest.raises(openai.BadRequestError, match="'mcp'"):
            create(cluster, **options)


def test_a_null_in_a_part_and_a_whole_float_are_taken(cluster):
    part = {"type": "output_text", "text": "a", "refusal": None}
    earlier = [HELLO, {"role": "assistant", "content": [part]}, HELLO]
    assert create(cluster, input=earlier, max_output_tokens=1, extra_body={"n": 1.0}).usage
