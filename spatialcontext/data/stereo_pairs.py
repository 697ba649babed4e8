"""Pair the left and right eyes of stereo files by their paths."""

import re
from collections.abc import Iterable
from pathlib import Path

# A word of a file or directory name, also in camel case, or one letter after a number or at either end of a name.
EYE_MARKER = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[LR]))(?i:(?:left|right)(?:[ _-]?eye)?)(?![a-z])"
    r"|(?<![^\d/ _-])[LRlr](?=[/.]|$)|(?<![^/])[LRlr](?=[ _-])"
)


def _replace_right_marker(marker: re.Match[str]) -> str:
    text = marker[0].lower()
    return "l" if text == "r" else text.replace("right", "left")


def _list_left_eye_names(path: Path) -> list[str]:
    """Return `path` with its last one, two or more markers changed to left. Earlier ones may name an anatomic side."""
    name = path.as_posix()
    starts = [marker.start() for marker in EYE_MARKER.finditer(name) if marker[0][0] in "Rr"]
    return [name[:start] + EYE_MARKER.sub(_replace_right_marker, name[start:]) for start in reversed(starts)]


def find_left_eye_paths(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each right-eye path to the one of `paths` that differs from it only by `left` for `right`, or L for R."""
    paths = list(paths)
    paths_by_name = {path.as_posix().casefold(): path for path in paths}
    left_paths: dict[Path, Path] = {}
    for path in paths:
        for name in _list_left_eye_names(path):
            if left_path := paths_by_name.get(name.casefold()):
                left_paths.setdefault(path, left_path)
    return left_paths
