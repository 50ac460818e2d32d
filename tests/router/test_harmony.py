"""gpt-oss's answers: their messages, their grammar, their stop tokens, and their history."""

import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from engine.config import TokenizerSource
from engine.models.hf_config import GenerationDefaults
from engine.models.tokenizer import TokenizerSpec
from engine.protocol.messages import Token
from engine.sampling.grammar import Grammars
from router.chat.parts import Arguments, CallStart, Content, Reasoning
from router.chat.splitter import Channels, ExpectedParts, ToolUse
from router.chat.tools.base import Tool
from router.chat.tools.registry import TOOL_FORMATS
from router.config import ServedModel
from router.frontend.input_processor import InputProcessor, PoolTokens
from router.frontend.output_processor import OutputProcessor
from tests.router.test_chat_renderer import ASK, CITY, HISTORY, JSON, NAMED, TOOLS, chat_request
from tests.router.test_splitter import call, split
from tests.support.models import VOCAB, byte_tokenizer

HARMONY = TOOL_FORMATS["openai"]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
OSLO = '{"city": "Oslo"}'
# It has the published template's habits: one call of a message, and quotes around a result.
TEMPLATE = (
    "Effort: {{ reasoning_effort }}{% for t in tools or [] %}{{ '//' + t.function.description }}"
    "{% endfor %}{% set last = namespace() %}{% for message in messages %}<|start|>"
    "{% if message.tool_calls %}{% set last.f = message.tool_calls[0].function %}"
    "{% if message.content and message.thinking %}{{ raise_exception('Both') }}{% endif %}"
    "{% if message.thinking %}assistant<|channel|>analysis<|message|>{{ message.thinking }}"
    "<|end|><|start|>{% endif %}assistant to=functions.{{ last.f.name }}<|channel|>commentary json"
    "<|message|>{{ last.f.arguments | tojson }}<|call|>"
    "{% elif message.role == 'tool' %}{{ last.f.name }}: {{ message.content|tojson }}<|end|>"
    "{% elif message.role == 'assistant' %}assistant<|channel|>final<|message|>"
    "{{ message.content }}<|end|>{% else %}user<|message|>{{ message.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
WITH_TOOLS = ExpectedParts(
    None, ToolUse(HARMONY, (Tool("weather", CITY),), False, True), Channels()
)
PLAIN = ExpectedParts(channels=Channels())


@pytest.mark.parametrize(
    ("expected", "text", "parts"),
    [
        (PLAIN, f"{THOUGHT}{FINAL} A < b<|return|>", [Reasoning("Hm."), Content(" A < b")]),
        (PLAIN, f"{THOUGHT}{THOUGHT}<|channel|>fin", [Reasoning("Hm.\nHm.")]),
        (PLAIN, f"{PREAMBLE}<|channel|>final <|constrain|>json<|message|>1", [Content("Wait.\n1")]),
        (PLAIN, f"<|channel|>analysis<|message|>Hm.{FINAL}Hi", [Reasoning("Hm."), Content("Hi")]),
        (PLAIN, " No header.", [Content(" No header.")]),
        (PLAIN, CALL + OSLO, [Reasoning(OSLO)]),
        (ExpectedParts(channels=Channels(splits_reasoning=False)), THOUGHT, [Content("Hm.")]),
        (ExpectedParts(channels=Channels(is_begun=True)), "to=me", [Content("to=me")]),
        (
            WITH_TOOLS,
            f"{PREAMBLE}{THOUGHT}{CALL}{OSLO}",
            [Content("Wait."), Reasoning("Hm."), *call("weather", OSLO)],
        ),
        (
            WITH_TOOLS,
            HARMONY.write_all([("weather", OSLO), ("other", "")]),
            [*call("weather", OSLO), *call("other", "{}")],
        ),
        (WITH_TOOLS, "<|channel|>analysis to=weather code<|message|>{}", call("weather", "{}")),
        (WITH_TOOLS, "<|channel|>analysis to=python<|message|>1 + 1", [Reasoning("1 + 1")]),
        (WITH_TOOLS, CALL + '{"ci', [CallStart("weather"), Arguments('{"ci')]),
    ],
)
def test_every_cut_gives_the_same_parts(expected, text, parts):
    cuts = ([text[:at], text[at:]] for at in range(len(text) + 1))
    for pieces in ([text], [*text, ""], *cuts):
        assert split(expected, pieces) == parts, pieces


@pytest.fixture(scope="module")
def model():
    """Its checkpoint leaves `<|call|>` out of its stop tokens, as gpt-oss's first one did."""
    backend = byte_tokenizer().backend_tokenizer
    backend.add_special_tokens(list(HARMONY.markers))
    spec = TokenizerSpec(backend.to_str().encode(), chat_template=TEMPLATE)
    ends = (backend.token_to_id("<|return|>"),)
    described = ("m",), VOCAB, 4096, GenerationDefaults(ends), spec
    processor = InputProcessor(ServedModel(*described))

    def prepare(messages=ASK, **fields):
        request = chat_request(messages=messages, **fields)
        return request, processor.prepare(request, PoolTokens(None, None), lambda: None)

    yield SimpleNamespace(
        prepare=prepare,
        encode=lambda text: backend.encode(text, add_special_tokens=False).ids,
        prompt=lambda **fields: backend.decode(prepare(**fields)[1].records[0].prompt_ids, False),
        grammars=Grammars(TokenizerSource(spec.definition, VOCAB, ends)),
    )
    processor.close()


def answer(model, text, **fields):
    """Returns the parts and the finish reason of an answer whose model wants to write the text."""
    request, prepared = model.prepare(**fields)
    output, parts = OutputProcessor(0, request, prepared), []
    for position, token_id in enumerate(model.encode(text)):
        reason = prepared.records[0].finish_reason(position, token_id)
        delta = output.add(Token(None, position, token_id, reason))
        for part in delta.parts:
            if parts and type(parts[-1]) is type(part):
                part = replace(part, text=parts.pop().text + part.text)
            parts.append(part)
        if delta.finish_reason:
            return parts, delta.finish_reason
    return parts, None


def test_a_call_and_a_return_end_the_answer_and_a_stop_string_counts_only_in_content(model):
    text = f"{THOUGHT}{PREAMBLE}{CALL}{OSLO}<|call|>More"
    parts = [Reasoning("Hm."), Content("Wait."), *call("weather", OSLO)]
    assert answer(model, text, tools=TOOLS, stop=["Hm", "Oslo", ".."]) == (parts, "tool_calls")
    text = f"{THOUGHT}{FINAL}Yes, so<|return|>More"
    assert answer(model, text) == ([Reasoning("Hm."), Content("Yes, so")], "stop")
    assert answer(model, text, stop=", ") == ([Reasoning("Hm."), Content("Yes")], "stop")


BEGUN = {"messages": [*ASK, {"role": "assistant", "content": "So"}], "continue_final_message": True}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        (JSON, [THOUGHT + FINAL + OSLO, FINAL + OSLO], [OSLO, THOUGHT + FINAL + "{}", THOUGHT]),
        (JSON | {"reasoning_effort": "none"}, [FINAL + OSLO], [THOUGHT + FINAL + OSLO]),
        (JSON | {"tools": TOOLS}, [CALL + OSLO, FINAL + OSLO], [PREAMBLE + FINAL + OSLO]),
        (
            NAMED,
            [THOUGHT + CALL + OSLO, HARMONY.write("weather", OSLO).removesuffix("<|call|>")],
            [FINAL + "Hi", CALL + "{}"],
        ),
        ({"tools": TOOLS}, [THOUGHT + PREAMBLE + CALL + OSLO, FINAL + "Hi"], [CALL + "{}"]),
        ({"thinking_token_budget": 3}, [THOUGHT + FINAL + "Hi"], [THOUGHT * 2 + FINAL]),
        ({"thinking_token_budget": 2}, [FINAL + "Hi"], [THOUGHT + FINAL]),
        ({"thinking_token_budget": 3, "tools": TOOLS[1:]}, [THOUGHT + CALL + "{}"], []),
        (BEGUN | JSON, [OSLO], [FINAL + OSLO]),
        (BEGUN | NAMED, [NEXT + CALL + OSLO], [CALL + OSLO]),
        (BEGUN | {"tools": TOOLS}, [" on", f" on{NEXT}{CALL}{OSLO}"], [NEXT + CALL + "{}"]),
    ],
)
def test_the_grammar_binds_the_last_message_and_lets_the_model_reason(model, fields, good, bad):
    grammar = model.prepare(**fields)[1].grammars[0].text

    def accepts(text):
        matcher = model.grammars.matcher(grammar)._matcher
        return all(map(matcher.consume_token, model.encode(text))) and matcher.is_accepting()

    assert [text for text in good + bad if accepts(text)] == good


def test_each_earlier_call_is_followed_by_its_unquoted_result(model):
    asked, made, *results = HISTORY
    made = made | {"content": "Wait.", "reasoning": "Hm."}
    text = model.prompt(messages=[asked, made, *reversed(results)], tools=TOOLS)
    assert text.partition("Hi<|end|>")[2] == (
        f"<|start|>assistant<|channel|>analysis<|message|>Hm.\n\nWait.{NEXT}"
        f"{HARMONY.write('weather', json.dumps({'city': 'Köln'}, ensure_ascii=False))}"
        f"<|start|>weather: wet{NEXT}{HARMONY.write('time', '{}')}<|start|>time: noon{NEXT}"
    )


@pytest.mark.parametrize(("effort", "shown"), [("none", "low"), ("low", "low"), ("xhigh", "high")])
def test_an_effort_becomes_one_of_the_three_that_the_model_knows(model, effort, shown):
    text = model.prompt(reasoning_effort=effort)
    assert text.startswith(f"Effort: {shown}<")
    assert text.endswith(f"analysis<|message|>{NEXT}") == (effort == "none")
