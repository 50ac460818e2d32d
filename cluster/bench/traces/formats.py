"""Turns the rows of a Mooncake, Bailian, Azure, BurstGPT or ShareGPT file into requests."""

import datetime
import itertools
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cluster.bench.traces import cells
from cluster.bench.traces.rows import Row, read_rows
from cluster.bench.workloads import HASH_BLOCK_TOKENS, Request, poisson_arrivals_s
from cluster.config.files import read_text, read_text_start
from engine.errors import ConfigError

MAX_FILE_MIB = 256
_READ_WHOLE_MIB = 8
_BYTES_PER_TOKEN = 4
_DAY_S = 86400
_BAILIAN_BLOCK_TOKENS = 16
_BLOCK_SIZES = tuple(2**power for power in range(12, -1, -1))
# A Unix time above each bound counts so many units to a second.
_UNIX_UNITS = ((1e17, 10**9), (1e14, 10**6), (1e11, 1000))
_USUAL_RATES_PER_S = 0.01, 100
_MINUTES_AND_SECONDS = re.compile(r"(?<![0-9:])([0-9]{1,2}):([0-5][0-9][.,][0-9]+)")
_DAY_AND_MONTH = re.compile(r"[^0-9]*([0-9]{1,2})[./ -]+([0-9]{1,2})[./ -]+[0-9]")


def read_trace(path: Path, wanted: int | None = None) -> tuple[list[Request], list[str]]:
    """Returns the requests in order of arrival, and warnings.

    With `wanted`, only the start of a large file is read, if that is in order and has enough.
    """
    read_mib = 1
    while wanted and read_mib <= MAX_FILE_MIB and _size_mib(path) > max(read_mib, _READ_WHOLE_MIB):
        if rows := read_rows(read_text_start(path, read_mib), path, is_whole=False):
            requests, warnings = _requests(rows, path)
            is_in_order = all(a.arrival_s <= b.arrival_s for a, b in itertools.pairwise(requests))
            if len(requests) > wanted and (is_in_order or _size_mib(path) > MAX_FILE_MIB):
                return sorted(requests, key=lambda request: request.arrival_s), warnings
        read_mib *= 4
    if _size_mib(path) > MAX_FILE_MIB:
        raise ConfigError(
            f"{path} is larger than {MAX_FILE_MIB} MiB. Use --requests to replay its start"
        )
    rows = read_rows(read_text(path, MAX_FILE_MIB), path, is_whole=True)
    requests, warnings = _requests(rows, path) if rows else ([], [])
    if not requests:
        raise ConfigError(f"{path} holds no requests")
    return sorted(requests, key=lambda request: request.arrival_s), warnings


def _size_mib(path: Path) -> float:
    return path.stat().st_size / (1 << 20) if path.is_file() else 0


def _requests(rows: list[Row], path: Path) -> tuple[list[Request], list[str]]:
    if "conversations" in rows[0].cells:
        return _first_exchanges(rows)
    warnings: list[str] = []
    if rows[0].is_burstgpt:
        answered = [row for row in rows if not re.fullmatch(r"0([.,]0*)?", row.text("output"))]
        if failed := len(rows) - len(answered):
            warnings.append(f"{failed} of the trace's requests had no answer, and are left out")
        if not (rows := answered):
            return [], warnings
    prompts, outputs = _counts(rows, "prompt", warnings), _counts(rows, "output", warnings)
    has_clock = ":" in rows[0].text("time")
    times_s = _clock_times_s(rows) if has_clock else _numeric_times_s(rows, warnings)
    if has_clock and len(rows) > 1 and not any(at_s % 60 for at_s in times_s):
        warnings.append(f"every time in {path.name} is a whole minute. Did it lose its seconds?")
    first_s, hash_ids = min(times_s), list(map(_hash_ids, rows))
    block_tokens = _block_tokens(rows, prompts, hash_ids, warnings)
    columns = zip(times_s, prompts, outputs, hash_ids, _conversations(rows, times_s), strict=True)
    requests = [
        Request(round(at_s - first_s, 6), prompt, output, "both", ids, block_tokens, conversation)
        for at_s, prompt, output, ids, conversation in columns
    ]
    return requests, warnings


def _first_exchanges(rows: Sequence[Row]) -> tuple[list[Request], list[str]]:
    """ShareGPT has only texts. As in vLLM's benchmark, a conversation gives one request."""
    lengths = []
    for row in rows:
        if not isinstance(turns := row.cells.get("conversations"), list):
            raise ConfigError(f"{row.where}: expected a list of `conversations`")
        for pair in itertools.pairwise(turns):
            match pair:
                case (
                    {"from": "human" | "user", "value": str(asked)},
                    {"from": speaker, "value": str(answer)},
                ) if speaker not in ("human", "user", "system"):
                    sizes = (len(text.encode(errors="replace")) for text in (asked, answer))
                    prompt, output = (max(round(size / _BYTES_PER_TOKEN), 1) for size in sizes)
                    lengths.append((prompt, output))
                    break
    arrivals_s = poisson_arrivals_s(len(lengths), seed=0)
    warning = (
        f"ShareGPT has no times or token counts, so a token is taken to be {_BYTES_PER_TOKEN}"
        " bytes, and requests arrive at random, one a second unless you give --rate"
    )
    requests = [Request(at_s, *pair) for at_s, pair in zip(arrivals_s, lengths, strict=False)]
    return requests, [warning]


def _counts(rows: Sequence[Row], field: str, warnings: list[str]) -> list[int]:
    # If every cell ends in .000, those are three decimals and not a thousands separator.
    if len(rows) > 1 and all(row.text(field).endswith((".000", ",000")) for row in rows):
        if all(re.fullmatch("[0-9]{1,3},000", row.text(field)) for row in rows):
            text = rows[0].text(field)
            warnings.append(
                f"{rows[0].where}: {text} is read as {text[:-4]} tokens, with three decimals."
                " If those are thousands, save the file without separators"
            )
        return [row.read(field, lambda text: cells.count(text[:-4])) for row in rows]
    return [row.read(field, cells.count) for row in rows]


def _hash_ids(row: Row) -> tuple[int, ...]:
    cell = row.cells.get("hashids")
    if isinstance(cell, list) and set(map(type, cell)) <= {int}:  # A trace has millions of these.
        return tuple(cell)
    ids = re.findall(r"[^\s\[\],;']+", "" if cell is None else str(cell))
    try:
        return tuple(int(re.sub(r"\.0+$", "", each)) for each in ids)
    except ValueError:
        raise ConfigError(
            f"{row.where}: hash_ids is {str(cell)[:40]!r}: expected whole numbers"
        ) from None


def _block_tokens(
    rows: Sequence[Row],
    prompts: Sequence[int],
    hash_ids: Sequence[tuple[int, ...]],
    warnings: list[str],
) -> int:
    """No trace states how many tokens an id stands for, but its lengths and numbers of ids do."""
    usual = _BAILIAN_BLOCK_TOKENS if rows[0].is_bailian else HASH_BLOCK_TOKENS
    hashed = [each for each in zip(rows, prompts, map(len, hash_ids), strict=True) if each[2]]

    def misfits(size: int) -> list[tuple[Row, int, int]]:
        # A prompt's last, partial block may have an id or not.
        return [each for each in hashed if abs(each[1] - size * each[2]) >= size]

    # If all rows have equally many ids, then too few of them may just name a shared beginning.
    counts_vary = len({count for _, _, count in hashed}) > 1
    others = (size for size in _BLOCK_SIZES if size < usual or counts_vary)
    size = min((usual, *others), key=lambda size: len(misfits(size)))
    if hashed and 2 * len(misfits(size)) >= len(hashed):
        size = usual
        for row, tokens, count in misfits(size):
            if size * count > tokens:
                raise ConfigError(
                    f"{row.where}: {count} hash_ids are too many for {tokens} tokens, and no other"
                    f" block size fits the trace. Give one id for each {size} tokens, or for"
                    " another power of two"
                )
    if size != usual:
        warnings.append(
            f"each of the trace's hash_ids is read as {size} tokens, not {usual}, since that fits"
            " its lengths"
        )
    if odd := misfits(size):
        row, tokens, count = odd[0]
        warnings.append(
            f"{row.where}: {count} hash_ids of {size} tokens each do not add up to {tokens} tokens."
            f" In {len(odd)} such requests, the ids are used as far as they and the prompt go"
        )
    return size


def _conversations(rows: Sequence[Row], times_s: Sequence[float]) -> list[str]:
    """Returns the `chat_id` that each request's conversation began with, if the trace has those."""
    chats = [str(row.cells.get("chatid", "")) if row.is_bailian else "" for row in rows]
    firsts: dict[str, str] = {}
    for index in sorted(range(len(rows)), key=times_s.__getitem__):
        if chat := chats[index]:
            firsts[chat] = firsts.get(str(rows[index].cells["parentchatid"]), chat)
    return [firsts.get(chat, "") for chat in chats]


def _numeric_times_s(rows: Sequence[Row], warnings: list[str]) -> list[float]:
    counts_ms = rows[0].is_mooncake and not rows[0].is_bailian
    values = (
        _mostly_whole_times(rows) if counts_ms else [r.read("time", cells.number) for r in rows]
    )
    first, last = min(values), max(values)
    if not (rows[0].is_mooncake or rows[0].is_burstgpt) and first >= 36526 and last < 73051:
        return [value * _DAY_S for value in values]  # Spreadsheets count 2000 to 2099 in days.
    for bound, units_per_s in _UNIX_UNITS:
        if first > bound:
            return [value / units_per_s for value in values]
    if counts_ms and first >= 1.5e9 and last < 2.2e9:  # These are the years 2017 to 2039.
        warnings.append("the trace's timestamps look like Unix times, so they are read as seconds")
        return values
    if last > first:
        _check_unit(rows, values, counts_ms, warnings)
    return [value / 1000 for value in values] if counts_ms else values


def _mostly_whole_times(rows: Sequence[Row]) -> list[float]:
    """In 2.125 the mark is for thousands, unless a cell like 4.5 or 1000.125 says otherwise."""
    texts = [row.text("time") for row in rows]
    decimal = re.compile(r"[.,](?=[0-9]{1,2}$)|(?<=[0-9]{4})[.,]|(?<=^0)[.,](?!0+$)")
    marks = {found[0] for text in texts if (found := decimal.search(text))}
    return [
        row.read("time", partial(cells.number, is_whole=marks.isdisjoint(text)))
        for row, text in zip(rows, texts, strict=True)
    ]


def _check_unit(
    rows: Sequence[Row], values: Sequence[float], counts_ms: bool, warnings: list[str]
) -> None:
    """Other tools write these fields in other units, which shows as a rate that few servers see."""
    unit, units_per_s = ("milliseconds", 1000) if counts_ms else ("seconds", 1)
    rate_per_s = units_per_s * (len(values) - 1) / (max(values) - min(values))
    reading = f"read as {unit}, the trace's times give {rate_per_s:.3g} requests a second"
    least_per_s, most_per_s = _USUAL_RATES_PER_S
    if rate_per_s < least_per_s:
        warnings.append(f"{reading}. If they count thousandths of that, use --time-scale 0.001")
    elif rate_per_s > most_per_s and counts_ms:
        for row, value in zip(rows, values, strict=True):
            if value % 1:
                raise row.refusal(
                    "time", f"it may count seconds, since {reading}. Write whole milliseconds"
                )
        warnings.append(f"{reading}. If they are seconds, use --time-scale 1000")


def _clock_times_s(rows: Sequence[Row]) -> list[float]:
    # Excel saves a precise time as mm:ss.0. That is a count of seconds within the hour.
    within_hour = [_MINUTES_AND_SECONDS.fullmatch(row.text("time")) for row in rows]
    if all(within_hour):
        times_s = [60 * int(each[1]) + cells.number(each[2]) for each in within_hour if each]
        return _unwrapped(times_s, period_s=3600)
    day_first = _is_day_first(rows)
    moments = [_moment(row, day_first) for row in rows]
    _check_seconds(rows, moments)
    times_s = [moment.timestamp() for moment in moments]
    undated = [moment.year == cells.NO_DATE.year for moment in moments]
    if all(undated) and len({moment.date() for moment in moments}) == 1:
        return _unwrapped(times_s, _DAY_S)
    if any(undated):
        raise rows[undated.index(True)].refusal("time", "expected a whole date, with its year")
    return times_s


def _moment(row: Row, day_first: bool) -> datetime.datetime:
    text = row.text("time")
    if ":" not in text or _MINUTES_AND_SECONDS.search(text):
        raise row.refusal("time", "expected a date with its time, such as 2023-11-16 18:15:46.68")
    # dateutil would read 2023-11-02 as the 11th of February, if told that the day comes first.
    day_first = day_first and bool(_DAY_AND_MONTH.match(text))
    return row.read("time", lambda _: cells.date_time(text, day_first))


def _is_day_first(rows: Sequence[Row]) -> bool:
    """One order holds for the whole file. A file that leaves it open is refused, if it matters."""
    dates: dict[tuple[int, int], Row] = {}
    for row in rows:
        if found := _DAY_AND_MONTH.match(row.text("time")):
            dates.setdefault((int(found[1]), int(found[2])), row)
    day_first = any(first > 12 for first, _ in dates)
    month_first = any(second > 12 for _, second in dates)
    if day_first == month_first and len(dates) > 1 and any(a != b for a, b in dates):
        raise list(dates.values())[1].refusal(
            "time", "it may have the day or the month first. Save the dates as year-month-day"
        )
    return day_first


def _check_seconds(rows: Sequence[Row], moments: Sequence[datetime.datetime]) -> None:
    """Requests that share a minute have no known arrival, if the file gives no seconds."""
    if len(set(moments)) < len(moments) and not any(
        re.search(":[0-9]{2}:", row.text("time")) for row in rows
    ):
        raise rows[0].refusal(
            "time", "the times have no seconds. Save the column as yyyy-mm-dd hh:mm:ss.000"
        )


def _unwrapped(times_s: Sequence[float], period_s: int) -> list[float]:
    """Takes each time of a clock that starts over as the one nearest to the row before."""

    def nearest(previous_s: float, at_s: float) -> float:
        return at_s + round((previous_s - at_s) / period_s) * period_s

    return list(itertools.accumulate(times_s, nearest))
