"""Built-in workloads, and traces in the forms that people save them in."""

import json

import pytest

from cluster.bench.prompts import make_prompt
from cluster.bench.results import Settings
from cluster.bench.traces.formats import read_trace
from cluster.bench.workloads import Request, built_in, replay, whole_conversations
from engine.errors import ConfigError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = f"{HEADER}2024-03-14 23:59:58.5000000,1200,30\n2024-03-15 00:00:01.0000000,70,5\n"
MOONCAKE = (
    '{"timestamp": 1000, "input_length": 1200, "output_length": 30, "hash_ids": [4, 5, 6]}\n'
    '{"timestamp": 3500, "input_length": 70, "output_length": 5, "hash_ids": [4]}\n'
)


def shapes(requests):
    return [(round(r.arrival_s, 2), r.prompt_tokens, r.output_tokens) for r in requests]


def at(first, second):
    return f'{HEADER}"{first}",1200,30\n"{second}",70,5\n'


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path)

    return write_and_read


def test_the_built_in_workloads():
    assert shapes(built_in("batch", Settings()).requests) == [(0, 256, 128)] * 16
    mixed = built_in("mixed", Settings(prompt_tokens=4096)).requests
    long_prompts = [(at_s, 4096, 16) for at_s in (0.7, 1.4, 2.1, 2.8, 3.5, 4.2)]
    assert shapes(mixed) == [(0, 64, 256)] * 4 + long_prompts
    assert [request.measures for request in mixed] == ["gaps"] * 4 + ["first_token"] * 6


def test_poisson_arrivals_follow_the_seed_and_have_the_exact_rate():
    one, same, other = (built_in("poisson", Settings(seed=s, requests=21)) for s in (1, 1, 2))
    assert one == same != other
    assert one.at_rate(4).span_s == pytest.approx(5)


@pytest.mark.parametrize(("scale", "shared"), [(1, 1024), (0.25, 256), (0.1, 102)])
def test_shared_prefixes_scale_with_the_lengths(scale, shared):
    rows = [Request(0, 1400, 9, hash_ids=(1, 2, 3)), Request(8, 1500, 1, hash_ids=(1, 2, 4))]
    workload = replay(rows, Settings(length_scale=scale, time_scale=0.5))
    a, b = (make_prompt(r, "salt", i, False) for i, r in enumerate(workload.requests))
    assert (len(a), len(b), workload.span_s) == (1400 * scale, 1500 * scale, 4)
    assert a[:shared] == b[:shared] and a[shared] != b[shared]
    assert max(a) < 256 and workload.requests[1].output_tokens == 1
    assert make_prompt(workload.requests[0], "pepper", 0, False)[:8] != a[:8]


def test_a_burst_has_no_rate_to_change():
    rows = [Request(0, 5, 5), Request(0, 5, 5), Request(1, 5, 5)]
    with pytest.raises(ConfigError, match="first 2 requests of the trace arrive together"):
        replay(rows, Settings(requests=2)).at_rate(1)


SAVED_FORMS = {
    "azure": AZURE,
    "bom, crlf, blank rows": f"\ufeff{AZURE},,\n\n".replace("\n", "\r\n"),
    "utf-16, tabs": AZURE.replace(",", "\t").encode("utf-16"),
    "german": "sep=;\ntimestamp;Context Tokens;GENERATEDTOKENS\n"
    "14.03.2024 23:59:58,5;1.200;30,00\n15.03.2024 00:00:01,0;70;5,00\n",
    "thousands": AZURE.replace("1200", '"1,200"'),
    "spaced thousands": AZURE.replace("1200", "1\u202f200"),
    "three decimals": AZURE.replace(",30\n", ",30.000\n").replace(",5\n", ",5.000\n"),
    "unsorted": HEADER + "".join(reversed(AZURE.splitlines(keepends=True)[1:])),
    "us dates": at("3/14/24 11:59:58.5 PM", "3/15/24 12:00:01 AM"),
    "named months": at("Mar 14, 2024 23:59:58.5", "15-Mar-2024 00:00:01"),
    "zones": at("2024-03-14T23:59:58.5Z", "2024-03-15T01:00:01+01:00"),
    "named zones": at("2024-03-31 01:59:58.5 GMT+0100", "2024-03-31 03:00:01 GMT+0200"),
    "a.m. and p.m.": at("3/14/24 11:59:58.5 P.M.", "3/15/24 12:00:01 a.m."),
    "one row settles the order": at("12/11/2023 23:59:58.5", "13/11/2023 00:00:01"),
    "day first beside year first": at("31/01/2024 23:59:58.5", "2024-02-01 00:00:01"),
    "french": at("30 novembre 2023 23:59:58,5", "2023-12-01 00:00:01"),
    "japanese": at("2024年3月14日 23:59:58.5", "2024年3月15日 0:00:01"),
    "cp1252 title": f"Requêtes reçues\n\n{AZURE}".encode("cp1252"),
    "ambiguous but harmless": at("01/02/2024 10:00:00", "01/02/2024 10:00:02.5"),
    "excel's mm:ss.0": at("59:58.5", "00:01.0"),
    "no date": at("23:59:58.5", "0:00:01"),
    "serial days": at("45365.99998264", "45366.00001157"),
    "seconds": at("0,25", "2,750"),
    "mooncake": MOONCAKE,
    "mooncake in cells": "".join(
        '"{}"\r\n'.format(line.replace('"', '""')) for line in MOONCAKE.splitlines()
    ),
    "mooncake in columns": "timestamp;input_length;output_length;hash_ids\n"
    "1.000;1200;30;[4, 5, 6]\n3.500;70;5;[4]\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_trace_loads_however_it_was_saved(read, form):
    rows, warnings = read(SAVED_FORMS[form])
    assert (shapes(rows), warnings) == ([(0, 1200, 30), (2.5, 70, 5)], [])
    assert [row.hash_ids for row in rows] == ([(4, 5, 6), (4,)] if "mooncake" in form else [(), ()])


def lines(times, lengths=(1200, 70), counts=(3, 1), **fields):
    rows = (
        {"timestamp": at, "input_length": tokens, "output_length": 5, "hash_ids": [*range(count)]}
        for at, tokens, count in zip(times, lengths, counts, strict=True)
    )
    return "\n".join(json.dumps(row | fields) for row in rows)


BAILIAN = [
    {"chat_id": chat, "parent_chat_id": parent, "timestamp": at_s, "input_length": 64}
    | {"output_length": 2, "hash_ids": [1, 2, 10 + chat, 20 + chat]}
    for chat, parent, at_s in [(0, -1, 0.0), (1, -1, 2.125), (2, 0, 4.5), (3, 2, 61.0)]
]
BAILIAN_COLUMNS = [BAILIAN[0], *(map(str, row.values()) for row in BAILIAN)]


@pytest.mark.parametrize(
    "text", ["\n".join(map(json.dumps, BAILIAN)), "\n".join(map(";".join, BAILIAN_COLUMNS))]
)
def test_bailians_trace_counts_seconds_and_blocks_of_16(read, text):
    rows, warnings = read(text)
    requests = replay(rows, Settings()).requests
    assert ([r.arrival_s for r in requests], warnings) == ([0, 2.125, 4.5, 61], [])
    a, b = (make_prompt(requests[index], "salt", index, False) for index in (0, 1))
    assert a[:32] == b[:32] and a[32] != b[32]
    samples = {tuple(whole_conversations(rows, 1, seed)) for seed in range(9)}
    assert samples == {(rows[1],), (rows[0], *rows[2:])}


@pytest.mark.parametrize(
    ("lengths", "counts", "size", "warning"),
    [
        ((1200, 70), (2, 0), 512, ""),
        ((1200, 70), (75, 5), 16, "read as 16 tokens"),
        ((1200, 70), (18, 1), 64, "read as 64 tokens"),
        ((9000, 3000), (9, 3), 1024, "read as 1024 tokens"),
        ((2048, 2048), (1, 1), 512, "line 1: 1 hash_ids of 512 tokens each do not add up to 2048"),
        ((1200, 900, 1000), (3, 2, 9), 512, "line 3: 9 hash_ids"),
    ],
)
def test_the_block_size_follows_from_the_lengths(read, lengths, counts, size, warning):
    rows, warnings = read(lines(range(0, 500 * len(counts), 500), lengths, counts))
    assert {row.block_tokens for row in rows} == {size}
    assert [warning in each for each in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("content", "span_s", "warning"),
    [
        (lines([0.5, 2500.5]), 2.5, ""),
        (lines([1750000000, 1750000002.5]), 2.5, "read as seconds"),
        *((lines([175 * 10**n, 175 * 10**n + 25 * 10 ** (n - 8)]), 2.5, "") for n in (10, 13, 16)),
        (at(1750000000000000, 1750000002500000), 2.5, ""),
        (lines([0, 2]), 0.002, "If they are seconds, use --time-scale 1000"),
        (lines([0, 2500000]), 2500, "use --time-scale 0.001"),
        (at(0, 2500), 2500, "use --time-scale 0.001"),
    ],
)
def test_another_unit_of_time_is_never_misread_in_silence(read, content, span_s, warning):
    rows, warnings = read(content)
    assert rows[1].arrival_s == pytest.approx(span_s)
    assert [warning in each for each in warnings] == ([True] if warning else [])


def test_whole_minutes_are_read_as_written_with_a_warning(read):
    rows, [warning] = read(at("3/14/2024 9:05:00", "3/14/2024 9:05:00") + "3/14/2024 9:06,1,1\n")
    assert [row.arrival_s for row in rows] == [0, 0, 60] and "whole minute" in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AZURE.replace(",70,", ",n/a,"), "line 3: ContextTokens is 'n/a'"),
        (AZURE.replace(",70,", ",-70,"), "line 3: ContextTokens is '-70'"),
        (AZURE.replace(",5\n", ",5.5\n"), "line 3: GeneratedTokens is '5.5'"),
        ("Title\n\n" + AZURE.replace(",5\n", "\n"), "line 5: GeneratedTokens is missing"),
        (AZURE.replace("1200", "1,200"), "line 2: 4 cells under 3 headings"),
        (AZURE.replace("1200", '"1200'), "line 2: .*Check the quotes"),
        (AZURE.replace("03-15", "02-30"), "line 3: TIMESTAMP .* a date that exists"),
        (at("01/02/2024 23:59:59", "02/02/2024 00:00:01"), "line 3: .* day or the month first"),
        (at("13/02/2024 23:59:59", "02/14/2024 00:00:01"), "line 3: .* day or the month first"),
        (at("3/14/2024 9:05", "3/14/2024 9:05"), "line 2: .*'3/14/2024 9:05'.* no seconds. Save"),
        (at("2024-03-14 09:05:01", "2024-03-15"), "line 3: .* a date with its time"),
        (at("2024-03-14 09:05:01", "2024-03-14 15:46.7"), "line 3: .* a date with its time"),
        (at("2024-03-14 09:05:01", "2024-03-14 09:05:02 CST"), "line 3: TIMESTAMP"),
        (at("Dec 31 23:59:59", "Jan 1 00:00:01"), "line 2: .* with its year"),
        (MOONCAKE.replace("1000", "NaN"), "line 1: timestamp is 'nan'"),
        (MOONCAKE[:-9], "line 2: not valid JSON"),
        (MOONCAKE.replace("70", "7.125"), "line 2: input_length"),
        (MOONCAKE.replace("[4]", '["x"]'), "line 2: hash_ids"),
        (lines([0, 2.125]), "line 2: timestamp is '2.125': it may count seconds"),
        (
            "timestamp,input_length,output_length\n2.125,9,9\n4.5,9,9",
            "line 2: .* may count seconds",
        ),
        (lines([0, 900], (4800, 960), (100, 20)), "line 1: 100 hash_ids are too many for 4800"),
        (HEADER, "holds no requests"),
        ("a,b\n1,2\n", "neither a CSV file with the headings"),
    ],
)
def test_a_broken_row_is_named(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_burstgpt_counts_seconds_and_its_failed_requests_are_left_out(read):
    header = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type"
    requests, [warning] = read(f"{header}\n40000,A,80,6,86,a\n40001,B,40,0,40,b\n40002,A,30,5,35,b")
    assert (shapes(requests), "1 of the" in warning) == ([(0, 80, 6), (2, 30, 5)], True)


def test_each_sharegpt_conversation_gives_its_first_exchange(read):
    def conversation(*turns):
        return {"conversations": [{"from": who, "value": "a" * size} for who, size in turns]}

    given = [
        conversation(("system", 9), ("human", 40), ("gpt", 8), ("human", 99), ("gpt", 99)),
        conversation(("human", 9)),
        conversation(("gpt", 9), ("human", 1), ("gpt", 12)),
    ]
    requests, [warning] = read(json.dumps(given, indent=2))
    assert [shape[1:] for shape in shapes(requests)] == [(10, 2), (1, 3)]
    assert requests[1].arrival_s > 0 and "4 bytes" in warning


ROWS = [{"timestamp": 100 * n, "input_length": n + 1, "output_length": 2} for n in range(30_000)]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_trace_may_be_a_json_array(read, indent):
    assert shapes(read(json.dumps(ROWS[:2], indent=indent))[0]) == [(0, 1, 2), (0.1, 2, 2)]


@pytest.mark.parametrize("layout", ["lines", "array", "table"])
def test_only_the_start_of_a_huge_trace_is_read(tmp_path, layout):
    cells = (",".join(map(str, row.values())) + " " * 40 for row in ROWS)
    texts = {
        "lines": "\n".join(map(json.dumps, ROWS)),
        "array": json.dumps(ROWS),
        "table": "\n".join([",".join(ROWS[0]), *cells]),
    }
    with (path := tmp_path / "trace").open("w") as file:
        file.write(texts[layout])
        file.truncate(1 << 30)  # The rest is a hole, which would be refused as no text.
    requests, warnings = read_trace(path, 10)
    assert (shapes(requests[9:10]), warnings) == ([(0.9, 10, 2)], [])
    with pytest.raises(ConfigError, match=r"larger than 256 MiB. Use --requests"):
        read_trace(path)


def test_one_cell_with_decimals_settles_its_whole_column(read):
    requests, _ = read("timestamp,input_length,output_length\n999.125,7,1\n3000.125,8,1\n")
    assert shapes(requests) == [(0, 7, 1), (2, 8, 1)]


def test_counts_that_may_be_thousands_get_a_warning(read):
    _, [warning] = read(AZURE.replace("1200", '"1,000"').replace(",70,", ',"8,000",'))
    assert "1,000 is read as 1 tokens" in warning


def test_an_impossible_time_zone_is_refused(read):
    with pytest.raises(ConfigError, match="a date that exists"):
        read(at("2024-05-10 00:00:00+25:00", "2024-05-10 00:00:01+25:00"))


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "#NAME?"])
def test_a_spreadsheets_error_is_no_comment(read, error):
    with pytest.raises(ConfigError, match="line 2"):
        read(at(error, "3"))
