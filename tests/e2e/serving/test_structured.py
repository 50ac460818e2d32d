"""Structured output, tools and reasoning across a real handoff, through the official client.

The tiny model writes nonsense, so every valid answer here is the grammar's doing.
"""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.models import EOS, MARKERS, byte_tokenizer
from tests.support.replies import ID, scripted, stream_response

HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = {"model": "tiny", "messages": HELLO, "reasoning_effort": "none"}


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad", "ça va"]
    sure: bool


# The tools are short, because the context holds only 512 bytes.
MOOD = {"properties": {"m": {"enum": ["a", "é"]}}, "required": ["m"]}
FUNCTIONS = [{"name": "f", "parameters": MOOD, "strict": True}, {"name": "g", "strict": True}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {"f": [{"m": "a"}, {"m": "é"}], "g": [{}]}


@pytest.mark.runs_on("ipc", "mooncake")
def test_a_hundred_choices_all_follow_a_schema_from_their_first_token(cluster):
    reply = cluster.client.chat.completions.parse(response_format=Verdict, n=100, seed=1, **PLAIN)
    assert len({repr(choice.message.parsed) for choice in reply.choices}) > 2
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-[a-f]{2,4}"}}, "[0-9]{3}-[a-f]{2,4}"),
        ({"structured_outputs": {"choice": ["yes", "no", "🦀"]}}, "yes|no|🦀"),
        ({"guided_json": {"type": "integer", "minimum": 10, "maximum": 19}}, "1[0-9]"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {ID("}"): 100}}, "{}"),
        # These spell special tokens.
        ({"guided_choice": ["a</s>b"]}, "a</s>b"),
        ({"guided_regex": r"<think>\d<\/think>"}, "<think>[0-9]</think>"),
    ],
)
def test_every_kind_of_format_ends_by_itself(cluster, fields, pattern):
    for choice in cluster.complete("a", 30, n=4, temperature=1, **fields)["choices"]:
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_a_bad_schema_gets_400_before_any_prefill(cluster):
    before = cluster.settled("kvbaton_prefill_tokens_total")
    for schema, fault in (({"type": "nope"}, "nope"), ({"uniqueItems": True}, "uniqueItems")):
        format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        with pytest.raises(openai.BadRequestError, match=fault) as refusal:
            cluster.client.chat.completions.create(response_format=format, stream=True, **PLAIN)
        assert (refusal.value.param, refusal.value.code) == ("response_format", "invalid_grammar")
    assert cluster.settled("kvbaton_prefill_tokens_total") == before


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


@pytest.mark.runs_on("ipc", "mooncake")
def test_required_calls_are_valid_and_the_same_streamed_or_not(cluster):
    tools = [{"type": "function", "function": f | {"strict": False}} for f in FUNCTIONS]
    options = {"model": "tiny", "messages": HELLO, "tools": tools, "tool_choice": "required"}
    options |= {"n": 12, "seed": 3, "temperature": 9, "reasoning_effort": "none"}
    whole = cluster.client.chat.completions.create(**options)
    with cluster.client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    ended = [choice for choice in whole.choices if choice.finish_reason == "tool_calls"]
    assert {1, 2} <= {len(choice.message.tool_calls) for choice in ended}
    for choice in ended:
        assert choice.message.content is None
        assert all(json.loads(text) in ARGUMENTS[name] for name, text in calls_of(choice.message))
        same = streamed.choices[choice.index]
        assert (calls_of(same.message), same.finish_reason) == (
            calls_of(choice.message),
            "tool_calls",
        )
        calls = same.message.tool_calls
        assert [call.index for call in calls] == list(range(len({call.id for call in calls})))


@pytest.mark.runs_on("ipc", "mooncake")
def test_a_named_call_and_its_result_go_round(cluster):
    create, named = (
        cluster.client.chat.completions.create,
        {"type": "function", "function": {"name": "g"}},
    )
    options = PLAIN | {"tools": TOOLS[1:], "tool_choice": named}
    [choice] = create(**options).choices
    assert (calls_of(choice.message), choice.finish_reason) == ([("g", "{}")], "tool_calls")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "42!"}
    options |= {
        "messages": [*HELLO, choice.message, result],
        "tool_choice": "none",
        "max_tokens": 3,
    }
    reply = create(**options, extra_body={"return_token_ids": True})
    prompt = byte_tokenizer().decode(reply.prompt_token_ids)
    assert '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>' in prompt and "42!" in prompt
    assert reply.choices[0].message.tool_calls is None


@pytest.mark.runs_on("ipc", "mooncake")
def test_with_auto_the_model_may_talk_or_call(cluster):
    def answer(**biases):
        bias = {ID(token): value for token, value in biases.items()}
        options = PLAIN | {"tools": TOOLS[1:], "logit_bias": bias, "temperature": 0}
        options["extra_body"] = {"min_tokens": 1}
        return cluster.client.chat.completions.create(**options).choices[0]

    talk, call = answer(**{"</s>": 100, "x": 50}), answer(**{"</s>": 100, "<tool_call>": 50})
    assert (talk.message.content, talk.message.tool_calls, talk.finish_reason) == (
        "x",
        None,
        "stop",
    )
    assert (calls_of(call.message), call.finish_reason) == ([("g", "{}")], "tool_calls")


THOUGHT = scripted("<think>", "1", "2", "</think>", "3", "</s>")


@pytest.mark.runs_on("ipc", "mooncake")
def test_reasoning_is_split_from_content_unless_it_is_switched_off(cluster):
    create, options = cluster.client.chat.completions.create, {"model": "tiny", "messages": HELLO}
    whole = create(**options, extra_body=THOUGHT)
    message = whole.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("12", "12", "3")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4
    deltas = [c.choices[0].delta for c in create(**options, stream=True, extra_body=THOUGHT)]
    assert [getattr(d, "reasoning", None) for d in deltas] == [None, "1", "2", None, None, None]
    assert [d.content for d in deltas] == ["", "", "", "", "3", ""]

    off = {"chat_template_kwargs": {"enable_thinking": False}, "return_token_ids": True}
    reply = create(**options, extra_body=THOUGHT | off)
    assert MARKERS["</think>"] in reply.prompt_token_ids[-3:]
    assert reply.choices[0].token_ids[-1] == EOS
    assert (
        reply.choices[0].message.content,
        "reasoning" in reply.choices[0].message.to_dict(),
    ) == ("123", False)


@pytest.mark.runs_on("ipc", "mooncake")
def test_a_format_binds_the_content_and_not_the_reasoning(cluster):
    fields = THOUGHT | {"guided_choice": ["yes"]}
    reply = cluster.client.chat.completions.create(model="tiny", messages=HELLO, extra_body=fields)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("12", "yes")


def test_an_empty_pattern_leaves_room_for_reasoning(cluster):
    fields = THOUGHT | {"guided_regex": ""}
    reply = cluster.client.chat.completions.create(model="tiny", messages=HELLO, extra_body=fields)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("12", "")


def test_a_response_streams_reasoning_then_text(cluster):
    kinds, final = stream_response(cluster, input="Hello", instructions="Be", extra_body=THOUGHT)

    def item(text, deltas):
        events = [*[f"{text}.delta"] * deltas, f"{text}.done", "content_part.done"]
        return ["output_item.added", "content_part.added", *events, "output_item.done"]

    expected = ["created", "in_progress", *item("reasoning_text", 2), *item("output_text", 1)]
    assert kinds == [*expected, "completed"]
    assert (final.output[0].content[0].text, final.output_text, final.store) == ("12", "3", True)
    prompt = "<s>[system]Be\n[user]Hello\n[assistant]"
    assert (final.usage.input_tokens, final.usage.output_tokens) == (len(prompt) - 2, 6)


@pytest.mark.runs_on("ipc", "mooncake")
def test_a_response_calls_a_function_and_takes_its_output(cluster):
    tools = [{"type": "function", **FUNCTIONS[0]}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    kinds, final = stream_response(cluster, input="Hello", extra_body=THOUGHT, **options)
    assert kinds[-3:] == ["function_call_arguments.done", "output_item.done", "completed"]
    _, call = final.output
    assert (call.name, call.status) == ("f", "completed")
    assert json.loads(call.arguments) in ARGUMENTS["f"]

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "42!"}
    second = cluster.client.responses.create(
        model="tiny", input=[*HELLO, *final.output, result], max_output_tokens=2
    )
    function = {"name": "f", "arguments": call.arguments}
    turn = {"role": "assistant", "reasoning": "12", "tool_calls": [{"function": function}]}
    same = {"messages": [*HELLO, turn, {"role": "tool", "content": "42!"}]}
    assert second.usage.input_tokens == cluster.http.post("/tokenize", json=same).json()["count"]


def test_a_response_is_parsed_or_says_that_it_is_incomplete(cluster):
    options = {"input": "Hello", "reasoning": {"effort": "none"}}
    parsed = cluster.client.responses.parse(model="tiny", text_format=Verdict, **options)
    assert isinstance(parsed.output_parsed, Verdict)
    forced = {"structured_outputs": {"regex": "abcdef"}}
    kinds, final = stream_response(cluster, max_output_tokens=3, extra_body=forced, **options)
    assert (kinds[-1], final.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (final.output_text, final.output[0].status) == ("abc", "incomplete")


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "was not found"),
        ({"background": True}, "background", "background"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input",
            "input_image",
        ),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input", "item 'x' was not found"),
        ({"input": "a" * 600}, "input", "maximum context length"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text", "`text`"),
    ],
)
def test_what_a_response_cannot_do_is_refused_by_name(cluster, fields, param, named):
    with pytest.raises(openai.BadRequestError, match=named) as refusal:
        cluster.client.responses.create(**{"model": "tiny", "input": "Hi"} | fields)
    assert refusal.value.param == param
