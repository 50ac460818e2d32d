"""The schemas that pydantic and zod really write give valid JSON, as formats and as tools.

schemas.jsonl holds the distinct lines that the two scripts beside it print, with pydantic 2.5, 2.9,
2.12 and 2.14, and with zod 3.25, 4.0, 4.1, 4.3 and 4.6.
"""

import json
import random
from pathlib import Path

import jsonschema
import pytest

from engine.sampling.grammar import GrammarError, Grammars
from router.chat.grammar import grammar_for, grammars_for
from router.chat.splitter import ExpectedParts, ToolUse
from router.chat.tools.base import Tool
from router.chat.tools.registry import TOOL_FORMATS
from router.structured.formats import JsonFormat
from tests.support.models import VOCAB, byte_tokenizer, tokenizer_source

LINES = (Path(__file__).parent / "generated_schemas/schemas.jsonl").read_text().splitlines()
SCHEMAS = {f"{each['by']}: {each['name']}": each["schema"] for each in map(json.loads, LINES)}
RANK = {"type": "object", "properties": {"rank": {"enum": [1, 2]}}, "required": ["rank"]}
SCHEMAS["a pattern that names a listed key"] = RANK | {
    "patternProperties": {"^rank$": {"type": "integer", "minimum": 2}},
    "additionalProperties": False,
}
SCHEMAS["a pattern that names two keys"] = {
    "type": "object",
    "patternProperties": {"^(a|b)$": {"type": "null"}},
    "additionalProperties": False,
}
SCHEMAS["look-aheads at the start"] = {
    "properties": {"a": {"type": "string", "pattern": r"^(?=.*\d)(?=.*a)[a-c0-3]{4}$"}},
    "required": ["a"],
    "type": "object",
}
TOKENIZER = byte_tokenizer()
CLOSING = TOKENIZER.encode('"]}@.', add_special_tokens=False)


@pytest.fixture(scope="module")
def grammars():
    return Grammars(tokenizer_source())


def sample(grammars, grammar, seed):
    """Follows the grammar at random to its end. A dead end raises an error."""
    matcher, chance, ids = grammars.matcher(grammar.unforced().text), random.Random(seed), [0]
    while True:
        mask = int.from_bytes(matcher.mask(len(ids) - 1, ids[-1]), "little")
        if matcher.is_complete:
            return TOKENIZER.decode(ids[1:])
        allowed = [token for token in range(VOCAB) if mask >> token & 1]
        closing = [token for token in allowed if token in CLOSING]
        ids.append(chance.choice(closing if closing and chance.random() < 0.3 else allowed))


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_format_gives_valid_json(grammars, name):
    schema = SCHEMAS[name]
    grammar = grammar_for(JsonFormat("field", schema), ExpectedParts(), {})
    if name.endswith(": set"):
        with pytest.raises(GrammarError, match="uniqueItems"):
            grammars.matcher(grammar.text)
        return
    validator = jsonschema.validators.validator_for(schema)(schema)
    for seed in range(4):
        answer = json.loads(sample(grammars, grammar, seed))
        validator.validate(answer)
        assert "default tags" not in name or "kind" in answer.get("value", ["kind"])


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
def test_a_tool_that_is_not_strict_keeps_its_schema(grammars, parser):
    for name, schema in SCHEMAS.items():
        use = ToolUse(
            TOOL_FORMATS[parser], (Tool.from_client("f", "", schema, False),), True, False
        )
        first, _ = grammars_for(None, ExpectedParts(None, use), {})
        assert not grammars.matcher(first.text).is_complete, name
