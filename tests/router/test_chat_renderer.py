"""From a chat to its prompt, and to the grammar of its answer, for each kind of template."""

import functools
import json

import pytest

from engine.config import TokenizerSource
from engine.models.tokenizer import read_tokenizer
from engine.sampling.grammar import Grammars
from router.api.openai.chat import CHAT
from router.chat.grammar import grammar_for
from router.chat.renderer import ChatRenderer
from router.frontend.tokenizer import Tokenizer
from tests.support.models import HERMES_TEMPLATE, LLAMA_TEMPLATE, TEMPLATE

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}},
    {"type": "function", "function": {"name": 'ti"me'}},
]
ASK = [{"role": "user", "content": "Hi"}]
CALLS = [
    {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}},
    {"id": "2", "function": {"name": "time", "arguments": ""}},
]
HISTORY = [
    *ASK,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "1", "content": "wet"},
    {"role": "tool", "tool_call_id": "2", "content": [{"type": "text", "text": "noon"}]},
]


def chat_request(**fields):
    return CHAT.parse(json.dumps(fields).encode()).to_request()


@pytest.fixture(scope="module")
def render(tiny):
    def render(template, messages=ASK, parsers=(None, None), **fields):
        renderer = ChatRenderer(Tokenizer(read_tokenizer(tiny), template).chat_template, *parsers)
        return renderer.render(chat_request(messages=messages, **fields).prompt)[:2]

    return render


def test_a_template_that_knows_tools_gets_them_and_their_arguments_as_objects(render):
    text, expected = render(HERMES_TEMPLATE, HISTORY, tools=TOOLS)
    assert text.startswith('<s>[tools][{"type": "function", "function": {"name": "weather"')
    assert '{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call><tool_call>' in text
    assert "[tool]wet\n[tool]noon\n" in text
    assert expected.tool_use.format.closing == "</tool_call>"


def test_llamas_template_gets_parallel_calls_one_at_a_time(render):
    text, expected = render(LLAMA_TEMPLATE, HISTORY, tools=TOOLS)
    assert '"Köln"}}\n[assistant]{"name": "time", "parameters": {}}\n[tool]wet' in text
    assert (expected.tool_use.format.arguments_key, expected.thinking) == ("parameters", None)


def test_any_other_template_has_tools_and_calls_spelt_out(render):
    text, _ = render(TEMPLATE, [{"role": "system", "content": "Be brief."}, *HISTORY], tools=TOOLS)
    system, rest = text.split("[user]", 1)
    assert system.startswith("<s>[system]Be brief.\n\nYou can call") and json.dumps(CITY) in system
    assert rest == (
        'Hi\n[assistant]<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n'
        '</tool_call>\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>\n'
        "[user]<tool_response>\nwet\n</tool_response>\n<tool_response>\nnoon\n</tool_response>\n"
        "[assistant]"
    )
    named, _ = render(TEMPLATE, parsers=("llama3_json", None), tools=TOOLS)
    assert '{"name": "function_name", "parameters":' in named


@pytest.mark.parametrize("template", [TEMPLATE, HERMES_TEMPLATE])
def test_with_tool_choice_none_the_model_sees_no_tools(render, template):
    assert render(template, tools=TOOLS, tool_choice="none") == render(template)


OFF = {"chat_template_kwargs": {"enable_thinking": False}}
BEGUN = {"continue_final_message": True}


@pytest.mark.parametrize(
    ("template", "fields", "ending", "is_open"),
    [
        (HERMES_TEMPLATE, {}, "[assistant]", False),
        (HERMES_TEMPLATE, OFF, "[assistant]<think></think>", None),
        (HERMES_TEMPLATE, {"reasoning_effort": "none"}, "[assistant]<think></think>", None),
        (TEMPLATE + "<think>\n\n", {}, "[assistant]<think>\n", True),
        (TEMPLATE + "<think>\n\n", OFF, "[assistant]<think>\n\n</think>\n\n", None),
        (TEMPLATE, OFF, "[assistant]<think>\n\n</think>\n\n", None),
        (TEMPLATE, {"messages": [{"role": "user", "content": "<think>"}]}, "[assistant]", False),
        (
            TEMPLATE,
            {"messages": [{"role": "assistant", "content": "<think>a"}], **BEGUN},
            "a",
            True,
        ),
        (TEMPLATE, {"messages": [{"role": "assistant", "content": "So"}], **BEGUN}, "So", None),
    ],
)
def test_the_prompts_end_says_whether_the_answer_reasons(render, template, fields, ending, is_open):
    text, expected = render(template, parsers=(None, "qwen3"), **fields)
    assert (text.endswith(ending), expected.thinking and expected.thinking.is_open) == (
        True,
        is_open,
    )


def test_reasoning_is_split_only_if_the_template_or_the_cluster_file_says_so(render):
    assert render(HERMES_TEMPLATE)[1].thinking
    assert not render(TEMPLATE)[1].thinking
    assert not render(HERMES_TEMPLATE, parsers=(None, "none"))[1].thinking


@pytest.fixture(scope="module", params=["markers are tokens", "markers are text"])
def accepts(request, tiny, smollm):
    folder = tiny if request.param == "markers are tokens" else smollm

    @functools.cache
    def load(template):
        tokenizer = Tokenizer(spec := read_tokenizer(folder), template)
        size, eos = (300, 257) if folder == tiny else (49152, 2)
        return tokenizer, Grammars(TokenizerSource(spec.definition, size, (eos,))), eos

    def accepts(template, text, **fields):
        tokenizer, grammars, eos = load(template)
        renderer = ChatRenderer(tokenizer.chat_template, None, None)
        chat = chat_request(messages=ASK, **fields)
        expected = renderer.render(chat.prompt).expected
        grammar = grammar_for(chat.output_format, expected, tokenizer.added_ids(renderer.markers))
        token_ids = [*tokenizer.encode(text, False), eos]
        return grammars.matcher(grammar.text)._matcher.validate_tokens(token_ids) == len(token_ids)

    return accepts


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


WEATHER = tagged('{"name": "weather", "arguments": {"city": "Köln"}}')
TIME = tagged('{"name": "ti\\"me", "arguments": {}}')
NO_CITY = tagged('{"name": "weather", "arguments": {}}')
BARE = '{"name": "weather", "parameters": {"city":"Köln"}}'
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
PERSON = {"properties": {"name": {"type": "string"}}}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}


@pytest.mark.parametrize(
    ("template", "fields", "good", "bad"),
    [
        (TEMPLATE, REQUIRED, [WEATHER, f"{TIME}\n{WEATHER}"], ["Hi", "", NO_CITY, f"{TIME} ok"]),
        (TEMPLATE, REQUIRED | {"parallel_tool_calls": False}, [TIME], [f"{TIME}\n{TIME}"]),
        (TEMPLATE, NAMED, [WEATHER], [TIME, f"{WEATHER}\n{WEATHER}"]),
        (TEMPLATE, {"tools": TOOLS}, ["A < b", f"Sure.\n{WEATHER}", TIME], [f"Sure.\n{NO_CITY}"]),
        (TEMPLATE, {"tools": TOOLS} | JSON, [WEATHER, '{"city": "x"}'], ["Hi", "{}"]),
        (LLAMA_TEMPLATE, REQUIRED, [BARE, f"{BARE}; {BARE}"], ["Hi", WEATHER]),
        (LLAMA_TEMPLATE, {"tools": TOOLS}, [BARE, "A {b}"], ['{"name": "weather"}']),
        (LLAMA_TEMPLATE, {"tools": TOOLS} | JSON, [BARE, '{"city": "x"}'], ["{}"]),
        (LLAMA_TEMPLATE, {"tools": TOOLS, "guided_json": PERSON}, [BARE, '{"name": "wet"}'], []),
        (HERMES_TEMPLATE, NAMED, [WEATHER, f"<think>\na <b>\n</think>\n\n{WEATHER}"], ["<think>a"]),
        (HERMES_TEMPLATE, JSON, ['\n<think>{</think>{"city": "x"}'], ["<think></think>Hi"]),
        (HERMES_TEMPLATE, JSON | OFF, ['{"city": "x"}'], ['<think></think>{"city": "x"}']),
        (HERMES_TEMPLATE + "<think>", JSON, ['Hm</think>\n{"city": "x"}'], ['{"city": "x"}']),
        (TEMPLATE, JSON, [], ['{"city": "x", "more": 1}', '{\n\n"city": "x"}']),
        (TEMPLATE, {"guided_json": json.dumps(CITY)}, ['{"city": ""}'], ["{}"]),
        (TEMPLATE, {"response_format": {"type": "json_object"}}, ['{"a": [1, {}]}'], ["[]"]),
        (TEMPLATE, {"guided_regex": r"^\d/[\d.]+$"}, ["1/2.5"], ["1/", "١/٢"]),
        (TEMPLATE, {"guided_choice": ['"a" | /b/', "🦀\n\x7f"]}, ['"a" | /b/', "🦀\n\x7f"], ["a"]),
    ],
)
def test_the_grammar_allows_what_was_asked_for_and_no_more(accepts, template, fields, good, bad):
    assert [text for text in good + bad if accepts(template, text, **fields)] == good
