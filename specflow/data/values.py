"""Checks, cleans and unpacks the values in a raw row, so that they are safe to store as JSON."""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from dateutil import parser

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 64
TOO_LONG = f"the row has more than {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"

# Not strict, so that a raw tab or line break inside a string is kept.
JSON_DECODER = json.JSONDecoder(strict=False)

_MAX_LITERAL_CHARACTERS = 1_000_000  # Python's parser takes far more memory than JSON's
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as the "surrogateescape" handler leaves it
_DAY_AND_MONTH = re.compile(r"(?<![\d:/.-])(\d\d?)[/.-](\d\d?)(?![\d:])")
_MISSING_FIELDS = datetime(2000, 1, 1)  # stands in for today, so that no result depends on the day


class RowError(Exception):
    """One row cannot be used, for the reason in the message. The other rows are not affected."""


class KnownFormError(RowError):
    """A row cannot be used, although its file is of a known form."""


class UnknownFormError(RowError):
    """A row fits no form. If no row of its file does, the file is refused."""


@dataclass
class Assembled:
    """A row that a reader has put together, as the fields of `data.columns`, and from what."""

    fields: dict[str, Any]
    form: str  # see `Chat.form`


# Each row's origin, such as "chats.jsonl:12", and its parsed value, an Assembled or a RowError.
RawRows = Iterator[tuple[str, Any]]


def to_json_data(value: Any) -> Any:
    """Convert a value to strict JSON data whose strings encode as UTF-8.

    Raises a `RowError` if it is longer or more deeply nested than a row may be.
    """
    characters_left = MAX_CHARACTERS

    def convert(item: Any, depth: int) -> Any:
        nonlocal characters_left
        characters_left -= len(item) if isinstance(item, str | bytes) else 1
        if characters_left < 0:
            raise RowError(TOO_LONG)
        if isinstance(item, str):
            return item if item.isascii() else _without_surrogates(item)
        if depth > MAX_DEPTH:
            raise RowError(TOO_DEEP)
        if isinstance(item, dict):
            return {
                convert(str(key), depth): convert(child, depth + 1) for key, child in item.items()
            }
        if isinstance(item, list | tuple):
            return [convert(child, depth + 1) for child in item]
        return _json_scalar(item)

    return convert(value, depth=0)


def _without_surrogates(text: str) -> str:
    if not _SURROGATE.search(text):
        return text
    if _UNDECODED_BYTE.search(text):
        raise RowError("the row has bytes that are not UTF-8; see data.encoding")
    # The trip through UTF-16 joins surrogate pairs, and turns half a pair into U+FFFD.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _json_scalar(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def parse_json(text: str) -> Any:
    """Parse JSON, and raise a `RowError` for anything that is wrong with it."""
    try:
        return JSON_DECODER.decode(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise RowError(f"not valid JSON: {error.msg} (character {error.pos + 1})") from None
    except ValueError:
        raise RowError("not valid JSON: a number has too many digits") from None


def parse_if_text(value: Any, label: str) -> Any:
    """Parse a list or an object that is kept as a string, as tables and many data sets do.

    Here and below, `label` names the value in error messages.
    """
    if not isinstance(value, str):
        return value
    if is_blank(value):
        return None
    try:
        return to_json_data(parse_json(value))
    except RowError as error:
        json_error = RowError(f"{label}: {error}")
    # pandas writes nested cells as Python literals. The trip through JSON refuses sets.
    if len(value) <= _MAX_LITERAL_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            literal = ast.literal_eval(value.strip())
            return to_json_data(json.loads(json.dumps(literal)))
    raise json_error


def as_object(value: Any, label: str) -> dict[str, Any]:
    """Return an object's fields under their lower-case names, without those that are null."""
    value = parse_if_text(value, label)
    if not isinstance(value, dict):
        raise RowError(f"{label} must be an object, not {value!r:.40}")
    return {key.strip().lower(): child for key, child in value.items() if child is not None}


def as_list(value: Any, label: str) -> list[Any]:
    """Return a list as it is, a lone object as a list of one, and nothing as an empty list."""
    value = parse_if_text(value, label)
    if value is None or value == {}:
        return []
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise RowError(f"{label} must be a list, not {value!r:.40}")
    return value


def as_text(value: Any) -> str:
    """Return a string as it is, None as an empty string, and anything else as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def first_filled(fields: dict[str, Any], *names: str) -> Any:
    """Return the first of the named fields that is not blank, or None."""
    return next((fields[name] for name in names if not is_blank(fields.get(name))), None)


def date_readings(text: str) -> dict[str, float]:
    """Return a date's seconds since 1970 if the "month" comes first, and if the "day" does.

    13/01/2026 has only one of the two, and what is no date has neither.
    """
    with suppress(ValueError, OverflowError):
        return dict.fromkeys(("month", "day"), utc_seconds(datetime.fromisoformat(text)))
    numbers = _DAY_AND_MONTH.search(text)
    readings = {}
    for first, month_group in (("month", 1), ("day", 2)):
        if numbers and int(numbers[month_group]) > 12:
            continue
        with suppress(ValueError, ArithmeticError):
            is_day_first = bool(numbers) and first == "day"
            date = parser.parse(text, default=_MISSING_FIELDS, dayfirst=is_day_first)
            readings[first] = utc_seconds(date)
    return readings


def utc_seconds(date: datetime) -> float:
    """Return the seconds since 1970. No zone means UTC."""
    return (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()


def as_number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text) if math.isfinite(float(text)) else None
    return None


def possible_times(value: Any) -> set[float]:
    """Return a request's time in seconds since 1970: none, one, or two if it is ambiguous."""
    text = "" if value is None else str(value).strip()
    seconds = as_number(text)
    if seconds is None:
        times = set(date_readings(text).values()) if text else set()
    else:
        while seconds > 1e11:  # it counts milli-, micro- or nanoseconds
            seconds /= 1000
        times = {seconds}
    return {time for time in times if time > 1e9}  # less is a duration, or a date without a year
