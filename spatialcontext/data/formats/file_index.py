"""Find the image or video that an annotation refers to, despite stale directories and names changed by uploads."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from spatialcontext.data.media_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, list_files
from spatialcontext.data.stereo_pairs import find_left_eye_paths

MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
# Label Studio prepends eight random hexadecimal digits. A date or a zero-padded number is part of the name.
UPLOAD_PREFIX = re.compile(r"^(?!(?:19|20|00)\d{6})[0-9a-f]{8}-")


def casefold_name(name: str) -> str:
    """Normalize case, which Windows and macOS ignore, and accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


def normalize_file_name(name: str) -> str:
    """Reduce `name` to its runs of letters and digits, which survive uploads. `1_23` and `12_3` stay distinct."""
    decomposed = unicodedata.normalize("NFKD", unquote(UPLOAD_PREFIX.sub("", name))).casefold()
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    return "_".join(re.findall(r"\d+|[^\W\d_]+", unaccented))


def _sanitize_upload_name(name: str) -> str:
    """Replace spaces with underscores and drop other punctuation, as Django does in Label Studio and CVAT."""
    return re.sub(r"[^-\w.]", "", casefold_name(name).replace(" ", "_"))


def parse_path(text: str) -> PurePosixPath:
    """Parse a path from an annotation file, with either separator."""
    return PurePosixPath(text.replace("\\", "/"))


def have_matching_directories(first: str, second: str) -> bool:
    """Return whether the directories of one path end with those of the other, so that both may name one file."""
    directories = (reversed(parse_path(casefold_name(path)).parent.parts) for path in (first, second))
    return all(left == right for left, right in zip(*directories, strict=False))


def index_directory(directory: Path) -> dict[str, Path]:
    """Return the entries of `directory` by case-folded name; none if it does not exist."""
    return {casefold_name(path.name): path for path in directory.iterdir()} if directory.is_dir() else {}


class FileIndex:
    """The images and videos below `root`, which are listed on first use."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def _files(self) -> list[Path]:
        return list_files(self.root, MEDIA_SUFFIXES)

    @cached_property
    def _files_by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self._files:
            index[casefold_name(path.stem)].append(path)
        return index

    @cached_property
    def _files_by_normalized_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self._files:
            for key in {normalize_file_name(path.stem), normalize_file_name(_sanitize_upload_name(path.stem))} - {""}:
                index[key].append(path)
        return index

    @cached_property
    def _directory_names(self) -> set[str]:
        return {casefold_name(path.parent.name) for path in self._files}

    @cached_property
    def videos(self) -> list[Path]:
        return [path for path in self._files if path.suffix.lower() in VIDEO_SUFFIXES]

    def is_in_other_directory(self, name: str, path: str) -> bool:
        """Return whether the directory of `name` exists below `root` and differs from that of `path`."""
        directory = casefold_name(parse_path(name).parent.name)
        actual_directory = casefold_name(PurePosixPath(path).parent.name)
        return directory in self._directory_names and actual_directory not in ("", directory)

    def _match_stem(self, reference: PurePosixPath) -> list[Path]:
        """Return the files with the stem of `reference`, preferring those that also have its suffix."""
        suffix = reference.suffix.lower()
        stem = reference.stem if suffix in MEDIA_SUFFIXES else reference.name
        matches = self._files_by_stem.get(casefold_name(stem))
        matches = matches or self._files_by_normalized_stem.get(normalize_file_name(stem), [])
        without_dicom = [path for path in matches if path.suffix.lower() != ".dcm"]  # It is the source of a PNG copy.
        return [path for path in matches if path.suffix.lower() == suffix] or without_dicom or matches

    def find_file(self, name: str, directory: Path) -> Path | None:
        """Return the file that `name` refers to, or None if it is missing or ambiguous.

        Args:
            name: A path as written in an annotation file.
            directory: The annotation file's directory. Of several files with one name, the nearest is chosen.
        """
        reference = parse_path(name)
        for base in (directory, directory / "images", self.root, directory.parent, directory.parent / "images"):
            if os.path.isfile(base / reference):
                return base / reference
        matches = self._match_stem(reference)
        # A directory that exists is not stale, so a file of the same name in another directory is a different frame.
        if (parent_name := casefold_name(reference.parent.name)) in self._directory_names:
            matches = [path for path in matches if casefold_name(path.parent.name) == parent_name]
        if len(matches) > 1:
            ancestors = (directory, *directory.parents)
            descendants = ([path for path in matches if path.is_relative_to(ancestor)] for ancestor in ancestors)
            matches = next(filter(None, descendants), matches)
        for depth, part in enumerate(reversed(reference.parts[:-1]), 2):
            if len(matches) > 1:
                candidates = (path for path in matches if len(path.parts) >= depth)
                matches = [path for path in candidates if casefold_name(path.parts[-depth]) == casefold_name(part)]
        if len(matches) > 1:
            right_eye_paths = find_left_eye_paths(matches)
            matches = [path for path in matches if path not in right_eye_paths]
        return matches[0] if len(matches) == 1 else None

    def find_first(self, names: list[str], directory: Path) -> Path | None:
        """Return the first file that `find_file` finds for one of `names`."""
        return next(filter(None, (self.find_file(name, directory) for name in names)), None)

    def get_relative_name(self, path: Path | None, default: str) -> str:
        """Return a frame's name: `path` relative to `root` if it is below it, else `default`."""
        if path is not None and path.is_relative_to(self.root):
            return path.relative_to(self.root).as_posix()
        return default.replace("\\", "/")
