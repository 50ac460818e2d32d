"""A schema allows what its author will have meant, as a format and in a tool's arguments."""

import json

import pytest

from engine.sampling.grammar import Grammars
from router.chat.grammar import grammar_for
from router.chat.parts import CallEnd
from router.chat.splitter import ExpectedParts, ToolUse
from router.chat.tools.base import Tool
from router.chat.tools.registry import TOOL_FORMATS
from router.errors import ApiError
from router.structured.formats import JsonFormat, RegexFormat
from tests.router.test_splitter import split
from tests.support.models import EOS, byte_tokenizer, tokenizer_source

INTEGER, FREE = {"type": "integer"}, {"type": "object", "properties": {}}
A, B = ({"type": "object", "properties": {key: INTEGER}} for key in "ab")
NULLABLE = {"nullable": True}
# Every case has these beside it, for its references.
SHARED = {"$defs": {"a": A}, "components": {"n": INTEGER | NULLABLE}}
CASES = [
    (FREE, [{}, {"any": [1]}], [1]),
    (FREE | {"additionalProperties": False}, [{}], [{"any": 1}]),
    (A, [{}, {"a": 1}], [{"b": 1}, None]),
    ({"type": "object", "properties": {"a": FREE}}, [{"a": {"b": 1}}], [{"b": 1}]),
    (A | {"additionalProperties": True}, [{"b": 1}], []),
    (A | {"required": ["b"]}, [{"b": 1}], [{}]),
    ({"type": "object", "allOf": [A, B]}, [{"a": 1, "b": 1}], []),
    ({"type": "object", "$ref": "#/$defs/a", "required": ["b"]}, [{"b": 1}], []),
    ({"type": "array", "items": A, "allOf": [{"items": B}]}, [[{"a": 1, "b": 1}]], []),
    ({"const": {"properties": {}, "title": "t"}}, [{"properties": {}, "title": "t"}], [{}]),
    ({"type": "object", "properties": {"title": INTEGER}}, [{"title": 1}], [{"title": "a"}]),
    (INTEGER | NULLABLE, [1, None], [1.5]),
    (INTEGER | {"nullable": False}, [1], [None]),
    (A | NULLABLE, [{"a": 1}, None], [{"b": 1}]),
    ({"type": ["integer", "boolean"]} | NULLABLE, [1, True, None], [[]]),
    ({"type": "integer", "enum": [1]} | NULLABLE, [1, None], [2]),
    ({"const": 1} | NULLABLE, [1, None], [2]),
    ({"anyOf": [INTEGER, A]} | NULLABLE, [1, {"a": 1}, None], [True]),
    ({"oneOf": [INTEGER, A]} | NULLABLE, [1, None], [True]),
    ({"$ref": "#/$defs/a"} | NULLABLE, [{"a": 1}, None], [1, {"b": 1}]),
    ({"allOf": [{"$ref": "#/$defs/a"}]} | NULLABLE, [{"a": 1}, None], [1]),
    ({"$ref": "#/components/n"}, [1, None], [True]),
    ({"type": "array", "items": INTEGER | NULLABLE}, [[1, None]], [None]),
    ({"type": "array", "items": [A], "additionalItems": B | NULLABLE}, [[{}, None]], [[None]]),
]


@pytest.fixture(scope="module")
def accepts():
    grammars, tokenizer = Grammars(tokenizer_source()), byte_tokenizer()

    def accepts(text, wanted=None, expected=None):
        grammar = grammar_for(wanted, expected or ExpectedParts(), {})
        ids = [token for char in text for token in tokenizer.encode(char, add_special_tokens=False)]
        ids.append(EOS)
        return grammars.matcher(grammar.text)._matcher.validate_tokens(ids) == len(ids)

    return accepts


def required(name, *tools):
    return ExpectedParts(None, ToolUse(TOOL_FORMATS[name], tools, True, True))


def is_callable(accepts, name, tool, arguments):
    text = TOOL_FORMATS[name].write(tool.name, json.dumps(arguments))
    return accepts(text, expected=required(name, tool))


@pytest.mark.parametrize(("schema", "good", "bad"), CASES, ids=range(len(CASES)))
def test_a_format_allows_what_its_author_meant(accepts, schema, good, bad):
    wanted, before = JsonFormat("field", schema | SHARED), json.dumps(schema)
    assert [value for value in good + bad if accepts(json.dumps(value), wanted)] == good
    assert json.dumps(schema) == before


@pytest.mark.parametrize("name", ["hermes", "deepseek_v31"])
def test_so_does_a_tools_parameter(accepts, name):
    for schema, good, bad in CASES:
        tool = Tool.from_client("f", "", {"properties": {"p": schema}} | SHARED, False)
        assert [v for v in good + bad if is_callable(accepts, name, tool, {"p": v})] == good, schema


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "deepseek_v31", "glm47"])
@pytest.mark.parametrize("schema", [None, {}, FREE, FREE | NULLABLE | {"required": []}])
def test_a_tool_without_parameters_is_called_without_arguments(accepts, name, schema):
    tool = Tool.from_client("f", "", schema, False)
    assert is_callable(accepts, name, tool, {})
    assert not is_callable(accepts, name, tool, {"a": 1})


def test_an_integer_that_would_be_rounded_is_refused_or_left_free(accepts):
    schema = {"properties": {"id": {"type": "integer", "enum": [2**53 + 1]}}}
    with pytest.raises(ApiError, match=r"`field` .* 9007199254740993 .* beyond 2\^53"):
        accepts("", JsonFormat("field", schema))
    tool = Tool.from_client("f", "", schema, False)
    assert is_callable(accepts, "hermes", tool, {"id": 2**53 + 1})


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_two_hundred_tools_fit_in_a_grammar_whatever_their_descriptions(accepts, name):
    text = {"type": "string", "description": "It is described at length. " * 20}
    tools = [
        Tool.from_client(f"f{n}", "", {"properties": {f"p{n}_{k}": text for k in range(10)}}, True)
        for n in range(200)
    ]
    call = TOOL_FORMATS[name].write("f199", '{"p199_9": "a"}')
    assert accepts(call, expected=required(name, *tools))
    assert split(required(name, *tools), [call])[-1] == CallEnd()


def doubling(levels):
    links = [{"prefixItems": [{"$ref": f"#/links/{n + 1}"}] * 2} for n in range(levels)]
    return {"$ref": "#/links/0", "links": [*links, {"const": 1}]}


@pytest.mark.parametrize(
    ("given", "is_forced"),
    [
        (r"\d{3}-[a-f]{2,4}", True),
        ({"type": "array", "items": {"$ref": "#/$defs/a"}, "minItems": 3} | SHARED, True),
        (doubling(3), True),
        ("(a{1000}){100000}", False),
        ("[xy](a{ 1000 }){ 100000 }", False),
        ({"type": "string", "pattern": "^(a{1000}){100000}$"}, False),
        ({"type": "string", "pattern": "^a*$", "minLength": 10**8}, False),
        ({"type": "array", "items": {"const": "a" * 1000}, "minItems": 10_000}, False),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, False),
        ({"const": "a" * 100_000}, False),
        (doubling(40), False),
    ],
    ids=range(11),
)
def test_fixed_text_is_forced_only_if_it_cannot_be_long(given, is_forced):
    wanted = (RegexFormat if isinstance(given, str) else JsonFormat)("field", given)
    grammar = grammar_for(wanted, ExpectedParts(), {})
    assert (grammar != grammar.unforced()) == is_forced


def test_a_pattern_of_a_hundred_million_characters_is_followed():
    grammar = grammar_for(RegexFormat("field", "(a{1000}){100000}"), ExpectedParts(), {})
    matcher = Grammars(tokenizer_source()).matcher(grammar.text)
    a = byte_tokenizer().convert_tokens_to_ids("a")
    assert {int.from_bytes(matcher.mask(at, a), "little") for at in range(50)} == {1 << a}
