"""Reasoning, content and tool calls come out the same wherever the text is cut."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.chat.parts import Arguments, CallEnd, CallStart, Content, Reasoning
from router.chat.reasoning import REASONING_FORMATS, Thinking
from router.chat.splitter import ExpectedParts, Splitter, ToolUse
from router.chat.tools.base import Tool
from router.chat.tools.registry import TOOL_FORMATS

END = CallEnd()
TRICKY = '{"a": "}\\" </tool_call> \\\\", "b": [{"c": "🦀"}, 1]}'


def expected(format=None, is_open=None, several=True):
    tools = (Tool("f", {}), Tool("g", {}))
    return ExpectedParts(
        None if is_open is None else Thinking(REASONING_FORMATS["qwen3"], is_open),
        format and ToolUse(TOOL_FORMATS[format], tools, False, several),
    )


def reasons(name):
    return ExpectedParts(Thinking(REASONING_FORMATS[name], is_open=False))


def split(kind, pieces):
    """With neighbours of one kind joined."""
    splitter, parts = Splitter(kind), []
    for index, piece in enumerate(pieces):
        for part in [] if splitter.is_over else splitter.add(piece, index == len(pieces) - 1):
            if parts and type(parts[-1]) is type(part) and hasattr(part, "text"):
                part = type(part)(parts.pop().text + part.text)
            parts.append(part)
    return parts


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def call(name, arguments):
    return [CallStart(name), Arguments(arguments), END]


HERMES, LLAMA = expected("hermes"), expected("llama3_json")
CASES = [
    (HERMES, "Just text, with a < and {braces}. ", None),
    (HERMES, "It ends in <tool_ca", None),
    (HERMES, "Write <tool_call> and then no JSON </tool_call>.", None),
    (HERMES, tagged('{"arguments": {"a": 1}}'), None),
    (HERMES, '<tool_call>{"name": "f"', None),
    (
        HERMES,
        "Sure.\n\n"
        + tagged(f'{{"name": "f", "arguments": {TRICKY}}}')
        + "\n"
        + tagged('{"name": "g"}'),
        [Content("Sure."), *call("f", TRICKY), *call("g", "{}")],
    ),
    (HERMES, tagged('{"arguments": {"name": "g"} , "name": "f"}'), call("f", '{"name": "g"}')),
    (HERMES, tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), call("f", '{"a": 1}')),
    (HERMES, tagged('{"name": "f", "arguments": null}'), call("f", "{}")),
    (HERMES, tagged('{"name": "f", "arguments": {}'), call("f", "{}")),
    (HERMES, tagged('{"name": "f", "arguments": {}}}'), call("f", "{}")),
    (HERMES, tagged('{"name": "caf\\u00e9", "parameters": {}}'), call("café", "{}")),
    (HERMES, tagged('{"name": "f"}') + " Done.", [*call("f", "{}"), Content("Done.")]),
    (
        HERMES,
        '<tool_call>{"name": "f", "arguments": {"a": "cu',
        [CallStart("f"), Arguments('{"a": "cu')],
    ),
    (expected("hermes", several=False), tagged('{"name": "f"}') * 2, call("f", "{}")),
    (LLAMA, '{"name": "Alice", "parameters": {}}', None),
    (LLAMA, ' {"name": "f", "age": 3}', None),
    (LLAMA, 'Call {"name": "f", "parameters": {}}', None),
    (
        LLAMA,
        f'<|python_tag|>{{"name": "f", "parameters": {TRICKY}}}; {{"name": "g"}}',
        [*call("f", TRICKY), *call("g", "{}")],
    ),
    (LLAMA, '\n{"type": "function", "name": "g", "parameters": {"a": 1}}', call("g", '{"a": 1}')),
    (expected(is_open=False), " No <think>thought</think>", None),
    (expected(is_open=False), "<thin", None),
    (expected(is_open=False), "<think>\n\n</think>\n\nHi", [Content("Hi")]),
    (
        expected(is_open=False),
        "\n<think>\nA < B\n\nSo.\n</think>\n\n  Hi </think>",
        [Reasoning("A < B\n\nSo."), Content("  Hi </think>")],
    ),
    (reasons("gemma4"), "<|channel>thought\nHm\n<channel|>Hi", [Reasoning("Hm"), Content("Hi")]),
    (
        reasons("granite"),
        "Here is my thought process: Hm Here is my response: Hi",
        [Reasoning("Hm"), Content("Hi")],
    ),
    (
        reasons("granite33"),
        "<think>Hm</think>\n<response>A < b\n</response>",
        [Reasoning("Hm"), Content("A < b")],
    ),
    (reasons("granite33"), "<think>Hm</think><b>", [Reasoning("Hm"), Content("<b>")]),
    (expected(is_open=True), "Cut off </thi", [Reasoning("Cut off </thi")]),
    (
        expected("hermes", is_open=True),
        "Use " + tagged("{}") + "</think>\n" + tagged('{"name": "f"}'),
        [Reasoning("Use " + tagged("{}")), *call("f", "{}")],
    ),
]


@pytest.mark.parametrize(("kind", "text", "parts"), CASES, ids=range(len(CASES)))
def test_every_cut_gives_the_same_parts(kind, text, parts):
    cuts = ([text[:at], text[at:]] for at in range(len(text) + 1))
    for pieces in ([text], [*text, ""], *cuts):
        assert split(kind, pieces) == (parts or [Content(text)]), pieces


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "<", "</"),
    *('{"name": "f"', '"name"', '"arguments"', ', "parameters": {', '"g"'),
    *'{}[]",:;\\ \nx',
]


@given(
    st.sampled_from(
        [HERMES, LLAMA, expected("hermes", False, False), expected("llama3_json", True)]
    ),
    st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join),
    st.lists(st.integers(0, 150), max_size=8),
)
def test_so_does_any_text(kind, text, cuts):
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    assert split(kind, pieces) == split(kind, [*text, ""]) == split(kind, [text])


def test_arguments_and_text_are_released_as_they_come():
    splitter = Splitter(HERMES)
    pieces = ["Hi", " <", "b>", '<tool_call>{"name": "f", "arguments": {"a', '": 1', "}"]
    assert [splitter.add(piece, False) for piece in pieces] == [
        [Content("Hi")],
        [],
        [Content(" <b>")],
        [CallStart("f"), Arguments('{"a')],
        [Arguments('": 1')],
        [Arguments("}")],
    ]


F, G = tagged('{"name": "f"}'), tagged('{"name": "g"}')


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"So. {F}", [Reasoning("So."), *call("f", "{}")]),
        (f"So. {F}\n{G}</think>", [Reasoning("So."), *call("f", "{}"), *call("g", "{}")]),
        (f"So. {F}</think>Wait.", [Reasoning("So."), Content("Wait."), *call("f", "{}")]),
        (f"So. {F}</think>{G}", [Reasoning("So."), *call("g", "{}")]),
        (f"Not {F} now.</think>No.", [Reasoning(f"Not {F} now."), Content("No.")]),
        ("A <tool_call> it is", [Reasoning("A <tool_call> it is")]),
    ],
)
def test_calls_that_end_the_reasoning_count_unless_the_answer_has_its_own(text, parts):
    kind = expected("hermes", is_open=True)
    assert split(kind, [text]) == split(kind, [*text, ""]) == parts
