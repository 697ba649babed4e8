"""Parse the value of a frame label: a word for yes or no, or a fraction of the raters."""

import re
import unicodedata
from functools import lru_cache

from spatialcontext.data.dataset import normalize_name

# Without case, accents and punctuation.
_POSITIVE_VALUES = (
    "yes", "y", "true", "present", "presente", "achieved", "positive", "ja", "wahr", "oui", "vrai", "si", "sim", "vero",
    "verdadero", "verdadeiro", "tak", "evet", "да", "是", "はい", "✓", "✔", "✅",
)  # fmt: skip
_NEGATIVE_VALUES = (
    "no", "n", "false", "absent", "absente", "assente", "ausente", "notachieved", "negative", "nein", "falsch", "non",
    "faux", "nao", "falso", "nee", "nej", "nei", "nie", "hayir", "нет", "否", "いいえ", "✗", "✘", "❌",
)  # fmt: skip
_UNKNOWN_VALUES = ("", "?", "-", "na", "nan", "null", "unknown", "unsure", "unclear")


@lru_cache(1024)
def _normalize_cell(cell: str) -> str:
    decomposed = unicodedata.normalize("NFKD", cell.upper())  # Uppercase unifies Turkish's dotted and dotless i.
    unaccented = "".join(character for character in decomposed if unicodedata.category(character) != "Mn")
    return normalize_name(unaccented) or unaccented  # A symbol has no letters or digits.


def is_unknown_value(cell: str) -> bool:
    return _normalize_cell(cell) in _UNKNOWN_VALUES


def parse_label_value(cell: str) -> float | None:
    """Parse a word such as yes, a number, `2/3` or `50%` into a value from 0 to 1, or None if it is unknown.

    Raises:
        ValueError: `cell` is none of these.
    """
    if is_unknown_value(cell):
        return None
    word = _normalize_cell(cell)
    if word in _POSITIVE_VALUES + _NEGATIVE_VALUES:
        return float(word in _POSITIVE_VALUES)
    if fraction := re.fullmatch(r"(\d+)\s*/\s*([1-9]\d*)", cell):
        value = int(fraction[1]) / int(fraction[2])
    else:
        value = float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)
    if not 0 <= value <= 1:
        raise ValueError(cell)
    return value


def is_label_value(cell: str) -> bool:
    try:
        parse_label_value(cell)
    except ValueError:
        return False
    return True
