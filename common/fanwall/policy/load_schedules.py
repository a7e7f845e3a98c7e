"""The schedules section."""

import re
from datetime import tzinfo
from functools import partial
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from fanwall.policy import schema, values
from fanwall.policy.document import Node
from fanwall.policy.model import MINUTES_A_DAY, Schedule
from fanwall.policy.problems import Invalid, quote
from fanwall.policy.ranges import Range, merge
from fanwall.policy.reader import Reader

MAX_SCHEDULES = 256

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MINUTES_A_WEEK = 7 * MINUTES_A_DAY
_TIME = r"([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])"


def read_schedules(reader: Reader, section: Node | None) -> dict[str, Schedule]:
    schedules = {}
    for name, node in reader.named(section, "schedules", MAX_SCHEDULES).items():
        fields = reader.fields(node, f"schedule {quote(name)}", schema.SCHEDULE)
        if not node.value:
            fields.report("", f"schedule {quote(name)} needs days, hours, start or end")
        days = {day for span in fields.each("days", _days) for day in span} or set(range(7))
        hours = merge(fields.each("hours", _hours)) or ((0, MINUTES_A_DAY - 1),)
        timezone = fields.get("timezone", _timezone)
        start = fields.get("start", partial(values.moment, timezone=timezone))
        end = fields.get("end", partial(values.moment, timezone=timezone, is_end=True))
        if start is not None and end is not None and end <= start:
            fields.report("end", f"schedule {quote(name)} ends before it starts")
        minutes = merge(run for day in days for span in hours for run in _in_week(day, span))
        schedules[name] = Schedule(name, minutes, timezone, start, end)
    return schedules


def _in_week(day: int, span: Range) -> list[Range]:
    first, last = (day * MINUTES_A_DAY + minute for minute in span)
    if last < _MINUTES_A_WEEK:
        return [(first, last)]
    return [(first, _MINUTES_A_WEEK - 1), (0, last - _MINUTES_A_WEEK)]


def _day(text: str) -> int:
    text = text.strip().lower()
    for number, name in enumerate(_DAYS):
        if len(text) >= 3 and name.startswith(text):
            return number
    raise Invalid(f"{quote(text)} is not a day; write mon, tue, ... or a range like mon-fri")


def _days(text: str) -> list[int]:
    start, dash, end = text.partition("-")
    first = _day(start)
    length = (_day(end) - first) % 7 + 1 if dash else 1
    return [(first + offset) % 7 for offset in range(length)]


def _hours(text: str) -> Range:
    """Minutes from midnight. A span that ends before it starts runs into the next day."""
    match = re.fullmatch(f"{_TIME} *- *{_TIME}", text)
    if not match:
        raise Invalid(f"{quote(text)} is not a span of the day; write it like 08:00-18:00")
    start = (int(match[1]) * 60 + int(match[2])) % MINUTES_A_DAY
    end = int(match[3]) * 60 + int(match[4])
    if start == end:
        raise Invalid(f"{quote(text)} ends as it starts; write 00:00-24:00 for the whole day")
    return start, (end if end > start else end + MINUTES_A_DAY) - 1


def _timezone(text: str) -> tzinfo:
    try:
        return ZoneInfo(text)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise Invalid(f"unknown timezone {quote(text)}; use UTC or like Europe/Berlin") from None
