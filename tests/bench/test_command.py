"""The command against mock servers. The limits are far from any time that a mock takes."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

from cluster.bench.servers.targets import find_targets

SAMPLE = Path(__file__).with_name("result-v1.json")
LOOSE = "--ttft 60s --itl 60s --output-tokens 10"


def figures(outcome):
    return [summary["figures"] for summary in outcome.saved["summaries"]]


async def hang(mock, request, nth):
    await asyncio.Event().wait()


def test_servers_take_turns_at_the_same_fresh_prompts(serve, bench):
    a, b = serve(), serve()
    for _ in range(2):
        outcome = bench(f"a={a.url} b={b.url}/v1/ --workload single --repeat 2 {LOOSE}")
    assert [mock for mock, _ in a.log] == [a, b, b, a] * 2
    assert a.bodies == b.bodies
    assert len({tuple(body["prompt"][:16]) for body in a.bodies}) == 4
    assert a.bodies[0] | {"prompt": len(a.bodies[0]["prompt"])} == {
        "model": "mock",
        "prompt": 256,
        "max_tokens": 10,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (outcome.status, outcome.saved["complete"]) == (0, True)
    assert [(each["attainment"], each["output_tokens"]) for each in figures(outcome)] == [
        (1, 20)
    ] * 2
    assert "Cached prompt tokens: a 2 of 512; b 2 of 512." in outcome.out


def test_the_next_turn_waits_until_the_server_is_idle(serve, bench):
    async def look(mock, request, nth):
        seen.append(a.busy_polls)

    async def linger(mock, request, nth):
        mock.busy_polls = 2

    seen, a, b = [], serve(linger), serve(look)
    bench(f"{a.url} {b.url} --workload single {LOOSE}")
    assert seen == [0]


def test_no_request_waits_for_another_to_end(serve, bench):
    everyone = asyncio.Event()

    async def wait_for_all(mock, request, nth):
        if nth == 120:  # More than the usual limit of a connection pool.
            everyone.set()
        await everyone.wait()

    url = serve(wait_for_all).url
    outcome = bench(f"{url} --rate 5000 --requests 120 --timeout 20s {LOOSE}")
    assert figures(outcome)[0]["attainment"] == 1


def test_every_kind_of_failure_is_a_miss_with_its_cause(serve, bench):
    async def fail(mock, request, nth):
        begun = mock.tokens(3, finished=False)
        match nth:
            case 1:
                return web.json_response({"error": {"message": "[red]full\x1b[2J"}}, status=429)
            case 2:
                return await mock.stream(request, [*begun, {"error": {"message": "key s3cret"}}])
            case 3:
                return await mock.stream(request, begun)
            case 4:
                response = await mock.stream(request, begun)
                request.transport.close()
                return response
            case 5:
                return await mock.stream(request, mock.tokens(4))

    url = serve(fail, key="s3cret").url
    outcome = bench(f"[b]x={url} --workload batch --requests 8 --api-key s3cret {LOOSE}")
    [found] = figures(outcome)
    assert found["errors"] == {"HTTP 429": 1, "error event": 1, "cut short": 2}
    assert (found["attainment"], found["short_answers"], found["output_tokens"]) == (0.5, 1, 34)
    assert "[b]x: 1 of 8 requests failed with HTTP 429 ([red]full[2J)" in outcome.err
    assert "1 of 8 answers were shorter than asked" in outcome.err
    assert "\n[b]x  " in outcome.out
    assert "s3cret" not in str(outcome)


def test_silence_is_a_timeout(serve, bench):
    outcome = bench(f"{serve(hang).url} --workload single --timeout 1s {LOOSE}")
    assert figures(outcome)[0]["errors"] == {"timeout": 1}


def test_a_server_is_measured_without_what_it_refuses(serve, bench):
    mock = serve(refuses={"ids", "ignore_eos"})
    refused = bench(f"{mock.url} --workload single {LOOSE}")
    assert (refused.status, refused.saved) == (1, None)
    assert "Add --text-prompts" in refused.err

    outcome = bench(f"{mock.url} --workload single --text-prompts {LOOSE}")
    [body] = mock.bodies
    assert len(body["prompt"].split()) == 256 and "stream_options" in body
    assert "refuses ignore_eos" in outcome.err


def test_a_server_that_dies_costs_only_its_own_turns(serve, bench):
    async def die(mock, request, nth):
        await mock.site.stop()
        request.transport.close()
        return web.Response()

    servers = f"dies={serve(die).url} lives={serve().url}"
    outcome = bench(f"{servers} --workload single --repeat 3 {LOOSE}")
    assert outcome.status == 1 and "error: dies stopped answering" in outcome.err
    assert [run["server"] for run in outcome.saved["runs"]] == ["dies", "lives", "lives", "lives"]
    assert [each["attainment"] for each in figures(outcome)] == [0, 1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_keeps_the_finished_runs(serve, bench, number):
    async def interrupt(mock, request, nth):
        if nth == 3:
            os.kill(os.getpid(), number)
            await hang(mock, request, nth)

    # A background job inherits an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcome = bench(f"{serve(interrupt).url} --workload single --repeat 5 {LOOSE}")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (outcome.status, outcome.saved["complete"], len(outcome.saved["runs"])) == (
        130,
        False,
        2,
    )
    assert "incomplete" in outcome.err


def test_a_sweep_cancels_hopeless_points_and_gives_up(serve, bench):
    mock = serve(hang)
    outcome = bench(f"{mock.url} --sweep --rate 800 --requests 4 --ttft 1ms --output-tokens 10")
    runs = outcome.saved["runs"]
    assert [(run["rate_per_s"], run["stopped_early"]) for run in runs] == [
        (rate, True) for rate in (800, 400, 200, 100)
    ]
    assert all(record["cancelled"] for run in runs for record in run["requests"])
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == len(mock.bodies)
    assert outcome.saved["sweeps"][0]["outcome"] == "never_met"
    assert "Start from a lower --rate" in outcome.err


def test_a_sweep_says_when_it_cannot_overload_the_server(serve, bench):
    outcome = bench(f"{serve().url} --sweep --rate 100 --requests 4 {LOOSE}")
    assert "never overloaded" in outcome.out and "Raise --requests" in outcome.err


def test_long_rows_are_cut_for_every_server_and_long_workloads_refused(serve, bench, tmp_path):
    small, large = serve(max_model_len=100), serve(max_model_len=1000)
    trace = tmp_path / "trace.csv"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,80,40\n0.01,2000,80\n")
    outcome = bench(f"{large.url} {small.url} --length-scale 0.25 --trace", trace)
    for mock in (small, large):
        assert sorted((len(b["prompt"]), b["max_tokens"]) for b in mock.bodies) == [
            (20, 10),
            (80, 20),
        ]
    assert "1 of the trace's 2 requests exceed the 100 tokens" in outcome.saved["warnings"][0]

    refused = bench(f"{small.url} --workload batch")
    assert refused.status == 2 and "needs a context of 384 tokens" in refused.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--json missing/out.json", "cannot write missing/out.json"),
        ("--plot out.jpg", ".png or .svg"),
        ("--trace t.csv --json t.csv", "a file of their own"),
        ("--trace t.csv", "t.csv: No such file"),
        ("--itl 50", "with its unit"),
        ("--workload burst", "expected one of"),
        ("--workload batch --sweep", "need --workload poisson or --trace"),
        ("--rate nan", "expected a number"),
        ("--length-scale 0.5", "needs --trace"),
        ("--trace t.csv --rate 1 --time-scale 2", "Keep one"),
        ("--show old.json", "takes only --plot"),
        ("http://user:s3cret@127.0.0.1:1", "Use --api-key"),
    ],
)
def test_bad_usage_is_refused_before_any_request(
    serve, bench, monkeypatch, tmp_path, options, message
):
    monkeypatch.chdir(tmp_path)
    mock = serve()
    outcome = bench(f"{mock.url} {options}")
    assert outcome.status == 2 and message in outcome.err and "s3cret" not in outcome.err
    assert not mock.keys_seen and not list(tmp_path.iterdir())


def test_an_unusable_server_is_found_before_any_is_measured(serve, bench):
    good, locked = serve(), serve(key="right")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        outcome = bench(f"{good.url} gone=127.0.0.1:{unheard.getsockname()[1]}")
    assert outcome.status == 1 and "cannot measure gone" in outcome.err
    outcome = bench(f"{good.url} {locked.url} --api-key s3cret")
    assert "Check --api-key" in outcome.err and "s3cret" not in outcome.err
    assert not good.bodies


def test_keys_and_proxies_go_only_where_they_belong(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", "other.invalid")
    state = SimpleNamespace(
        name="mine", url="http://192.0.2.1:8000", api_key="own", ssl_certfile=None
    )
    servers = ["mine", "http://localhost:1/v1", "[::1]:2", "far=http://far.invalid/a=b/v1"]
    targets = find_targets(servers, "given", lambda name: state)
    assert [(t.label, t.url, t.api_key, t.proxy) for t in targets] == [
        ("mine", "http://192.0.2.1:8000", "own", None),
        ("localhost:1", "http://localhost:1", "given", None),
        ("[::1]:2", "http://[::1]:2", "given", None),
        ("far", "http://far.invalid/a=b", "given", "http://proxy.invalid:3128"),
    ]


def test_a_result_of_version_1_is_shown_and_drawn(bench, tmp_path):
    """The sample is frozen: every later release must open it as it is."""
    outcome = bench("--show", SAMPLE, "--plot", tmp_path / "plot.svg")
    assert outcome.status == 0
    rows = [line.split() for line in outcome.out.splitlines()]
    for row in (
        "a 93.6 93.6 93.6 8.05 8.41 8.41 25.3 8.42 100% 0",
        "ratio 0.67x 0.67x 0.67x 1.77x 1.71x 1.71x 0.89x 0.89x",
        "20 * 93.0 134 134 8.35 8.56 8.56 29.8 4.97 50% 0",
        "$\\b$ 10.9 10.1",
    ):
        assert row.split() in rows
    assert max(map(len, outcome.out.splitlines())) <= 80
    drawn = (tmp_path / "plot.svg").read_text()
    assert "first token, p99 (ms)" in drawn and "$\\b$: poisson at" in drawn


def test_a_newer_result_is_refused_by_its_version(bench, tmp_path):
    (tmp_path / "new.json").write_text('{"version": 2, "runs": "changed"}')
    outcome = bench("--show", tmp_path / "new.json")
    assert outcome.status == 2 and "format version 2" in outcome.err


def test_other_commands_do_not_import_the_benchmark():
    check = "import sys, cluster.cli; print(*{'aiohttp', 'cluster.bench'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "\n"
