"""Reads a trace's rows from JSON or CSV, also as a spreadsheet or an editor has saved them."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from cluster.config.values import BadValue
from engine.errors import ConfigError

# Each field has a name in Azure's format, in Mooncake's and in BurstGPT's.
_FIELDS = {
    "time": ("TIMESTAMP", "timestamp", "Timestamp"),
    "prompt": ("ContextTokens", "input_length", "Request tokens"),
    "output": ("GeneratedTokens", "output_length", "Response tokens"),
}
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,;\[\]]+|(?:#|//).*)*+")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, Any]  # The keys are in lower case, without punctuation.

    @property
    def is_mooncake(self) -> bool:
        return "inputlength" in self.cells

    @property
    def is_bailian(self) -> bool:
        """Bailian's traces have Mooncake's fields and a few more, but other units."""
        return self.is_mooncake and "parentchatid" in self.cells

    @property
    def is_burstgpt(self) -> bool:
        return "requesttokens" in self.cells

    def name(self, field: str) -> str:
        azure, mooncake, burstgpt = _FIELDS[field]
        return mooncake if self.is_mooncake else burstgpt if self.is_burstgpt else azure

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


def read_rows(text: str, path: Path, is_whole: bool) -> list[Row]:
    """A text that is only the start of its file may end within a row, which is left out."""
    text = re.sub(r"(?m)^```\w*$", "", text.replace("\ufeff", ""))
    if re.match(r'(\s*(#|//).*\n)*\s*"?[{\[]', text):
        return list(_json_rows(text, path, is_whole))
    return list(_table_rows(text if is_whole else text.rpartition("\n")[0], path))


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _json_rows(text: str, path: Path, is_whole: bool) -> Iterator[Row]:
    """The objects may stand one on each line, or in an array with any layout."""
    # A spreadsheet takes each line for one cell, and quotes it.
    text = re.sub(r'(?m)^[ \t]*"(\{.*)"[,; \t]*$', lambda cell: cell[1].replace('""', '"'), text)
    decoder, at, number, counted = json.JSONDecoder(), 0, 1, 0
    while (gap := _BETWEEN_OBJECTS.match(text, at)) and (at := gap.end()) < len(text):
        number, counted = number + text.count("\n", counted, at), at
        where = f"{path}, line {number}"
        try:
            fields, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it nests too deeply")
            is_at_end = "Unterminated" in cause or getattr(error, "pos", 0) > len(text) - 16
            if is_at_end and not is_whole:
                return
            raise ConfigError(
                f"{where}: not valid JSON ({cause}). Expected one object a line"
            ) from None
        if not isinstance(fields, dict):
            raise ConfigError(f"{where}: expected one JSON object a line, or an array of them")
        found = {_key(name): value for name, value in fields.items()}
        is_named = not found.keys().isdisjoint(("contexttokens", "requesttokens"))
        yield Row(where, found if is_named else {"inputlength": ""} | found)


def _table_rows(text: str, path: Path) -> Iterator[Row]:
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
        # A spreadsheet's error, such as #DIV/0! or #N/A, begins like a comment.
        if not any(row) or re.match(r"#(?![A-Z/0]+[!?]$|N/A$)", row[0]):
            continue
        if list(map(_key, row)) == header:
            continue
        if any(row[len(header) :]):
            raise ConfigError(
                f"{where}: {len(row)} cells under {len(header)} headings."
                f" Quote any cell that holds {delimiter!r}"
            )
        yield Row(where, dict(itertools.zip_longest(header, row[: len(header)], fillvalue="")))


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
        " GeneratedTokens (or BurstGPT's), nor JSON with timestamp, input_length and output_length"
        " (or ShareGPT's conversations)"
    )
