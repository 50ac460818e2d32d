"""Figures, streams and the sweep's search, on given timestamps."""

import itertools
import json

import pytest

from cluster.bench.figures import has_missed, measure, spread, summarize
from cluster.bench.results import Record, Run, Settings, Spread
from cluster.bench.servers.stream import Failure, Stream
from cluster.bench.sweep import Search

LIMITS = Settings(ttft_s=2, itl_s=0.05)


def record(first_s, gaps_s=(), **fields):
    times_s = [] if first_s is None else list(itertools.accumulate(gaps_s, initial=first_s))
    defaults = {"arrival_s": 0, "sent_s": 0, "end_s": max(times_s, default=0.1)}
    counts = {"prompt_tokens": 8, "asked_tokens": len(times_s), "output_tokens": len(times_s)}
    return Record(token_times_s=times_s, **defaults | counts | fields)


def run(records, rate_per_s=None):
    return Run(
        server="a",
        workload="poisson",
        rate_per_s=rate_per_s,
        repetition=0,
        stopped_early=False,
        client_lag_s=0,
        client_cpu_s=0,
        figures=measure(records, LIMITS),
        requests=records,
    )


def test_percentiles_are_by_nearest_rank():
    assert spread(range(200, 0, -1)) == Spread(100, 198, 200)
    assert spread([3, 1, 2]) == Spread(2, 3, 3)


@pytest.mark.parametrize(
    ("given", "missed"),
    [
        (record(2, [0.05] * 9), False),
        (record(2.01), True),
        (record(3, arrival_s=1.5), False),
        (record(3, arrival_s=0.5, sent_s=2.9), True),
        (record(1, [0.01] * 98 + [1]), True),
        (record(1, [0.01] * 99 + [1]), False),
        (record(1, [0.01] * 98 + [1, 1]), True),
        (record(0.1, [0.01], error="error event"), True),
        (record(1, [1], cancelled=True, asked_tokens=101), False),
        (record(1, [1], cancelled=True, asked_tokens=100), True),
        (record(None, cancelled=True, end_s=1.9), False),
        (record(None, cancelled=True, end_s=2.1), True),
    ],
)
def test_a_request_is_judged_by_its_first_token_and_its_own_p99_gap(given, missed):
    assert has_missed(given, LIMITS) == missed


def test_failures_are_misses_and_flatter_no_figure():
    found = measure(
        [
            record(0.5, [0.01, 0.03], measures="gaps"),
            record(1, [3], measures="first_token", output_tokens=5, asked_tokens=6),
            record(0.001, [0.001], error="cut short"),
            record(None, error="HTTP 429"),
        ],
        LIMITS,
    )
    assert (found.ttft_s, found.gap_s) == (Spread(1, 1, 1), Spread(0.01, 0.03, 0.03))
    assert (found.tokens_per_s, found.attainment, found.goodput_per_s) == (8 / 4, 1 / 4, 1 / 4)
    assert (found.short_answers, found.bundled_tokens) == (1, 3)


def test_repetitions_give_median_times_and_summed_errors():
    failed = record(None, error="timeout")
    [summary] = summarize([run([record(9), failed]), run([record(1)]), run([record(2)])])
    assert (summary.figures.ttft_s.p50, summary.figures.errors) == (2, {"timeout": 1})


def text(value, finish_reason=None):
    return {"choices": [{"text": value, "finish_reason": finish_reason}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}


@pytest.mark.parametrize(
    ("chunks", "times_s"),
    [
        ([text(""), text("é"), text("", "length"), usage(3)], [0, 1, 2]),
        ([text(""), text("é"), text("", "length"), usage(2)], [0, 1]),
        ([text(""), text("a"), text("b", "length"), usage(2)], [1, 2]),
        ([text(""), text("abc"), text(""), text("def", "length"), usage(7)], [1, 2, 3]),
        ([text(""), text("a"), text(""), text("b"), text("", "stop")], [1, 3]),
        ([ROLE, text("ab"), text("c", "length"), usage(3)], [1, 2]),
    ],
    ids=["blank tokens", "closing signal", "opening signal", "bundles", "no usage", "role"],
)
def test_only_chunks_with_tokens_are_timed(chunks, times_s):
    stream = Stream()
    for now_s, chunk in enumerate(chunks):
        for byte in f": ping\r\n\r\ndata:{json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode():
            stream.feed(bytes([byte]), now_s)
    stream.close()
    assert stream.token_times_s() == times_s


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'data: {"object": "error", "message": "no"}\n\n', "error event"),
        (b"event: error\ndata: no\n\n", "error event"),
        (b'data: {"choices": [{"text": "a", "finish_reason": "abort"}]}\n\n', "error event"),
        (b"data: <html>\n\n", "bad stream"),
        (b'data: {"choices": [{"text": "a"}]}\n\ndata: {"cho', "cut short"),
        (b"data: [DONE]\n\n", "no tokens"),
    ],
)
def test_a_broken_stream_fails(body, cause):
    stream = Stream()
    with pytest.raises(Failure) as raised:
        stream.feed(body, 0)
        stream.close()
    assert raised.value.cause == cause


def sweep(passes, repeat=1):
    search, tried = Search(1, 20, repeat), []
    while rate_per_s := search.rate_per_s:
        tried.append(rate_per_s)
        late = 1 if passes(rate_per_s, search.repetition) else 2
        search.record(run([record(1)] * (10 - late) + [record(3)] * late, rate_per_s))
    return search.conclusion("a", "poisson"), tried


@pytest.mark.parametrize("capacity", [0.13, 0.7, 1, 2.5, 19])
def test_a_sweep_ends_within_a_tenth_of_the_capacity(capacity):
    found, tried = sweep(lambda rate_per_s, _: rate_per_s <= capacity)
    assert (found.outcome, found.goodput_per_s) == ("found", 9 / 3)
    assert capacity / 1.1 < found.rate_per_s <= capacity
    assert len(set(tried)) == len(tried) <= 9


def test_most_repetitions_decide_a_rate():
    found, tried = sweep(lambda rate_per_s, nth: rate_per_s <= 1 and nth != 0, repeat=3)
    assert found.rate_per_s == 1
    assert tried[:6] == [1, 1, 1, 2, 2, 2**0.5]
