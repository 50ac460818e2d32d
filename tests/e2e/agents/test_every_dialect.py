"""What must hold in all three dialects of a chat: the prefix cache, and a worker's death."""

import json
import os
import signal

import pytest

from tests.support.models import random_prompt

SYSTEM = "You are an agent. " * 80
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
LETTERS = {"type": "string", "pattern": "^[a-z]{1500}$"}


def chat_turns(cluster):
    messages = [{"role": "system", "content": f"chat {SYSTEM}"}, {"role": "user", "content": "Go"}]
    tools = [{"type": "function", "function": {"name": "f", "parameters": FLAG}}]
    while True:
        reply = cluster.client.chat.completions.create(
            model="tiny", messages=messages, tools=tools, tool_choice=tools[0]
        )
        yield reply.usage.prompt_tokens_details.cached_tokens / reply.usage.prompt_tokens
        message = reply.choices[0].message
        messages += [
            message,
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"},
        ]


def response_turns(cluster):
    tool, more = {"type": "function", "name": "f", "parameters": FLAG}, {"input": "Go"}
    while True:
        reply = cluster.client.responses.create(
            model="tiny", instructions=f"response {SYSTEM}", tools=[tool], tool_choice=tool, **more
        )
        yield reply.usage.input_tokens_details.cached_tokens / reply.usage.input_tokens
        result = {
            "type": "function_call_output",
            "call_id": reply.output[0].call_id,
            "output": "ok",
        }
        more = {"input": [result], "previous_response_id": reply.id}


def message_turns(cluster):
    messages = [{"role": "user", "content": "Go"}]
    options = {
        "tools": [{"name": "f", "input_schema": FLAG}],
        "tool_choice": {"type": "tool", "name": "f"},
    }
    while True:
        reply = cluster.anthropic.messages.create(
            model="tiny", max_tokens=99, system=f"message {SYSTEM}", messages=messages, **options
        )
        cached = reply.usage.cache_read_input_tokens
        yield cached / (cached + reply.usage.input_tokens)
        result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "ok"}
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]


@pytest.mark.parametrize("turns", [chat_turns, response_turns, message_turns])
def test_each_later_turn_of_twenty_is_nine_tenths_cached(cluster, turns):
    _, *later = (share for share, _ in zip(turns(cluster), range(20), strict=False))
    assert min(later) >= 0.9


def test_a_prompts_wait_behind_another_on_its_worker_is_queue_time(cluster):
    """The router's own queue is empty, since both prefill workers have rows to spare."""
    names = [f"vllm:request_{stage}_time_seconds_sum" for stage in ("queue", "prefill")]
    before = [*map(cluster.metric, names)]
    cluster.tokens_at_once([(random_prompt(1000, index), 1) for index in range(16)])
    queue_s, prefill_s = (
        cluster.metric(name) - old for name, old in zip(names, before, strict=True)
    )
    assert queue_s > prefill_s  # Each waits for three or four others, on average.


def test_a_stream_of_each_dialect_survives_its_decode_worker(cluster):
    hello, format = [{"role": "user", "content": "Hi"}], {"type": "json_schema", "schema": LETTERS}
    bodies = {
        "/v1/chat/completions": {"messages": hello, "guided_json": LETTERS},
        "/v1/responses": {"input": hello, "text": {"format": format}},
        "/v1/messages": {
            "messages": hello,
            "max_tokens": 2000,
            "output_config": {"format": format},
        },
    }

    def open_stream(path):
        body = bodies[path] | {"stream": True, "temperature": 0}
        return cluster.http.send(cluster.http.build_request("POST", path, json=body), stream=True)

    def text_of(stream):
        events = [
            json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")
        ]
        deltas = [event.get("choices", [event])[0].get("delta", "") for event in events]
        return "".join(
            d if isinstance(d, str) else d.get("content", d.get("text", "")) for d in deltas
        )

    expected = text_of(open_stream("/v1/messages"))
    before = cluster.metric("kvbaton_requests_resumed_total")
    os.kill(cluster.pid("decode-0"), signal.SIGSTOP)
    streams = [*map(open_stream, bodies)]  # Each has its first token from a prefill worker.
    cluster.restart("decode-0")
    assert ([*map(text_of, streams)], len(expected)) == ([expected] * 3, 1502)
    assert cluster.metric("kvbaton_requests_resumed_total") >= before + 3
