"""Seeded fuzzing of what reads a model's output and a client's tools.

Each check takes a seed. To run many more than the tests do, give this module a number of seconds:
`python -m tests.router.test_parser_fuzz 600`.
"""

import contextlib
import functools
import itertools
import json
import random
import sys
import time
import tracemalloc

import pytest
import tokenizers

from engine.sampling.grammar import GrammarError
from router.chat.parts import MAX_SPACE_CHARS, Arguments, CallEnd, CallStart, Content
from router.chat.reasoning import REASONING_FORMATS, Thinking
from router.chat.splitter import Channels, ExpectedParts, Splitter, ToolUse
from router.chat.tools.base import Tool
from router.chat.tools.formats.json_calls import JsonCalls
from router.chat.tools.formats.json_list_calls import JsonListCalls
from router.chat.tools.registry import TOOL_FORMATS
from router.errors import ApiError
from router.frontend.detokenizer import Detokenizer, StopMatcher, Vocabulary
from router.structured.lark import Lark
from tests.router.test_splitter import split


class Lines:
    """Counts the lines of Python that a block runs."""

    def __enter__(self):
        self.count, self._tracer = 0, sys.gettrace()
        sys.settrace(self._trace)
        return self

    def __exit__(self, *_):
        sys.settrace(self._tracer)

    def _trace(self, *_):
        self.count += 1
        return self._trace


def peak_bytes(work):
    """Lines would miss a growing text that is copied within one line. Its memory shows it."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def require_steady_cost(splitter, pieces):
    """The pieces cost no more after many repetitions than after a few."""

    def add(times=1):
        for piece in pieces * times:
            splitter.add(piece, False)

    times, costs = 2 * MAX_SPACE_CHARS // len("".join(pieces)) + 1, []
    for more in (times, 4 * times):
        add(more)
        with Lines() as lines:
            add(2)
        # A list that grows is copied only now and then, and so does not count.
        costs.append((lines.count, min(peak_bytes(add) for _ in range(4))))
    (first_lines, first_bytes), (last_lines, last_bytes) = costs
    assert last_lines <= 1.5 * first_lines + 200
    assert last_bytes <= 1.5 * first_bytes + 2 * MAX_SPACE_CHARS


def cut(chance, text):
    places = sorted(chance.choices(range(len(text) + 1), k=chance.choice([1, 4, 40])))
    return [text[a:b] for a, b in itertools.pairwise([0, *places, None])]


class CountingTokenizer:
    """Remembers the most tokens that it was given at once."""

    def __init__(self, backend):
        self._backend, self.most_tokens = backend, 0

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def decode(self, token_ids, **options):
        self.most_tokens = max(self.most_tokens, len(token_ids))
        return self._backend.decode(token_ids, **options)


BYTES = b"a \n\x80\x9f\xa0\xa6\xbd\xbf\xc0\xc3\xe0\xe2\xed\xef\xf0\xf4\xff"
WORDS = ["", "a", "▁", "▁a", "▁▁", "é", "\ufffd", "a\ufffd", "##a", "a</w>", ".", "Ġa", "Ã"]
STEPS = tokenizers.decoders
FALLBACK = [STEPS.Replace("▁", " "), STEPS.ByteFallback(), STEPS.Fuse()]
DECODERS = {
    "byte level": STEPS.ByteLevel(),
    "byte level in a sequence": STEPS.Sequence([STEPS.ByteLevel()]),
    "byte fallback": STEPS.Sequence(FALLBACK),
    "byte fallback that strips": STEPS.Sequence([*FALLBACK, STEPS.Strip(" ", 1)]),
    "metaspace": STEPS.Metaspace(),
    "word piece": STEPS.WordPiece(),
    "word ends": STEPS.BPEDecoder(),
    "none": None,
}


@functools.cache
def tokenizer_with(decoder):
    """Returns it with its runs of ids: single tokens, whole characters, and an unknown id."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = {ord(char): char for char in alphabet if ord(char) < 256}
    spelt = dict(zip(sorted(set(range(256)) - set(printable)), alphabet[188:], strict=True))
    spell = (spelt | printable).get if "level" in decoder else "<0x{:02X}>".format
    runs = [[spell(byte) for byte in char.encode()] for char in "é▁🦀\ufffd"]
    names = [*WORDS, *map(spell, BYTES), *itertools.chain(*runs)]
    if "level" in decoder:
        names += map("".join, itertools.permutations(map(spell, b"a\x9f\xf0\xc3"), 2))
    ids = {name: index for index, name in enumerate(dict.fromkeys(names))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    if DECODERS[decoder]:
        tokenizer.decoder = DECODERS[decoder]
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens(["<｜added｜>"])
    singles = [[index] for index in range(tokenizer.get_vocab_size() + 1)]
    return tokenizer, singles + 4 * [[ids[name] for name in run] for run in runs]


def decoded(tokenizer, token_ids, skips):
    """Decodes all at once, but keeps the whole characters that begin a run of fallback bytes.

    The tokenizer turns those into U+FFFD if the run breaks later, which no stream can do.
    """
    name, decoder = tokenizer.id_to_token, tokenizer.decoder
    if not decoder or decoder.decode(["<0x61>"]) != "a":
        return tokenizer.decode(token_ids, skips)
    shown, parted = [i for i in token_ids if name(i) not in (None, skips and "<s>")], []
    for is_byte, group in itertools.groupby(shown, lambda i: "0x" in name(i)):
        run_ids = list(group)
        try:
            bytes(int(name(i)[3:5], 16) for i in run_ids if is_byte).decode()
        except UnicodeDecodeError as error:
            run_ids.insert(error.start, tokenizer.token_to_id(""))
        parted += run_ids
    return tokenizer.decode(parted, skips)


def check_detokenizer(chance):
    tokenizer, runs = tokenizer_with(chance.choice(list(DECODERS)))
    runs = chance.sample(runs, chance.choice([2, 5, len(runs)]))
    token_ids = list(itertools.chain(*chance.choices(runs, k=chance.randrange(20))))
    skips, counting = chance.random() < 0.5, CountingTokenizer(tokenizer)
    hidden = frozenset([tokenizer.token_to_id("<s>")] if skips else [])
    detokenizer = Detokenizer(Vocabulary(counting, hidden))
    text = "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()
    assert text == decoded(tokenizer, token_ids, skips)
    assert counting.most_tokens <= 3


def check_stop_strings(chance):
    def letters(least, most):
        return "".join(chance.choices(alphabet, k=chance.randint(least, most)))

    alphabet = chance.choice(["ab", "aéè", "a🦀🦁", "abcdef"])
    stops, text = [letters(1, 7) for _ in range(chance.randint(1, 5))], letters(0, 30)
    includes, pieces, spared = chance.random() < 0.5, cut(chance, text), chance.choice([0, 0, 2])
    ends = range(len("".join(pieces[:spared])) + 1, len(text) + 1)
    spans = [(end, end - len(s)) for end in ends for s in stops if text[:end].endswith(s)]
    matcher, shown, seen = StopMatcher(stops, includes, spared), "", ""
    for index, piece in enumerate(pieces, 1):
        shown, seen = shown + matcher.add(piece, index == len(pieces)), seen + piece
        if matcher.matched:
            break
        assert any(stop.startswith(seen.removeprefix(shown)) for stop in stops)
    assert matcher.matched == (text[min(spans)[1] : min(spans)[0]] if spans else "")
    assert shown == (text[: min(spans)[0 if includes else 1]] if spans else text)


TYPES = ["string", "integer", "number", "boolean", "null", "array", "object", "other"]
REFERENCES = [
    "#",
    "#/$defs/a",
    "#/$defs/b",
    "#/%24defs/a",
    "#/properties/a",
    "#/anyOf/0",
    "#/x",
    "x",
]
JUNK = [None, True, False, 0, -1, 1.5, 10**30, "", "a", "1", "\x7f\n", [], [[]], {}, {"$ref": "#"}]
PATTERN_PIECES = [*"a^$|()[]\\*{}/\n", "(?=", "\\d", "[^a]", "{2}", "é"]


def random_schema(chance, depth=0):
    if depth > 3 or (depth and chance.random() < 0.15):
        return chance.choice(JUNK)

    def inner():
        return random_schema(chance, depth + 1)

    def several():
        return [inner() for _ in range(chance.randrange(4))]

    def named():
        return {key: inner() for key in chance.sample(["a", "b", "", "<"], 2)}

    makers = {
        "type": lambda: chance.choice([chance.choice(TYPES), chance.sample(TYPES, 3)]),
        "$ref": lambda: chance.choice(REFERENCES),
        "enum": lambda: chance.sample(JUNK, 3),
        "required": lambda: chance.sample(["a", "b", "c", 1], 2),
        "pattern": lambda: "".join(chance.choices(PATTERN_PIECES, k=chance.randrange(6))),
        **dict.fromkeys(["const", "format", "maxLength", "nullable"], lambda: chance.choice(JUNK)),
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], several),
        **dict.fromkeys(["additionalProperties", "items", "not"], inner),
        **dict.fromkeys(["properties", "$defs"], named),
    }
    keys = chance.sample(list(makers), chance.randrange(4))
    keys += chance.choice([["type"], []]) if depth else ["properties", "$defs"]
    return {key: makers[key]() if chance.random() < 0.9 else chance.choice(JUNK) for key in keys}


def random_tools(chance):
    return tuple(Tool(name, random_schema(chance), chance.random() < 0.3) for name in "fg")


VALUES = [
    *"{}[]()\",:;\\<> \n\t\x00#1-.eafg`'é🦀\u2028",
    *("null", "True", "None", "1e999", "1j", "+", "\\ud800", '"name"', '"arguments"', '"f"'),
    *("<think>", "</think>", "<", "</"),
]
TAGGED = "<think>@</think>@<response>@</response>"
LONG_VALUES = [" " * (MAX_SPACE_CHARS - 1), "\n" * 600, "[" * 990, "]" * 990, "9" * 4400]


def random_answer(chance, format):
    """Returns well-formed calls in which some places are changed."""
    arguments = json.dumps({key: chance.choice(["@", "@", *JUNK]) for key in "abc"})
    text = format.write_all([(chance.choice("fgh"), arguments)] * chance.randint(1, 2))
    text = chance.choice(["", "", "@", "<think>@</think>", "@</think>", TAGGED]) + text
    fragments = [*VALUES, *format.markers, *text.split("@")]
    fragments += LONG_VALUES * chance.choice([0, 0, 0, 4])

    def noise():
        return "".join(chance.choices(fragments, k=chance.randrange(5)))

    text = "".join(piece + noise() for piece in text.split("@"))
    for _ in range(chance.randrange(4)):
        at = chance.randrange(len(text) + 1)
        text = text[:at] + noise() + text[at + chance.choice([0, 0, 1, 10, 1000]) :]
    return text


REASONINGS = [REASONING_FORMATS[name] for name in ("qwen3", "qwen3", "granite33")]


def random_expected(chance):
    use = ToolUse(chance.choice(list(TOOL_FORMATS.values())), random_tools(chance), False, True)
    if use.format is TOOL_FORMATS["openai"]:
        return ExpectedParts(None, use, Channels(is_begun=chance.random() < 0.3))
    thinking = Thinking(chance.choice(REASONINGS), is_open=chance.random() < 0.3)
    return ExpectedParts(chance.choice([None, thinking]), use)


def check_answer(chance):
    expected = random_expected(chance)
    text = random_answer(chance, format := expected.tool_use.format)
    parts = split(expected, [text])
    assert split(expected, cut(chance, text)) == parts
    assert len(text) > 2000 or split(expected, [*text, ""]) == parts
    for before, part in itertools.pairwise([None, *parts]):
        if isinstance(part, Arguments):
            assert isinstance(before, CallStart)
            part.text.encode()
        if isinstance(part, CallEnd):
            assert isinstance(before, Arguments)
            # The JSON formats pass on what the model wrote. The others promise an object.
            if not isinstance(format, JsonCalls | JsonListCalls) and "[" * 100 not in text:
                assert isinstance(json.loads(before.text, parse_int=str), dict)
    has_headers = expected.channels and ("<|" in text or "to=" in text)
    if not (expected.thinking or has_headers) and all(isinstance(part, Content) for part in parts):
        assert "".join(part.text for part in parts) == text
    format.write("f", text)  # A client sends back whatever it got.


def check_cost_of_an_endless_answer(chance):
    expected = random_expected(chance)
    text, splitter = random_answer(chance, expected.tool_use.format), Splitter(expected)
    splitter.add(text[: chance.randrange(len(text) + 1)], False)
    fragments = chance.choice([[" ", "\n"], VALUES, cut(chance, text[:200] + " ")])
    repeated = [
        fragment * chance.choice([1, 30]) or " " for fragment in chance.sample(fragments, 2)
    ]
    # A parser may pass over white space at several places in a row before it settles.
    splitter.add("".join(repeated) * (8 * MAX_SPACE_CHARS // len("".join(repeated))), False)
    require_steady_cost(splitter, repeated)


def check_grammar_builder(chance):
    format, lark = chance.choice(list(TOOL_FORMATS.values())), Lark({})
    with contextlib.suppress(ApiError, GrammarError):
        grammar = format.grammar(lark, random_tools(chance), True, chance.random() < 0.5)
        assert len(lark.finish(grammar).encode()) < 4 << 20


SEEDS = {
    check_detokenizer: 1000,
    check_stop_strings: 1500,
    check_answer: 300,
    check_cost_of_an_endless_answer: 30,
    check_grammar_builder: 300,
}


def run(check, seed):
    try:
        check(random.Random(seed))
    except Exception as error:
        error.add_note(f"{check.__name__} failed with seed {seed}")
        raise


@pytest.mark.parametrize("check", SEEDS)
def test_the_first_seeds(check):
    for seed in range(SEEDS[check]):
        run(check, seed)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_endless_white_space_costs_the_same_wherever_it_begins(name):
    format = TOOL_FORMATS[name]
    text = "<think>a</think>b" + format.write("f", '{"a":1}')
    use = ToolUse(format, (Tool("f", {}),), False, True)
    expected = ExpectedParts(Thinking(REASONING_FORMATS["qwen3"], False), use)
    for at in range(len(text) + 1):
        if not text[at - 1 : at + 1].isalpha():
            (splitter := Splitter(expected)).add(text[:at], False)
            require_steady_cost(splitter, [" " * 500])


@pytest.mark.parametrize("decoder", DECODERS)
def test_any_token_may_be_repeated_without_end(decoder):
    tokenizer, runs = tokenizer_with(decoder)
    counting = CountingTokenizer(tokenizer)
    vocabulary = Vocabulary(counting, frozenset([tokenizer.token_to_id("<s>")]))
    for run_ids in runs:
        detokenizer = Detokenizer(vocabulary)
        text = "".join(map(detokenizer.add, run_ids * 50))
        # So little waits that it cannot make a later token dearer.
        assert len(last := detokenizer.flush()) <= 3
        assert text + last == tokenizer.decode(run_ids * 50, True)
    assert counting.most_tokens <= 3


def test_the_most_stop_strings_are_prepared_once_and_cost_a_few_lines_a_character():
    stops = tuple(f"{'🦀' * 1021}{number:02}🦀" for number in range(64))
    size_bytes = peak_bytes(lambda: [StopMatcher(stops, False) for _ in range(128)])
    assert size_bytes < 2 * len("".join(stops).encode())
    matcher = StopMatcher(stops, False)
    with Lines() as matching:
        shown = "".join(matcher.add(char, False) for char in 2 * f"{'🦀' * 1100}!")
    assert shown == 2 * f"{'🦀' * 1100}!"
    assert matching.count < 100 * len(shown)


def fan(depth):
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 100} for n in range(depth)}
    return levels | {str(depth): {"$ref": "#/$defs/0"}}


HOSTILE_DEFINITIONS = {
    "circular fan": fan(30),
    "long enum": {"0": {"enum": list(range(20_000))}},
    "many keywords": {"0": dict.fromkeys(map(str, range(200_000)))},
}


def hostile_tools(shape):
    listed = {f"k{number}": {"$ref": "#/$defs/0"} for number in range(50)}
    schema = {"type": "object", "properties": listed, "$defs": HOSTILE_DEFINITIONS[shape]}
    return tuple(Tool(f"f{number}", schema) for number in range(512))


@pytest.mark.parametrize("shape", HOSTILE_DEFINITIONS)
def test_all_choices_together_spend_a_bounded_time_on_schemas(shape):
    format = TOOL_FORMATS["glm47"]
    expected = ExpectedParts(None, ToolUse(format, hostile_tools(shape), False, True))
    with Lines() as work:
        for choice in range(128):
            parts = split(expected, [format.write(f"f{choice}", '{"k1": 1}')])
            assert parts[1] == Arguments('{"k1": 1}')
    assert work.count < 2_000_000


def test_a_later_choice_does_not_read_the_tools_again():
    def lines(tools):
        expected = ExpectedParts(None, ToolUse(TOOL_FORMATS["glm47"], tools, False, True))
        text = TOOL_FORMATS["glm47"].write("f0", '{"k1": 1}')
        split(expected, [text])
        with Lines() as work:
            split(expected, [text])
        return work.count

    assert lines(hostile_tools("circular fan")) == lines((Tool("f0", {"properties": {"k1": {}}}),))


def test_references_that_are_spelt_differently_share_one_copy_of_their_target():
    name = "abcdefgh"
    spellings = itertools.product(*((char, f"%{ord(char):x}") for char in name))
    items = [{"$ref": f"#/$defs/{''.join(each)}"} for each in spellings]
    listed = {"a": {"type": "array", "prefixItems": items}}
    tool = Tool("f", {"properties": listed, "$defs": {name: {"const": "x" * 10_000}}})
    grammar = TOOL_FORMATS["glm47"].grammar(lark := Lark({}), [tool], True, False)
    assert lark.finish(grammar).count("x" * 10_000) == 1


if __name__ == "__main__":
    deadline_s = time.monotonic() + float(sys.argv[1])
    for batch in itertools.takewhile(lambda _: time.monotonic() < deadline_s, itertools.count(1)):
        for each, count in SEEDS.items():
            for number in range(batch * count, (batch + 1) * count):
                run(each, number)
        print(f"{batch * sum(SEEDS.values())} cases passed", end="\r", flush=True)
    print()
