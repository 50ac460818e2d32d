"""Reads the numbers and the dates in a trace's cells. A cell is text, or a value from JSON."""

import datetime
import re
from typing import Annotated, Any

import dateutil.parser
import msgspec

from cluster.config.values import BadValue

# A time that has no date gets this one, which no trace holds.
NO_DATE = datetime.datetime(1896, 1, 1, tzinfo=datetime.UTC)

_Number = Annotated[float, msgspec.Meta(ge=0, lt=1e20)]
_Count = Annotated[float, msgspec.Meta(ge=0, lt=1e7, multiple_of=1)]


def number(cell: Any, is_whole: bool = False) -> float:
    try:
        return msgspec.convert(_without_separators(cell, is_whole), _Number)
    except ValueError:
        raise BadValue("a number, 0 or more") from None


def count(cell: Any) -> int:
    try:
        return int(msgspec.convert(_without_separators(cell, is_whole=True), _Count))
    except ValueError:
        raise BadValue("a whole number of tokens, below ten million") from None


def _without_separators(cell: Any, is_whole: bool) -> Any:
    """In a column of whole numbers, 1,313 and 1.313 are thousands. Elsewhere they are fractions."""
    if not isinstance(cell, str):
        return cell
    text = re.sub(r"(?<=[0-9])[\s'\u2019](?=[0-9]{3})", "", cell.removeprefix("+"))
    grouped = re.fullmatch(r"([1-9][0-9]{0,2}([.,])(?:[0-9]{2,3}\2)*[0-9]{3})([.,][0-9]+)?", text)
    if grouped and (is_whole or grouped[3] or text.count(grouped[2]) > 1):
        text = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    return float(text.replace(",", "."))


class _DateWords(dateutil.parser.parserinfo):
    # As words to skip, "gmt" and "utc" do not reverse the offset after them, as they do in POSIX.
    JUMP = [*dateutil.parser.parserinfo.JUMP, "gmt", "utc", "_", "年", "月", "日"]  # noqa: RUF012

    def month(self, name: str) -> int | None:
        return super().month(name[:3])  # Many languages begin a month's name as English does.


_DATE_WORDS = _DateWords()


def date_time(text: str, day_first: bool) -> datetime.datetime:
    """A time that names no zone is taken as UTC, so that the reader's own zone never matters."""
    try:
        moment = dateutil.parser.parse(
            text.lower(), _DATE_WORDS, default=NO_DATE, dayfirst=day_first
        )
        moment.utcoffset()  # It raises for an offset of a day or more.
        return moment
    except (ValueError, ArithmeticError):
        raise BadValue(
            "a date that exists, with its time, such as 2023-11-16 18:15:46.68"
        ) from None
