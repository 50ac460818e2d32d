import asyncio
import contextlib
import json

import psutil
import pytest

from router.errors import ApiError
from router.structured.checker import GrammarChecker
from router.structured.lark import Grammar
from tests.support.models import tokenizer_source


def schema(**fields):
    return f"start: %json {json.dumps(fields)}"


def chain(length):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return schema(**{"$defs": links | {f"a{length}": {"type": "null"}}, "$ref": "#/$defs/a0"})


def children():
    return [p for p in psutil.Process().children() if "router.structured.checker" in p.cmdline()]


def test_a_grammar_that_crashes_or_stalls_llguidance_costs_only_the_checker():
    nested = {"type": "null"}
    for _ in range(30):
        nested = {"type": "object", "properties": {"a": nested}}
    cases = [
        (schema(type="nope"), "Invalid type: nope"),
        (schema(**{"$ref": "other.json"}), "does not fetch"),
        (chain(9000), "nested too deeply"),
        (f"start: /{'a?' * 100_000}/", "more than 3 s"),
        (schema(**nested), None),
    ]

    async def check(checker):
        for text, fault in cases:
            with (
                pytest.raises(ApiError, match=fault) if fault else contextlib.nullcontext() as error
            ):
                await checker.require_valid(Grammar(text, "field"))
            assert not fault or (error.value.status, error.value.param) == (400, "field")
        [child] = children()
        child.kill()  # Which is no fault of the next grammar's.
        while child.status() != psutil.STATUS_ZOMBIE or child.num_threads() > 1:
            await asyncio.sleep(0.01)
        await checker.require_valid(Grammar(chain(50), "field"))

    with contextlib.closing(GrammarChecker(tokenizer_source, 8)) as checker:
        asyncio.run(check(checker))
    assert not children()
