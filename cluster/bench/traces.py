"""Reads Mooncake's JSON lines and Azure's CSV, also after a spreadsheet has saved them."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from cluster.bench import cells
from cluster.bench.workloads import Request
from cluster.config.files import read_text
from cluster.config.values import BadValue
from engine.errors import ConfigError

MAX_FILE_MIB = 256
# Each field's names in the two formats.
_FIELDS = {
    "time": ("TIMESTAMP", "timestamp"),
    "prompt": ("ContextTokens", "input_length"),
    "output": ("GeneratedTokens", "output_length"),
}
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Row:
    where: str
    cells: dict[str, str]  # By their names in lower case, without punctuation.

    @property
    def is_mooncake(self) -> bool:
        return "inputlength" in self.cells

    def name(self, field: str) -> str:
        return _FIELDS[field][self.is_mooncake]

    def text(self, field: str) -> str:
        if text := self.cells.get(_key(self.name(field))):
            return text
        raise ConfigError(f"{self.where}: {self.name(field)} is missing")

    def read(self, field: str, reader: Callable[[str], _T]) -> _T:
        text = self.text(field)
        try:
            return reader(text)
        except BadValue as error:
            raise ConfigError(
                f"{self.where}: {self.name(field)} is {text[:40]!r}: expected {error}"
            ) from None


def read_trace(path: Path) -> tuple[list[Request], list[str]]:
    """The requests in order of arrival, and warnings."""
    text = read_text(path, MAX_FILE_MIB).replace("\ufeff", "").rstrip("\x1a")
    text = re.sub(r"(?m)^```\w*$", "", text)
    is_json = re.match(r'(\s*(#|//).*\n)*\s*"?[{\[]', text)
    rows = list(_json_rows(text, path) if is_json else _table_rows(text, path))
    if not rows:
        raise ConfigError(f"{path} holds no requests")
    prompts, outputs = _counts(rows, "prompt"), _counts(rows, "output")
    times_s, warnings = _times_s(rows), []
    if ":" in rows[0].text("time") and len(rows) > 1 and not any(t % 60 for t in times_s):
        times_s = _spread_over_minutes(times_s)
        warnings.append(f"{path.name} has no seconds, so each minute's arrivals are spread evenly")
    first_s = min(times_s)
    requests = [
        Request(round(at_s - first_s, 6), prompt, output, hash_ids=_hash_ids(row))
        for row, at_s, prompt, output in zip(rows, times_s, prompts, outputs, strict=True)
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
            fields = json.loads(line, parse_int=str, parse_float=_plain_float)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it nests too deeply")
            raise ConfigError(
                f"{where}: not valid JSON ({cause}). Expected one object a line"
            ) from None
        if not isinstance(fields, dict):
            raise ConfigError(f"{where}: expected one JSON object a line")
        found = {_key(k): "" if v is None else str(v).strip() for k, v in fields.items()}
        yield _Row(where, found if "contexttokens" in found else {"inputlength": ""} | found)


def _plain_float(text: str) -> str:
    """JSON's point is never a thousands separator. The exponent keeps it from reading as one."""
    return text if "e" in text.lower() else f"{text}e0"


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
    """Without the marks that make a spreadsheet keep a cell as text."""
    return unicodedata.normalize("NFKC", text).strip().removeprefix("=").strip("\"'\u200b").strip()


def _find_header(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the headings. Titles may come before it."""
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
    # When every cell ends so, the column was formatted with three decimals.
    if len(rows) > 1 and all(row.text(field).endswith((".000", ",000")) for row in rows):
        return [row.read(field, lambda text: cells.count(text[:-4])) for row in rows]
    return [row.read(field, cells.count) for row in rows]


def _hash_ids(row: _Row) -> tuple[int, ...]:
    text = row.cells.get("hashids", "")
    ids = re.findall(r"[^\s\[\],;']+", text)
    if not all(re.fullmatch(r"-?[0-9]{1,40}(\.0+e0)?", each) for each in ids):
        raise ConfigError(f"{row.where}: hash_ids is {text[:40]!r}: expected whole numbers")
    return tuple(int(each.partition(".")[0]) for each in ids)


def _times_s(rows: Sequence[_Row]) -> list[float]:
    if ":" in rows[0].text("time"):
        return _clock_times_s(rows)
    if rows[0].is_mooncake:
        return [row.read("time", lambda t: cells.number(t, whole=True)) / 1000 for row in rows]

    def read(text: str) -> float:
        try:
            return cells.number(text, whole=False)
        except BadValue:
            raise BadValue("a date with its time, or a number of seconds") from None

    values = [row.read("time", read) for row in rows]
    # A spreadsheet's own form of the years 2000 to 2099 counts days. Unix times may count ms.
    is_serial = all(36526 <= value < 73051 for value in values)
    unit_s = cells.DAY_S if is_serial else 0.001 if min(values) > 1e11 else 1
    return [value * unit_s for value in values]


def _clock_times_s(rows: Sequence[_Row]) -> list[float]:
    """Whether the day or the month comes first is decided for the whole file."""
    readings: list[list[float]] = []
    errors: list[tuple[int, ConfigError]] = []
    for day_first in (False, True):
        times_s: list[float] = []
        try:
            times_s.extend(_unwrapped(rows, day_first))
            readings.append(times_s)
        except ConfigError as error:
            errors.append((len(times_s), error))
    if not readings:
        raise max(errors, key=lambda each: each[0])[1]
    one, other = readings[0], readings[-1]
    for row, a, b in zip(rows, one, other, strict=True):
        if abs((a - one[0]) - (b - other[0])) > 1:
            raise ConfigError(
                f"{row.where}: {row.text('time')!r} may have the day or the month first."
                " Save the dates as year-month-day"
            )
    return one


def _unwrapped(rows: Sequence[_Row], day_first: bool) -> Iterator[float]:
    """A time with no date, or no hour, is taken as the one nearest to the row before."""
    previous_s = None
    for row in rows:
        at_s, period_s = row.read("time", lambda text: cells.moment(text, day_first))
        if period_s and previous_s is not None:
            at_s += round((previous_s - at_s) / period_s) * period_s
        yield (previous_s := at_s)


def _spread_over_minutes(times_s: Sequence[float]) -> list[float]:
    totals, spread = Counter(times_s), []
    seen = Counter[float]()
    for minute_s in times_s:
        spread.append(minute_s + 60 * seen[minute_s] / totals[minute_s])
        seen[minute_s] += 1
    return spread
