import asyncio
import contextlib
import json

import psutil
import pytest
import uvloop

from router.errors import ApiError
from router.structured import checker as checker_module
from router.structured.checker import GrammarChecker
from router.structured.lark import Grammar
from router.structured.sandbox import Limits
from tests.support.models import tokenizer_source

ENDLESS = f"start: /{'a?' * 100_000}/"


def schema(**fields):
    return f"start: %json {json.dumps(fields)}"


def chain(length):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return schema(**{"$defs": links | {f"a{length}": {"type": "null"}}, "$ref": "#/$defs/a0"})


def sandboxes():
    return [p for p in psutil.Process().children() if "router.structured.sandbox" in p.cmdline()]


def trials():
    return [fork for sandbox in sandboxes() for fork in sandbox.children()]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def checker(request, monkeypatch):
    """A test's parameter gives the CPU seconds and the MiB of each lane."""
    lanes = [Limits(cpu_s, memory_mib, 0) for cpu_s, memory_mib in request.param]
    monkeypatch.setattr(checker_module, "_LANES", lanes)
    with contextlib.closing(GrammarChecker(tokenizer_source, 3)) as checker:
        yield lambda text: checker.require_valid(Grammar(text, "field"))
    assert not sandboxes()


@pytest.mark.parametrize("checker", [[(0.05, 16), (0.5, 512)]], indirect=True)
def test_a_grammar_that_crashes_or_stalls_llguidance_costs_only_its_trial(checker):
    nested = {"type": "null"}
    for _ in range(30):
        nested = {"type": "object", "properties": {"a": nested}}
    cases = [
        (schema(type="nope"), "Invalid type: nope"),
        (schema(**{"$ref": "other.json"}), "does not fetch"),
        (chain(9000), "nested too deeply"),
        (ENDLESS, "more than 0.5 s of CPU time"),
    ]

    async def check():
        for text, fault in cases:
            with pytest.raises(ApiError, match=fault) as error:
                await checker(text)
            assert (error.value.status, error.value.param) == (400, "field")
        await checker(schema(**nested))
        [sandbox] = sandboxes()
        sandbox.kill()  # This is no fault of the next grammar's.
        await until(lambda: sandbox.status() == psutil.STATUS_ZOMBIE and sandbox.num_threads() == 1)
        await checker(chain(50))

    uvloop.run(check())


@pytest.mark.parametrize("checker", [[(60, 1), (60, 4)]], indirect=True)
def test_a_grammar_that_needs_too_much_memory_is_refused(checker):
    words = " | ".join(f'"{n}"' for n in range(50_000))
    with pytest.raises(ApiError, match="more than 4 MiB of memory"):
        uvloop.run(checker(f"start: {words}"))


@pytest.mark.parametrize("checker", [[(1, 64), (600, 1024)]], indirect=True)
def test_small_grammars_pass_slow_ones_and_a_hang_up_ends_a_trial(checker):
    async def check():
        slow = [asyncio.create_task(checker(f'{ENDLESS} "{n}"')) for n in range(3)]
        await until(trials)
        with pytest.raises(ApiError, match="limit is 3 grammars") as refusal:
            await checker(ENDLESS)
        assert refusal.value.status == 429
        assert await checker('start: "small"') is False
        large = f'start: "large"{" " * 40_000}'
        slow.pop().cancel()
        waiting = asyncio.create_task(checker(large))
        assert not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        assert await waiting is True
        await until(lambda: not trials())

    uvloop.run(check())
