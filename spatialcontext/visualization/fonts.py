"""Font selection. Matplotlib's DejaVu Sans covers Latin, Greek and Cyrillic; other scripts need a system font."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ImageFont

from spatialcontext.console import logger


class RenderableText(NamedTuple):
    text: str
    font_path: str  # A font with a glyph for each character of `text`.


def get_matplotlib_data_path(*parts: str) -> Path:
    """Return a path in Matplotlib's data directory, without the slow import of Matplotlib."""
    spec: Any = find_spec("matplotlib")
    return Path(spec.origin).parent.joinpath("mpl-data", *parts)


def _has_glyphs(font_path: str, characters: str) -> bool:
    from matplotlib.ft2font import FT2Font

    font = FT2Font(font_path)
    return all(font.get_char_index(ord(character)) for character in characters)


@cache
def _find_font(characters: str) -> str | None:
    default_path = str(get_matplotlib_data_path("fonts", "ttf", "DejaVuSans.ttf"))
    if characters.isascii() or _has_glyphs(default_path, characters):
        return default_path
    from matplotlib.font_manager import fontManager

    # The Last Resort font has a placeholder glyph for every character.
    paths = sorted({entry.fname for entry in fontManager.ttflist if "LastResort" not in entry.fname})
    font_path = next((path for path in paths if _has_glyphs(path, characters)), None)
    if font_path is None:
        logger.warning(f"No installed font has the characters {characters}, so images show escape codes. Install Noto.")
    return font_path


def select_font(text: str) -> RenderableText:
    """Select a font for `text`. If none covers it, its non-ASCII characters become escape codes, which are distinct."""
    if font_path := _find_font("".join(character for character in text if not character.isascii())):
        return RenderableText(text, font_path)
    return select_font(text.encode("ascii", "backslashreplace").decode())


@cache
def load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
