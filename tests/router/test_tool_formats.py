"""Each format's calls: written, read, enforced, and found in a template."""

import itertools
import json
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import TokenizerSource
from engine.models.tokenizer import read_tokenizer
from engine.sampling.grammar import Grammars
from router.chat.parts import Arguments, CallEnd, CallStart, Content
from router.chat.renderer import ChatRenderer
from router.chat.splitter import ExpectedParts, Splitter, ToolUse
from router.chat.tools.base import Tool
from router.chat.tools.registry import DSML, TOOL_FORMATS
from router.errors import ApiError
from router.frontend.tokenizer import Tokenizer
from router.structured.lark import Lark
from tests.router.test_chat_renderer import chat_request
from tests.router.test_splitter import call, split
from tests.support.models import EOS, TEMPLATE, VOCAB, byte_tokenizer

PAIRS = ["glm45", "glm47", "qwen3_coder"]
# These get the slower tests too. The others differ from one of them in little but their markers.
NAMES = ["deepseek_v3", "deepseek_v31", *PAIRS, "deepseek_v32", "gemma4", "lfm2"]
LISTS = ["mistral", "nemotron_json", "phi4_mini_json", "granite"]
OTHERS = ["kimi_k2", "minimax_m2", "mistral_v11", "mistral_v13", *LISTS]
BEGIN, END, CALL, CALL_END, SEP = TOOL_FORMATS["deepseek_v3"].markers
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": 0},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"enum": ["1", "km", 2]},
        "at": {"$ref": "#/$defs/point"},
        "tags": {"type": ["string", "array"], "items": {"type": "string"}},
        "code": {"type": ["string", "null"], "pattern": r"^[A-Z]\d|!$", "maxLength": 3},
        "day": {"type": "string", "format": "date"},
    },
    "required": ["text"],
    "$defs": {"point": POINT},
}
TOOLS = (Tool("f", SCHEMA, True), Tool("f_2", {"type": "object", "properties": {}}))
TRICKY = {
    "text": '\n 12 "}\\ <b> </tool_call> ``` 🦀\n',
    "count": 3,
    "flag": True,
    "note": None,
    "unit": "1",
    "at": {"x": 1},
    "tags": ["a"],
}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def write(name, *calls):
    return TOOL_FORMATS[name].write_all([(tool, dumps(values)) for tool, values in calls])


def expected(name, tools=TOOLS):
    return ExpectedParts(None, ToolUse(TOOL_FORMATS[name], tools, False, True))


def glm(key, value):
    return f"<tool_call>f<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"


def deepseek(arguments):
    return f"{BEGIN}{CALL}f{SEP}{arguments}{CALL_END}{END}"


def dsml(key, is_string, value):
    text = write("deepseek_v32", ("f", {key: "@"})).replace("@", value)
    return text.replace("true", is_string)


def gemma(arguments):
    return f"<|tool_call>call:f{{{arguments}}}<tool_call|>".replace("`", '<|"|>')


def lfm(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


HUGE_SUM = f"{{1: {10**310}+1j}}"
CASES = [
    *(
        (
            name,
            f"Sure.\n\n{write(name, ('f', TRICKY), ('f_2', {}), ('other', {'a': 1}))}\nDone.",
            [
                Content("Sure."),
                *call("f", dumps(TRICKY)),
                *call("f_2", "{}"),
                *call("other", '{"a": 1}'),
                Content("Done."),
            ],
        )
        for name in NAMES + OTHERS
    ),
    *(
        (name, f"Use {TOOL_FORMATS[name].markers[0]} to call, or < b ", None)
        for name in NAMES + OTHERS
    ),
    *((name, write(name, ("not a name", {})), None) for name in NAMES),
    *((name, write(name, ("f", {}))[:12], None) for name in NAMES),
    *(
        (name, write(name, ("f", {"text": "cu@"})).partition("@")[0], parts)
        for name in NAMES + OTHERS
        for parts in [[CallStart("f"), Arguments('{"text": "cu')]]
    ),
    ("glm45", '<tool_call>\n{"name": "f"}\n</tool_call>', None),
    ("glm45", glm("text", "1"), call("f", '{"text": "1"}')),
    ("glm47", glm("text", ""), call("f", '{"text": ""}')),
    ("glm47", glm("count", " 7 "), call("f", '{"count": 7}')),
    ("glm47", glm("count", "7 or so"), call("f", '{"count": "7 or so"}')),
    ("glm47", glm("note", "None"), call("f", '{"note": "None"}')),
    ("glm47", glm("note", "12"), call("f", '{"note": "12"}')),
    ("glm47", glm("at", "{'x': None}"), call("f", '{"at": {"x": null}}')),
    ("glm47", glm("at", "{1, 2}"), call("f", '{"at": "{1, 2}"}')),
    ("glm47", glm("at", HUGE_SUM), call("f", dumps({"at": HUGE_SUM}))),
    ("glm47", glm("day", '"2020-01-02"'), call("f", '{"day": "2020-01-02"}')),
    ("glm47", glm("new", "NaN"), call("f", '{"new": "NaN"}')),
    (
        "qwen3_coder",
        "<tool_call><function=f><parameter=flag>false</parameter></tool_call>",
        call("f", '{"flag": false}'),
    ),
    ("deepseek_v31", deepseek(""), call("f", "{}")),
    ("deepseek_v31", deepseek('{"a": "\n"}}'), call("f", '{"a": "\\n"}')),
    ("deepseek_v31", deepseek(dumps({"a": CALL_END})), call("f", dumps({"a": CALL_END}))),
    ("deepseek_v31", deepseek("{a}"), [CallStart("f"), Arguments("{a}")]),
    (
        "deepseek_v31",
        deepseek('{"a": 1') + "Hm",
        [CallStart("f"), Arguments('{"a": 1'), Content("Hm")],
    ),
    ("deepseek_v31", deepseek("prose"), None),
    ("deepseek_v32", dsml("note", "true", "null"), call("f", '{"note": "null"}')),
    ("deepseek_v32", dsml("unit", "false", "1"), call("f", '{"unit": 1}')),
    ("deepseek_v32", dsml("count", "true", "7"), call("f", '{"count": 7}')),
    ("deepseek_v32", dsml("text", "false", "7"), call("f", '{"text": "7"}')),
    (
        "minimax_m2",
        "<minimax:tool_call><invoke name=f><parameter name='count'>1</parameter>"
        "</minimax:tool_call>",
        call("f", '{"count": 1}'),
    ),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|> <|tool_call_begin|> a:b:12 <|tool_call_argument_begin|> {} "
        "<|tool_call_end|> <|tool_calls_section_end|>",
        call("a:b", "{}"),
    ),
    ("mistral_v13", "[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{}", call("f", "{}")),
    ("mistral_v11", "See [1].[TOOL_CALLS]f[ARGS]{}", [Content("See [1]."), *call("f", "{}")]),
    ("mistral", '[TOOL_CALLS] {"name": "f", "arguments": {}}', call("f", "{}")),
    ("phi4_mini_json", 'functools[{"name": "f", "parameters": {}}]', call("f", "{}")),
    ("phi4_mini_json", "import functools; functools[0]", None),
    ("granite", '<tool_call>[{"arguments": {}, "name": "f"}]', call("f", "{}")),
    (
        "gemma4",
        gemma('`a:b`: [1.5e3, {c d:`"\\n`}, [],], e:"x\\n", f:null,g:some words'),
        call(
            "f",
            dumps(
                {"a:b": ["@", {"c d": '"\\n'}, []], "e": "x\n", "f": None, "g": "some words"}
            ).replace('"@"', "1.5e3"),
        ),
    ),
    ("gemma4", gemma("a:") + "Hm", [CallStart("f"), Arguments('{"a": '), Content("Hm")]),
    (
        "lfm2",
        lfm(r"""f(from='it's \x41\u00e9\d', b=(None, {'c': True}), c=07),f_2()"""),
        call("f", dumps({"from": "it's Aé\\d", "b": [None, {"c": True}], "c": "07"}))
        + call("f_2", "{}"),
    ),
    ("lfm2", lfm("f('x')"), [CallStart("f"), Arguments('{"x"')]),
]


@pytest.mark.parametrize(("name", "text", "parts"), CASES, ids=range(len(CASES)))
def test_every_cut_gives_the_same_parts(name, text, parts):
    cuts = ([text[:at], text[at:]] for at in range(len(text) + 1))
    for pieces in ([text], [*text, ""], *cuts):
        assert split(expected(name), pieces) == (parts or [Content(text)]), pieces


@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_so_does_any_text_and_whole_calls_have_an_object(name, data):
    sample = write(name, ("f", {"note": "@", "at": "@"}))
    fragments = [*sample.split("@"), *TOOL_FORMATS[name].markers, "null", *'f1{}[]":\\< \n']
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=20)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, None])]
    parts = split(expected(name), [text])
    assert split(expected(name), pieces) == split(expected(name), [*text, ""]) == parts
    for before, part in itertools.pairwise(parts):
        assert part != CallEnd() or isinstance(json.loads(before.text), dict)
    if not any(isinstance(part, CallStart) for part in parts):
        assert "".join(part.text for part in parts) == text


@pytest.mark.parametrize("name", NAMES)
@given(
    values=st.fixed_dictionaries(
        {"text": st.text()},
        optional={
            "count": st.integers(),
            "flag": st.booleans(),
            "at": st.dictionaries(st.text(), st.lists(st.none() | st.text())),
        },
    )
)
def test_what_is_written_is_read_back(name, values):
    text = TOOL_FORMATS[name].write("f", dumps(values))
    assert split(expected(name), [text]) == call("f", dumps(values))


@pytest.mark.parametrize("name", NAMES + OTHERS)
@pytest.mark.parametrize("key", ["text", "note"])
def test_a_string_is_released_as_it_comes(name, key):
    splitter = Splitter(expected(name))
    head = write(name, ("f", {key: "a@"})).partition("@")[0]
    assert splitter.add(head, False)[0] == CallStart("f")
    assert splitter.add("bc", False) == [Arguments("bc")]


@pytest.mark.parametrize(
    ("text", "is_read"),
    [
        (repr({"x": [{"old": 'it\'s, "a"\n' * 50, "all": True}] * 50}), True),
        (repr({"x": [True] * 1000}), False),
        (f"{{#'\n1: [{'1,' * 3000}]}}", False),
    ],
    ids=["long strings", "many values", "values behind a comment"],
)
def test_a_python_literal_is_read_unless_it_has_thousands_of_values(text, is_read):
    value = json.loads(split(expected("glm47"), [glm("at", text)])[1].text)["at"]
    assert (repr(value) if is_read else value) == text


def test_a_nullable_parameter_may_be_null():
    tools = (Tool("f", {"properties": {"a": {"type": "string", "nullable": True}}}, True),)
    assert split(expected("glm47", tools), [glm("a", "null")]) == call("f", '{"a": null}')


class Judge:
    """A format's grammars, over single bytes and perhaps its markers."""

    def __init__(self, name, has_tokens):
        self.name, self.format = name, TOOL_FORMATS[name]
        definition = json.loads(byte_tokenizer().backend_tokenizer.to_str())
        definition["added_tokens"] = [t for t in definition["added_tokens"] if t["special"]]
        self.backend = type(byte_tokenizer().backend_tokenizer).from_str(json.dumps(definition))
        tokens = [m for m in self.format.markers if has_tokens and m[:1] + m[-1:] in ("<>", "[]")]
        tokens = [DSML] if has_tokens and DSML in self.format.markers else tokens
        self.backend.add_special_tokens(tokens)
        self.ids = {token: self.backend.token_to_id(token) for token in tokens}
        self.grammars = Grammars(TokenizerSource(self.backend.to_str().encode(), VOCAB, (EOS,)))

    def write(self, *calls):
        """Gemma has its keys in alphabetical order."""
        ordered = json.loads(json.dumps(calls, sort_keys=self.name == "gemma4"))
        return write(self.name, *ordered)

    def matcher(self, tools=TOOLS, several=True, after_text=False):
        lark = Lark(self.ids)
        expression = self.format.grammar(lark, tools, several, after_text)
        return self.grammars.matcher(lark.finish(expression))

    def accepts(self, text, **options):
        ids = [*self.backend.encode(text, add_special_tokens=False).ids, EOS]
        return self.matcher(**options)._matcher.validate_tokens(ids) == len(ids)


@pytest.fixture(
    scope="module",
    params=[
        *itertools.product(NAMES, [True, False]),
        *((name, True) for name in ("kimi_k2", "minimax_m2", "mistral", "mistral_v11", "granite")),
    ],
    ids=lambda param: f"{param[0]}-{'tokens' if param[1] else 'text'}",
)
def judge(request):
    return Judge(*request.param)


def test_the_grammar_binds_the_arguments(judge):
    good = [{}, TRICKY | {"text": "\n<b> 🦀\n"}, {"text": ""}, {"note": "nul"}, {"unit": 2}]
    good += [{"tags": "a"}, {"code": "A1x"}, {"code": "x!"}, {"code": None}]
    bad = [{"count": -1}, {"count": "x"}, {"flag": 1}, {"unit": "m"}, {"at": {}}, {"more": 1}]
    bad += [{"tags": [1]}, {"code": "xA1"}, {"code": "A1xx"}, {"day": "soon"}]
    texts = ((v, judge.write(("f", {"text": "a"} | v))) for v in good + bad)
    assert [values for values, text in texts if judge.accepts(text)] == good


def test_the_grammar_binds_the_calls_and_the_text_around_them(judge):
    one, empty, unknown = (judge.write((tool, {})) for tool in ("f_2", "f", "g"))
    two = judge.write(("f", {"text": "a"}), ("f_2", {}))
    texts = [one, two, f"So.\n{two}", "A < b", empty, f"So.\n{empty}", unknown, f"{one} ok"]
    assert [text for text in texts if judge.accepts(text, several=False)] == texts[:1]
    assert [text for text in texts if judge.accepts(text)] == texts[:2]
    assert [text for text in texts if judge.accepts(text, after_text=True)] == texts[:4]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, {"a": [1], "b c": "x"}, None),
        (POINT | {"additionalProperties": {"type": "boolean"}}, {"x": 1, "xy": True}, {"y": True}),
        ({"$ref": "#/$defs/p", "$defs": {"p": POINT}}, {"x": 1}, {"x": "a"}),
        ({"anyOf": [POINT, {"properties": {"y": {}}}]}, {"y": 1}, {"x": 1, "y": 1}),
        ({"properties": {"a": {"required": ["x"]}}}, {"a": {"x": 1}}, {"a": {}}),
        ({"properties": {"a": {"$ref": "#"}}}, {"a": {"a": {}}}, {"a": {"a": 1}}),
    ],
)
def test_the_grammar_follows_a_schema_of_any_shape(judge, schema, good, bad):
    tools = [Tool("f", {"type": "object"} | schema, True)]
    assert judge.accepts(judge.write(("f", good)), tools=tools)
    assert not (bad and judge.accepts(judge.write(("f", bad)), tools=tools))


def test_whatever_the_grammar_allows_is_read_as_a_call_that_fits_the_schema(judge):
    closers = set(judge.backend.encode("".join(judge.format.markers) + '"]}\n').ids)
    short = {key: value | {"maxLength": 4} for key, value in SCHEMA["properties"].items()}
    short |= {key: SCHEMA["properties"][key] for key in ("day", "at")}
    schema = SCHEMA | {"properties": short, "required": list(short)}
    tools = (Tool("f", schema, True),)
    for seed in range(3):
        generator, matcher, ids = random.Random(seed), judge.matcher(tools, several=False), [0]
        while ids[-1] != EOS:
            mask = int.from_bytes(matcher.mask(len(ids) - 1, ids[-1]), "little")
            allowed = [token for token in range(VOCAB) if mask >> token & 1]
            ids += generator.choices(allowed, [20 if t in closers else 1 for t in allowed])
        _, arguments, end = split(
            expected(judge.name, tools), [judge.backend.decode(ids[1:-1], False)]
        )
        assert end == CallEnd()
        jsonschema.validate(json.loads(arguments.text), schema)


def test_no_schema_chains_so_many_rules_that_the_compilers_stack_overflows():
    listed = {f"k{n}": {"type": "boolean"} for n in range(2000)}
    judge, tools = Judge("gemma4", True), [Tool("f", {"type": "object", "properties": listed})]
    assert judge.accepts(judge.write(("f", {"k7": True, "k1999": False})), tools=tools)


def grammar(schema, is_strict):
    return TOOL_FORMATS["glm47"].grammar(Lark({}), [Tool("f", schema, is_strict)], True, False)


@pytest.mark.parametrize(
    "schema",
    [
        {"minProperties": 1},
        {"properties": {"a": {"type": "string", "not": {"const": "x"}}}},
        {"properties": {"a": {"type": "string", "pattern": "(?=a)"}}},
        {"properties": {"a": {"$ref": "#/properties/a"}}},
        {"properties": {"a": {"$ref": "#/nowhere"}}},
    ],
)
def test_what_bare_text_cannot_follow_is_refused_only_in_a_strict_tool(schema):
    assert Judge("glm47", True).accepts(glm("a", "x"), tools=[Tool("f", schema)])
    with pytest.raises(ApiError, match="cannot be enforced"):
        grammar(schema, True)


def test_references_cannot_blow_a_schema_up():
    listed = {str(n): {"$ref": "#/$defs/big"} for n in range(1000)}
    with pytest.raises(ApiError, match="too large"):
        grammar({"properties": listed, "$defs": {"big": {"const": "x" * 100_000}}}, False)


KEYWORDS = ["type", "properties", "required", "enum", "const", "anyOf", "allOf", "$ref", "a"]
KEYWORDS += ["pattern", "maxLength", "additionalProperties"]


@given(
    st.recursive(
        st.sampled_from([None, True, False, 1, "string", "#", "#/properties/a", "a"]),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
        max_leaves=10,
    )
)
def test_a_malformed_schema_breaks_neither_parser_nor_grammar(junk):
    for schema in ({"properties": {"a": junk}}, junk if isinstance(junk, dict) else {}):
        assert split(expected("glm47", (Tool("f", schema),)), [glm("a", "1")])[-1] == CallEnd()
        assert grammar(schema, False)


def template(calls, lists_tools=True):
    return (
        ("{% if tools %}[tools]{{ tools | tojson }}{% endif %}" if lists_tools else "")
        + "{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}"
        + f"{{% if m.tool_calls %}}{calls}{{% endif %}}{{% endfor %}}[assistant]"
    )


def each_call(body, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{body}{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}"
    )


def pairs(head, pair, tail, between=""):
    loop = f"{{% for k, v in f.arguments.items() %}}{pair}{{% endfor %}}"
    return template(each_call(head + loop + tail, between))


FENCED = f"{CALL}function{SEP}{{{{ f.name + '\n```json\n' + f.arguments }}}}\n```{CALL_END}"
V3 = BEGIN + each_call(FENCED, "\n") + END
V31 = BEGIN + each_call(f"{CALL}{{{{ f.name + '{SEP}' + f.arguments }}}}{CALL_END}") + END
GLM_PAIR = "<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v }}</arg_value>\n"
TEMPLATES = [
    ("deepseek_v3", template(V3, False)),
    ("deepseek_v3", template(f"{{% if m.content is none %}}{V3}{{% endif %}}", False)),
    ("deepseek_v3", template(f"{{% if loop.index < 4 %}}{V3}{{% endif %}}", False)),
    ("deepseek_v31", template(V31, False)),
    ("deepseek_v31", template(V31)),
    ("glm45", pairs("<tool_call>{{ f.name }}\n", GLM_PAIR, "</tool_call>", "\n")),
    ("glm47", pairs("<tool_call>{{ f.name }}", GLM_PAIR.replace("\n", ""), "</tool_call>")),
    (
        "qwen3_coder",
        pairs(
            "<tool_call>\n<function={{ f.name }}>\n",
            "<parameter={{ k }}>\n{{ v }}\n</parameter>\n",
            "</function>\n</tool_call>",
            "\n",
        ),
    ),
]
ROUNDS = [[("f", {"text": "Köln"}), ("f_2", {})], [("f", {"text": "b", "count": 2})]]


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    byte_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))

    def render(source, rounds, parser=None):
        messages = [{"role": "user", "content": "Hi"}]
        for calls in rounds:
            made = [{"function": {"name": tool, "arguments": given}} for tool, given in calls]
            messages += [{"role": "assistant", "tool_calls": made}]
            messages += [{"role": "tool", "content": f"from {tool}"} for tool, _ in calls]
        tools = [{"function": {"name": "f", "description": "Does it."}}]
        template = Tokenizer(read_tokenizer(folder), source).chat_template
        renderer = ChatRenderer(template, parser, None)
        return renderer.render(chat_request(messages=messages, tools=tools).prompt)[:2]

    return render


@pytest.mark.parametrize(("name", "source"), TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_templates_format_is_found_and_its_history_written_in_it(render, name, source):
    text, found = render(source, ROUNDS)
    start, rest = text.split("[user]Hi")
    assert found.tool_use.format is TOOL_FORMATS[name]
    assert rest == (
        f"[assistant]{write(name, *ROUNDS[0])}[tool]from f[tool]from f_2"
        f"[assistant]{write(name, *ROUNDS[1])}[tool]from f[assistant]"
    )
    example = write(name, ("function_name", {"parameter": "value"}))
    assert start.count("Does it.") == 1
    assert (example in start) == ("[tools]" not in source)
    assert '{"cut' in render(source, [[("f", '{"cut')]])[0]


@pytest.mark.parametrize("name", NAMES + OTHERS)
def test_a_named_format_is_described_to_a_template_without_tools(render, name):
    text, _ = render(TEMPLATE, ROUNDS, name)
    assert f"[assistant]{write(name, *ROUNDS[0])}\n[user]<tool_response>" in text
