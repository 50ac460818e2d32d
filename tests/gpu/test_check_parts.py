"""How `make gpu-check` chooses its parts, and what it keeps when one fails or it is cut short."""

import inspect
import json
import pkgutil
import re
import signal
import sys
import time

import pytest

from gpucheck import __main__ as command
from gpucheck import parts
from gpucheck.parts import MACHINE, PARTS, Part, stages
from tests.support.clusters import ROOT

_SOURCE = """
import os, time
def passes(shapes, dtype): return {"found": [dtype, shapes.prompt_tokens]}
def raises(): raise ValueError("wrong")
def crashes(): os._exit(9)
def hangs(): time.sleep(600)
def skips(): return {"skipped": "it needs more"}
"""


def names(groups):
    return [[part.name for part in group] for group in groups]


def test_named_parts_run_in_the_order_of_the_table_after_the_machine():
    assert names(stages(["speed", "handoff"])) == [["machine"], ["handoff"], ["speed"]]
    assert names(stages(["quantized", "families"])) == [["machine"], ["families", "quantized"]]
    assert names(stages(["quantized", "speed"])) == [["machine"], ["speed"], ["quantized"]]


def test_the_docs_list_the_parts_in_their_order():
    page = (ROOT / "docs/gpu-check.md").read_text()
    assert re.findall(r"^\| `([\w-]+)` \|", page, re.M) == [part.name for part in PARTS]


def test_every_row_names_a_function_whose_parameters_are_offered():
    for job in command.jobs_of(PARTS, is_rehearsal=False):
        wanted = inspect.signature(pkgutil.resolve_name(job.function)).parameters.values()
        required = {each.name for each in wanted if each.default is each.empty}
        assert set(job.arguments) <= required <= {"shapes", "gpu_bytes", *job.arguments}, job


def test_the_shards_of_a_part_take_each_case_once():
    jobs = command.jobs_of([Part("a", "", 1, "", shards=3)], is_rehearsal=False)
    assert sorted(n for job in jobs for n in range(8)[job.arguments["shard"]]) == [*range(8)]


def test_the_help_lists_every_part_and_a_wrong_name_is_refused(monkeypatch, capsys):
    for argument, status in (("--help", 0), ("handof", 2)):
        monkeypatch.setattr(sys, "argv", ["", argument])
        with pytest.raises(SystemExit) as ended:
            command.main()
        printed = "".join(capsys.readouterr())
        assert ended.value.code == status
        assert [part.name for part in PARTS if part.name not in printed] == []


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Rehearses a table of made-up parts, and returns the exit status and the report."""
    (tmp_path / "made_up_parts.py").write_text(_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    path = tmp_path / "report.json"

    def run(table, *named):
        for module in (parts, command):
            monkeypatch.setattr(module, "PARTS", (MACHINE, *table))
        monkeypatch.setattr(sys, "argv", ["", "--rehearse", f"--json={path}", *named])
        with pytest.raises((SystemExit, KeyboardInterrupt)) as ended:
            command.main()
        return getattr(ended.value, "code", "interrupted"), json.loads(path.read_text())

    return run


def made_up(name, limit_s=60, **options):
    return Part(name, f"made_up_parts:{name}", limit_s, "", **options)


def test_a_part_that_raises_crashes_or_hangs_fails_alone(check):
    failing = [made_up(name, joins_previous=True) for name in ("raises", "crashes")]
    status, report = check([made_up("hangs", 0.5), *failing, made_up("passes", dtypes=("a", "b"))])
    assert (status, report["passed"], report["unfinished"]) == (1, False, [])
    assert {name: part.get("error") for name, part in report["parts"].items()} == {
        "machine": None,
        "hangs": "it ran out of time",
        "raises": "ValueError: wrong",
        "crashes": "its process ended with status 9",
        "passes a": None,
    }
    assert report["parts"]["passes a"]["found"] == ["a", 16]


def test_a_skipped_part_fails_the_run_only_if_it_was_named(check):
    table = [made_up("skips"), made_up("raises", only_by_name=True)]
    status, report = check(table)
    assert (status, list(report["parts"])) == (0, ["machine", "skips"])
    assert check(table, "skips")[0] == 1


def test_a_run_that_is_cut_short_has_written_the_parts_that_ended(check, monkeypatch):
    def interrupt_at_the_second(name, *_):
        if name == "skips":
            raise KeyboardInterrupt

    monkeypatch.setattr(command, "show", interrupt_at_the_second)
    began_at = time.monotonic()
    status, report = check(
        [made_up("passes"), made_up("skips"), made_up("hangs", joins_previous=True)]
    )
    assert (status, report["passed"]) == ("interrupted", False)
    assert (list(report["parts"]), report["unfinished"]) == (
        ["machine", "passes"],
        ["skips", "hangs"],
    )
    assert time.monotonic() - began_at < 60
