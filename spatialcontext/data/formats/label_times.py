"""Parse the columns of a label table that give a time or an interval in a video."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from spatialcontext.data.formats.field_values import InvalidValueError, normalize_id, parse_number
from spatialcontext.data.formats.spreadsheets import Row

_FRAMES = "frames"
_UNSTATED = "unstated"
_UNIT_SECONDS = {"hours": 3600, "minutes": 60, "seconds": 1, "milliseconds": 0.001}
_COLUMN_NAME = re.compile(
    r"(?P<prefix>timestamp|timecode|time|frame|t)??"
    r"(?:(?P<start>start|initial|begin|first|from|onset)|(?P<end>end|final|stop|last|to|offset)|(?P<duration>duration))?"
    r"(?P<suffix>timestamp|time)?(?:in)?"
    r"(?:(?P<hours>hours?|h)|(?P<minutes>minutes?|min)|(?P<seconds>seconds?|secs?|s|(?:hh?)?mmss)"
    r"|(?P<milliseconds>milliseconds?|msec|ms)|(?P<frames>frames?(?:number|index|idx|id)?))?"
)
_NUMBER = r"\d{1,12}(?:[.,]\d+)?"
# A spreadsheet may add its epoch, or AM or PM, to a time.
_CLOCK_TIME = re.compile(
    r"(?:(?:1899|1900|1904)-\d\d-\d\d[ T])?(?:(\d{1,3}):)?(\d{1,4}):([0-5]?\d(?:[.,]\d+)?)\s*([AP]M)?", re.I
)
_TIME_WITH_UNITS = re.compile(
    rf"(?:({_NUMBER})\s*h\s*)?(?:({_NUMBER})\s*m(?:in)?\s*)?(?:({_NUMBER})\s*s(?:ec)?)?", re.I
)

type UnitByColumn = dict[str, str]


class Interval(NamedTuple):
    """A part of a video, in seconds or in frame numbers. `start` equals `end` for a single time."""

    start: float
    end: float
    is_in_frames: bool = False


class TimeColumns(NamedTuple):
    """The columns of each quantity. Several of them are parts of one value, such as minutes and seconds."""

    start: UnitByColumn
    end: UnitByColumn
    duration: UnitByColumn
    names: list[str]  # Of all columns that are named like a time, including unused ones.


def _select_columns(units: UnitByColumn) -> UnitByColumn:
    """Prefer frame numbers, then minutes with their other parts, and then the first column."""
    if frame_columns := [column for column, unit in units.items() if unit == _FRAMES]:
        return {frame_columns[0]: _FRAMES}
    if "minutes" in units.values():
        return {column: unit for column, unit in units.items() if unit in _UNIT_SECONDS}
    return dict(list(units.items())[:1])


def find_time_columns(columns: Iterable[str]) -> TimeColumns | None:
    """Return those of the normalized `columns` that give an interval or else a time, or None if there are none."""
    units: dict[str, UnitByColumn] = {"start": {}, "end": {}, "duration": {}, "instant": {}}
    for column in columns:
        if not (match := _COLUMN_NAME.fullmatch(column)):
            continue
        role = next((role for role in ("start", "end", "duration") if match[role]), "instant")
        default_unit = "seconds" if match["prefix"] or match["suffix"] else _UNSTATED
        unit = next((unit for unit in (*_UNIT_SECONDS, _FRAMES) if match[unit]), default_unit)
        unit = _FRAMES if match["prefix"] == "frame" and (role != "instant" or column == "frame") else unit
        if role != "instant" or (len(column) > 2 and unit in _UNIT_SECONDS):
            units[role][column] = unit
    names = [column for role_units in units.values() for column in role_units]
    start, end, duration, instant = map(_select_columns, units.values())
    if start and (end or duration):
        return TimeColumns(start, end, {} if end else duration, names)
    return TimeColumns(instant, {}, {}, names) if instant else None


def _parse_seconds(cell: str, column: str, unit: str) -> float:
    if match := _CLOCK_TIME.fullmatch(cell):
        hours = int(match[1] or 0)
        if match[4]:
            hours = hours % 12 + 12 * (match[4].upper() == "PM")
        return 3600 * hours + 60 * int(match[2]) + parse_number(match[3])
    if cell and (match := _TIME_WITH_UNITS.fullmatch(cell)):
        return sum(parse_number(part or 0) * 60 ** (2 - index) for index, part in enumerate(match.groups()))
    if not re.fullmatch(_NUMBER, cell):
        raise InvalidValueError(f"{column} is {cell[:40]!r}. Write a time as seconds, MM:SS or HH:MM:SS")
    if unit == _UNSTATED:
        raise InvalidValueError(
            f"{column} is {cell}, which may be seconds or a frame number. Name the column {column}_seconds or "
            f"{column}_frame"
        )
    return parse_number(cell) * _UNIT_SECONDS[unit]


def _parse_quantity(row: Row, units: UnitByColumn) -> float:
    """Return the frame number, or the sum of the parts in seconds."""
    first_column = next(iter(units))
    if units[first_column] == _FRAMES:
        frame_id = normalize_id(row[first_column]) or ""
        if not re.fullmatch(r"\d{1,12}", frame_id):
            raise InvalidValueError(f"{first_column} is {row[first_column][:40]!r}. Write a frame number")
        return int(frame_id)
    parts = {unit: _parse_seconds(row[column], column, unit) for column, unit in units.items()}
    if len(parts) > 1 and (parts["minutes"] % 60 or parts.get("seconds", 0) >= 60):
        raise InvalidValueError(f"{' and '.join(units)} are not whole minutes and the remaining seconds. Keep one")
    return sum(parts.values())


def parse_interval(row: Row, columns: TimeColumns) -> Interval:
    """Return the time or interval in `row`. The message of an `InvalidValueError` includes the remedy."""
    start = end = _parse_quantity(row, columns.start)
    is_in_frames = _FRAMES in columns.start.values()
    if other_units := columns.end or columns.duration:
        if is_in_frames != (_FRAMES in other_units.values()):
            raise InvalidValueError("the interval mixes frame numbers and times. Use one unit")
        value = _parse_quantity(row, other_units)
        end = value if columns.end else start + value - is_in_frames
    if end < start:
        raise InvalidValueError("the interval ends before it starts. Correct it")
    return Interval(start, end, is_in_frames)
