"""Reads Mooncake's and Bailian's JSON lines and Azure's CSV, also as a spreadsheet saves them."""

import csv
import datetime
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from cluster.bench import cells
from cluster.bench.workloads import HASH_BLOCK_TOKENS, Request
from cluster.config.files import read_text
from cluster.config.values import BadValue
from engine.errors import ConfigError

MAX_FILE_MIB = 256
# Each field has one name in Azure's format, and one in Mooncake's.
_FIELDS = {
    "time": ("TIMESTAMP", "timestamp"),
    "prompt": ("ContextTokens", "input_length"),
    "output": ("GeneratedTokens", "output_length"),
}
_DAY_S = 86400
_BAILIAN_BLOCK_TOKENS = 16
_BLOCK_SIZES = tuple(2**power for power in range(12, -1, -1))
# A Unix time above each bound counts so many units to a second.
_UNIX_UNITS = ((1e17, 10**9), (1e14, 10**6), (1e11, 1000))
_USUAL_RATES_PER_S = 0.01, 100
_MINUTES_AND_SECONDS = re.compile(r"(?<![0-9:])([0-9]{1,2}):([0-5][0-9][.,][0-9]+)")
_DAY_AND_MONTH = re.compile(r"[^0-9]*([0-9]{1,2})[./ -]+([0-9]{1,2})[./ -]+[0-9]")
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Row:
    where: str
    cells: dict[str, Any]  # The keys are in lower case, without punctuation.

    @property
    def is_mooncake(self) -> bool:
        return "inputlength" in self.cells

    @property
    def is_bailian(self) -> bool:
        """Bailian's traces have Mooncake's fields and a few more, but other units."""
        return self.is_mooncake and "parentchatid" in self.cells

    def name(self, field: str) -> str:
        azure, mooncake = _FIELDS[field]
        return mooncake if self.is_mooncake else azure

    def cell(self, field: str) -> Any:
        if (cell := self.cells.get(_key(self.name(field)))) in (None, ""):
            raise ConfigError(f"{self.where}: {self.name(field)} is missing")
        return cell.strip() if isinstance(cell, str) else cell

    def text(self, field: str) -> str:
        return str(self.cell(field))

    def read(self, field: str, reader: Callable[[Any], _T]) -> _T:
        try:
            return reader(self.cell(field))
        except BadValue as error:
            raise self.refusal(field, f"expected {error}") from None

    def refusal(self, field: str, reason: str) -> ConfigError:
        return ConfigError(
            f"{self.where}: {self.name(field)} is {self.text(field)[:40]!r}: {reason}"
        )


def read_trace(path: Path) -> tuple[list[Request], list[str]]:
    """Returns the requests in order of arrival, and warnings."""
    text = read_text(path, MAX_FILE_MIB).replace("\ufeff", "")
    text = re.sub(r"(?m)^```\w*$", "", text)
    is_json = re.match(r'(\s*(#|//).*\n)*\s*"?[{\[]', text)
    rows = list(_json_rows(text, path) if is_json else _table_rows(text, path))
    if not rows:
        raise ConfigError(f"{path} holds no requests")
    prompts, outputs = _counts(rows, "prompt"), _counts(rows, "output")
    has_clock = ":" in rows[0].text("time")
    warnings: list[str] = []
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
    return sorted(requests, key=lambda request: request.arrival_s), warnings


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _json_rows(text: str, path: Path) -> Iterator[_Row]:
    for number, line in enumerate(text.split("\n"), 1):
        where, line = f"{path}, line {number}", line.strip().strip(",;").strip()
        if line in ("", "[", "]") or line.startswith(("#", "//")):
            continue
        if line.startswith('"{'):  # A spreadsheet took the line for one cell.
            line = line[1:-1].replace('""', '"')
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it nests too deeply")
            raise ConfigError(
                f"{where}: not valid JSON ({cause}). Expected one object a line"
            ) from None
        if not isinstance(fields, dict):
            raise ConfigError(f"{where}: expected one JSON object a line")
        found = {_key(name): value for name, value in fields.items()}
        yield _Row(where, found if "contexttokens" in found else {"inputlength": ""} | found)


def _table_rows(text: str, path: Path) -> Iterator[_Row]:
    lines = text.split("\n")
    skipped, delimiter, header = _find_header(lines, path)
    body = io.StringIO("\n".join(lines[skipped:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            row = [_cell(cell) for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ConfigError(f"{where}: {error}. Check the quotes") from None
        if not any(row) or row[0].startswith("#") or list(map(_key, row)) == header:
            continue
        if any(row[len(header) :]):
            raise ConfigError(
                f"{where}: {len(row)} cells under {len(header)} headings."
                f" Quote any cell that holds {delimiter!r}"
            )
        yield _Row(where, dict(itertools.zip_longest(header, row[: len(header)], fillvalue="")))


def _cell(text: str) -> str:
    """Removes the marks that make a spreadsheet keep a cell as text."""
    return unicodedata.normalize("NFKC", text).strip().removeprefix("=").strip("\"'\u200b").strip()


def _find_header(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """Returns the header's line number, its delimiter and its headings. Titles may precede it."""
    formats = [set(map(_key, names)) for names in zip(*_FIELDS.values(), strict=True)]
    for (number, line), delimiter in itertools.product(enumerate(lines[:50], 1), ",;\t|"):
        header = [_key(cell) for cell in line.split(delimiter)]
        for names in filter(set(header).issuperset, formats):
            if any(header.count(name) > 1 for name in names):
                raise ConfigError(f"{path}, line {number}: a heading appears twice")
            while not header[-1]:
                header.pop()
            return number, delimiter, header
    raise ConfigError(
        f"{path} is neither a CSV file with the headings TIMESTAMP, ContextTokens and"
        " GeneratedTokens, nor JSON lines with timestamp, input_length and output_length"
    )


def _counts(rows: Sequence[_Row], field: str) -> list[int]:
    # If every cell ends in .000, those are three decimals and not a thousands separator.
    if len(rows) > 1 and all(row.text(field).endswith((".000", ",000")) for row in rows):
        return [row.read(field, lambda text: cells.count(text[:-4])) for row in rows]
    return [row.read(field, cells.count) for row in rows]


def _hash_ids(row: _Row) -> tuple[int, ...]:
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
    rows: Sequence[_Row],
    prompts: Sequence[int],
    hash_ids: Sequence[tuple[int, ...]],
    warnings: list[str],
) -> int:
    """No trace states how many tokens an id stands for, but its lengths and numbers of ids do."""
    usual = _BAILIAN_BLOCK_TOKENS if rows[0].is_bailian else HASH_BLOCK_TOKENS
    hashed = [each for each in zip(rows, prompts, map(len, hash_ids), strict=True) if each[2]]

    def misfits(size: int) -> list[tuple[_Row, int, int]]:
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


def _conversations(rows: Sequence[_Row], times_s: Sequence[float]) -> list[str]:
    """Returns the `chat_id` that each request's conversation began with, if the trace has those."""
    chats = [str(row.cells.get("chatid", "")) if row.is_bailian else "" for row in rows]
    firsts: dict[str, str] = {}
    for index in sorted(range(len(rows)), key=times_s.__getitem__):
        if chat := chats[index]:
            firsts[chat] = firsts.get(str(rows[index].cells["parentchatid"]), chat)
    return [firsts.get(chat, "") for chat in chats]


def _numeric_times_s(rows: Sequence[_Row], warnings: list[str]) -> list[float]:
    counts_ms = rows[0].is_mooncake and not rows[0].is_bailian
    values = (
        _mostly_whole_times(rows) if counts_ms else [r.read("time", cells.number) for r in rows]
    )
    first, last = min(values), max(values)
    if not rows[0].is_mooncake and first >= 36526 and last < 73051:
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


def _mostly_whole_times(rows: Sequence[_Row]) -> list[float]:
    """In 2.125 the mark sets off thousands, unless a cell such as 4.5 uses it for decimals."""
    texts = [row.text("time") for row in rows]
    marks = {found[1] for text in texts if (found := re.search(r"([.,])[0-9]{1,2}$", text))}
    return [
        row.read("time", partial(cells.number, is_whole=marks.isdisjoint(text)))
        for row, text in zip(rows, texts, strict=True)
    ]


def _check_unit(
    rows: Sequence[_Row], values: Sequence[float], counts_ms: bool, warnings: list[str]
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


def _clock_times_s(rows: Sequence[_Row]) -> list[float]:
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


def _moment(row: _Row, day_first: bool) -> datetime.datetime:
    text = row.text("time")
    if ":" not in text or _MINUTES_AND_SECONDS.search(text):
        raise row.refusal("time", "expected a date with its time, such as 2023-11-16 18:15:46.68")
    # dateutil would read 2023-11-02 as the 11th of February, if told that the day comes first.
    day_first = day_first and bool(_DAY_AND_MONTH.match(text))
    return row.read("time", lambda _: cells.date_time(text, day_first))


def _is_day_first(rows: Sequence[_Row]) -> bool:
    """One order holds for the whole file. A file that leaves it open is refused, if it matters."""
    dates: dict[tuple[int, int], _Row] = {}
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


def _check_seconds(rows: Sequence[_Row], moments: Sequence[datetime.datetime]) -> None:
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
