"""Reads the times in a log, and says where a date such as 01/02/2026 has two readings."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from dateutil import parser

_DAY_AND_MONTH = re.compile(r"(?<![\d:/.-])(\d\d?)[/.-](\d\d?)(?![\d:])")
_MISSING_FIELDS = datetime(2000, 1, 1)  # stands in for today, so that no result depends on the day


def date_readings(text: str) -> dict[str, float]:
    """Return a date's seconds since 1970 if the "month" comes first, and if the "day" does.

    13/01/2026 has only one of the two, and what is no date has neither. No zone means UTC.
    """
    with suppress(ValueError, OverflowError):
        return dict.fromkeys(("month", "day"), _seconds(datetime.fromisoformat(text)))
    numbers = _DAY_AND_MONTH.search(text)
    readings = {}
    for first, month_group in (("month", 1), ("day", 2)):
        if numbers and int(numbers[month_group]) > 12:
            continue
        with suppress(ValueError, ArithmeticError):
            is_day_first = bool(numbers) and first == "day"
            date = parser.parse(text, default=_MISSING_FIELDS, dayfirst=is_day_first)
            readings[first] = _seconds(date)
    return readings


def _seconds(date: datetime) -> float:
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
