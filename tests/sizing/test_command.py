import json
import math
import sys
from types import SimpleNamespace

import msgspec
import pytest

from cluster.bench.host import describe_host
from cluster.bench.results import Result, Settings, encode_result
from cluster.cli import app
from cluster.sizing.search import smallest
from cluster.sizing.simulation import Layout


@pytest.fixture
def run(costs, tmp_path, monkeypatch, capsys):
    """Every 100 ms, a request with 250 ms of prefill and 40 tokens to decode."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVBATON_HOME", str(tmp_path))
    monkeypatch.setattr(app, "keep_torch_from_transformers", lambda: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    rows = [f"{n / 10},250,40" for n in range(150)]
    (tmp_path / "t.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    (tmp_path / "c.yaml").write_text("model: tiny")
    result = Result(started="", settings=Settings(), machine=describe_host(), servers=[])
    (tmp_path / "old.json").write_bytes(encode_result(result))
    saved = encode_result(msgspec.structs.replace(result, costs=costs))
    (tmp_path / "costs.json").write_bytes(saved)
    (tmp_path / "bad.json").write_bytes(saved.replace(b"[11,0.02]", b"[1,0.02]"))

    def run(words):
        monkeypatch.setattr(sys, "argv", ["cluster", *words.split()])
        with pytest.raises(SystemExit) as ended:
            app.main()
        return ended.value.code, *capsys.readouterr()

    return run


PLAN = "plan c.yaml --trace t.csv --costs costs.json"


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ("--ttft 1s --itl 50ms --set elastic=false", (3, 1)),  # A colocated chunk would take 64 ms.
        ("--ttft 1s --itl 100ms --rate 1", (0, 1)),
        ("--ttft 1s --itl 50ms --rate 30 --set elastic=false", (7, 2)),
        ("--ttft 1s --itl 50ms", (2, 1)),  # Decode's core does the rest of the prefill.
    ],
)
def test_it_recommends_the_fewest_workers_that_meet_the_limits(run, limits, expected):
    status, out, _ = run(f"{PLAN} {limits} --json")
    shown = json.loads(out)
    prefill, decode = (shown["recommended"][role] for role in ("prefill", "decode"))
    assert (status, shown["simulated"], (prefill, decode)) == (0, True, expected)
    for fewer in [(prefill - 1, decode), (prefill, decode - 1)]:
        if min(fewer) > 0:
            _, out, _ = run(f"{PLAN} {limits} --json --prefill {fewer[0]} --decode {fewer[1]}")
            assert [layout["passes"] for layout in json.loads(out)["layouts"]] == [False]


def test_a_rate_and_two_lengths_stand_in_for_a_trace(run):
    words = "plan c.yaml --costs costs.json --requests 150 --prompt-tokens 250 --output-tokens 40"
    words += " --set elastic=false"
    plans = [json.loads(run(f"{words} --ttft 1s --rate {rate} --json")[1]) for rate in (10, 30)]
    assert [plan["recommended"]["prefill"] for plan in plans] == [3, 7]
    status, _, error = run(words)
    assert (status, "give --trace, or all of --rate" in error) == (2, True)


def test_a_burst_in_a_quiet_trace_gets_the_workers_that_it_needs(run, tmp_path):
    rows = ["TIMESTAMP,ContextTokens,GeneratedTokens", "0,250,4", *["600,250,4"] * 12]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    status, out, _ = run(f"{PLAN} --ttft 600ms --itl 50ms --json --set elastic=false")
    assert (status, json.loads(out)["recommended"]["prefill"]) == (0, 6)
    elastic = json.loads(run(f"{PLAN} --ttft 600ms --itl 50ms --json")[1])["recommended"]
    assert (elastic["prefill"], elastic["offloaded_share"] > 0) == (4, True)


def test_the_files_slo_gives_the_limits_that_no_flag_gives(run):
    words = f"{PLAN} --prefill 3 --set slo.ttft=900ms --set slo.itl=40ms"
    assert "first token 900, a request's p99 gap 40," in " ".join(run(words)[1].split())
    assert "first token 900, a request's p99 gap 50," in " ".join(
        run(f"{words} --itl 50ms")[1].split()
    )


def test_the_search_trades_prefill_for_decode_when_that_saves_a_worker(costs):
    def simulate(layout):
        passes = layout.prefill >= {4: 7, 5: 7, 6: 4}.get(min(layout.decode, 6), math.inf)
        figures = SimpleNamespace(attainment=passes)
        return SimpleNamespace(is_whole=True, figures=figures, most_live=100)

    assert smallest(simulate, costs, is_split=True) == Layout(4, 6)


def test_its_table_says_that_it_is_simulated_and_what_it_leaves_out(run):
    status, out, err = run(f"{PLAN} --ttft 9s --set kv_pool.size=1GiB --length-scale 20 --rate 0.1")
    assert status == 0
    assert "Simulated, not measured" in out
    assert "--set prefill.replicas=" in out
    assert "kv_pool is not simulated" in err
    assert "150 of the 150 requests exceed the 4096 tokens" in err


@pytest.mark.parametrize("limit", ["--ttft 100ms", "--itl 5ms"])
def test_a_limit_that_no_number_of_workers_meets_is_named(run, limit):
    status, out, err = run(f"{PLAN} --itl 1s {limit} --requests 40")
    assert (status, "Recommended" in out) == (1, False)
    assert f"Raise {limit.split()[0]}, or" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{PLAN} --ttft 2", "with its unit"),
        (f"{PLAN} --rate 0", "--rate 0: expected a number"),
        (f"{PLAN} --rate 1 --time-scale 2", "Keep one"),
        (f"{PLAN} --costs old.json", "old.json has no step costs"),
        (f"{PLAN} --costs bad.json", "sizes must rise"),
        (f"{PLAN} --trace gone.csv", "gone.csv"),
        (f"{PLAN} --set decode.threads=4", "the workers are those that it measured"),
        ("bench c.yaml --suite scale --trace t.csv --rate 2", "for the routing suite"),
        ("bench --suite costs", "Name one cluster file"),
        ("bench c.yaml --suite speed", "expected one of: costs, routing"),
        ("bench c.yaml --suite all", "the routing suite needs --trace"),
        ("bench c.yaml --suite scale --trace t.csv", "has no hash_ids"),
        ("bench c.yaml --suite pool --trace t.csv", "are for routing and scale"),
        ("bench c.yaml --suite pool --repeat 3", "--suite does not take --repeat"),
        ("bench c.yaml --suite pool --json c.yaml", "a file of their own"),
        ("bench --set a=1", "--set changes the cluster file of a --suite"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(run, words, message):
    status, _, err = run(words)
    assert (status, message in err) == (2, True), err


def test_saved_costs_are_shown_again(run):
    status, out, _ = run("bench --show costs.json")
    assert status == 0
    assert "decode on 1 core, by tokens in a step: 1: 10.0, 11: 20.0" in out
