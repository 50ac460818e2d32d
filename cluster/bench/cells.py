"""Numbers and times, as spreadsheets and locales write them. Readers take a cell's text."""

import datetime
import re

from cluster.config.values import BadValue

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = re.compile(
    r"(?<![0-9:])(?P<first>[0-9]{1,2}):(?P<second>[0-5][0-9])(?::(?P<third>[0-5][0-9]))?"
    r"(?:[.,](?P<fraction>[0-9]+))? *(?:(?P<half>[ap])\.?m\.?)?"
    r" *(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>[0-9]{2}):?(?P<minutes>[0-9]{2})?)?$"
)
_EPOCH = datetime.date(1970, 1, 1)
DAY_S = 86400


def number(text: str, whole: bool) -> float:
    """In a column of whole numbers 1,313 and 1.313 are thousands, and elsewhere fractions."""
    text = re.sub(r"(?<=[0-9])[\s'\u2019_](?=[0-9]{3})", "", text.removeprefix("+"))
    grouped = re.fullmatch(r"([1-9][0-9]{0,2}([.,])(?:[0-9]{2,3}\2)*[0-9]{3})([.,][0-9]+)?", text)
    if grouped and (whole or grouped[3] or text.count(grouped[2]) > 1):
        text = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    if not re.fullmatch(r"([0-9]{1,20}([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?", text):
        raise BadValue("a number, 0 or more")
    return float(text.replace(",", "."))


def count(text: str) -> int:
    if text.isascii() and text.isdigit() and len(text) < 8:
        return int(text)
    try:
        value = number(text, whole=True)
    except BadValue:
        value = -1.0
    if not value.is_integer() or not 0 <= value < 1e7:
        raise BadValue("a whole number of tokens, below ten million")
    return int(value)


def moment(text: str, day_first: bool) -> tuple[float, int | None]:
    """Seconds, and the period after which they start again if the cell has no date."""
    clock = _CLOCK.search(text.lower())
    if not clock:
        raise BadValue("a date with its time, such as 2023-11-16 18:15:46.68")
    date, fraction = text[: clock.start()].lower().strip(), float(f"0.{clock['fraction'] or 0}")
    first, second = int(clock["first"]), int(clock["second"])
    if clock["fraction"] and not clock["third"] and not date:
        return first * 60 + second + fraction, 3600  # Excel shows precise times as mm:ss.0.
    if first > (12 if clock["half"] else 23):
        raise BadValue("a time of day")
    hour = first % 12 + 12 * (clock["half"] == "p") if clock["half"] else first
    seconds = hour * 3600 + second * 60 + int(clock["third"] or 0) + fraction
    if clock["sign"]:
        offset_s = int(clock["hours"]) * 3600 + int(clock["minutes"] or 0) * 60
        seconds -= offset_s if clock["sign"] == "+" else -offset_s
    return (_days(date, day_first) * DAY_S + seconds, None) if date else (seconds, DAY_S)


def _days(text: str, day_first: bool) -> int:
    parts = re.findall("[0-9]+", text)
    named = [word[:3] for word in re.findall("[a-z]+", text) if word[:3] in _MONTHS]
    if named:
        parts.insert(1, str(_MONTHS.index(named[0]) + 1))
    try:
        if parts and len(parts[0]) == 4:
            year, month, day = map(int, parts)
        elif day_first or named:
            day, month, year = map(int, parts)
        else:
            month, day, year = map(int, parts)
        return (datetime.date(year + 2000 * (year < 100), month, day) - _EPOCH).days
    except (ValueError, OverflowError):
        raise BadValue("a date that exists, such as 2023-11-16") from None
