"""Parse the numbers, sizes and ids in annotation files, and describe the errors that malformed fields cause."""

import re
from typing import Any

Size = tuple[int, int]  # (width, height) in pixels

# The exceptions that a missing or mistyped field in a user's file causes.
PARSE_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)
_INTEGER_ID = re.compile(r"(\d{1,18})([.,]0)?")


class InvalidValueError(ValueError):
    """A value in a user's file is invalid. The message is a clause, to which the reader adds the location."""


def describe_parse_error(error: Exception) -> str:
    """Describe one of `PARSE_ERRORS` in terms of the user's file, as a clause without a period."""
    if isinstance(error, InvalidValueError):
        return str(error)
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    return "a value has an unexpected type or structure"


def parse_number(value: Any) -> float:
    """Parse a number with a decimal point or comma. Annotation tools write no thousands separators."""
    if value in (None, ""):
        raise InvalidValueError("a number is missing")
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except TypeError, ValueError:
        raise InvalidValueError(f"{str(value)[:40]!r} is not a number") from None


def parse_size(width: Any, height: Any) -> Size | None:
    """Return (width, height), or None if either is missing or not positive."""
    size = (round(parse_number(width or 0)), round(parse_number(height or 0)))
    return size if min(size) > 0 else None


def normalize_id(value: Any) -> str | None:
    """Return an id as text, or None if it is blank or NaN.

    38, 38.0, "38" and "038" are the same id, because files and spreadsheets convert between them.
    """
    if isinstance(value, int):
        return str(value)
    if value is None or value != value:
        return None
    text = str(value).strip()
    match = _INTEGER_ID.fullmatch(text)
    return str(int(match[1])) if match else text or None
