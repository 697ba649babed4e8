"""Find the recording, or the numbered images, that a label table's video name refers to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from spatialcontext.console import logger
from spatialcontext.data.formats.file_index import FileIndex, normalize_file_name
from spatialcontext.data.frame_names import parse_frame_origin, remove_video_suffix
from spatialcontext.data.media_files import IMAGE_SUFFIXES, list_files
from spatialcontext.data.path_ids import remove_image_suffixes
from spatialcontext.data.recording_files import NON_VIDEO_SUFFIXES, is_recording, remove_right_eyes
from spatialcontext.data.stereo_pairs import EYE_MARKER, find_left_eye_paths
from spatialcontext.errors import DataError

_NUMBERED_STEM = re.compile(r"(?P<prefix>.*?)(?:frame|image|img|(?<![a-z])f)?[ _.-]*(?P<number>\d{1,18})\D*", re.I)
_RATER_TOKEN = re.compile(r"(?:rater|annotator|reader|surgeon)[ _-]?\d+", re.I)

type ImagesByNumber = dict[int, list[Path]]


@lru_cache(1024)
def _get_name_key(name: str) -> str:
    """Return `name` without case, punctuation, leading zeros and a video suffix."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", normalize_file_name(remove_video_suffix(name)))


class _NameIndex:
    """Paths by the name of their video. A name may omit the eye, and a number stands for the only name that has it."""

    def __init__(self) -> None:
        self._by_key: dict[str, list[Path]] = defaultdict(list)
        self._by_eyeless_key: dict[str, list[Path]] = defaultdict(list)
        self._by_number: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))

    def add_path(self, path: Path, names: Sequence[str]) -> None:
        """`names` go from the file outward. Only the first with a number is found by it, unlike `batch1` above that."""
        eyeless_keys = [_get_name_key(EYE_MARKER.sub("", name)) for name in names]
        for name, eyeless_key in zip(names, eyeless_keys, strict=True):
            self._by_key[_get_name_key(name)].append(path)
            self._by_eyeless_key[eyeless_key].append(path)
        if numbered_key := next((key for key in eyeless_keys if re.search(r"\d", key)), None):
            self._by_number[" ".join(re.findall(r"\d+", numbered_key))][numbered_key].append(path)

    def find_paths(self, name: str) -> list[Path]:
        if not (key := _get_name_key(name)):
            return []
        if paths := self._by_key.get(key) or self._by_eyeless_key.get(key):
            return list(dict.fromkeys(paths))
        groups = list(self._by_number.get(key, {}).values())
        if len(groups) > 1:
            raise DataError(f"The video {name} may be that of {groups[0][0]} or {groups[1][0]}. Give its whole name.")
        return groups[0] if groups else []


class VideoIndex:
    """The recordings and numbered images of `file_indexes`, by video name. The directories are listed on first use."""

    def __init__(self, file_indexes: Sequence[FileIndex]) -> None:
        self._file_indexes = file_indexes
        self._image_numbers: dict[Path, int] = {}
        self._recording_cache: dict[str, Path | None] = {}
        self._image_cache: dict[str, ImagesByNumber] = {}

    @cached_property
    def _directory_names(self) -> dict[Path, list[str]]:
        """For each file, its directories from the innermost to the root, and then their path below the root."""
        names: dict[Path, list[str]] = {}
        for root in (index.root for index in self._file_indexes):
            for path in list_files(root):
                parts = path.relative_to(root).parts[:-1]
                names.setdefault(path, [*reversed(parts), root.name, "/".join(parts)])
        return names

    @cached_property
    def _possible_recordings(self) -> _NameIndex:
        index = _NameIndex()
        for path, directory_names in self._directory_names.items():
            if path.suffix.lower() not in NON_VIDEO_SUFFIXES:
                index.add_path(path, [path.stem, *directory_names[:-2]])
        return index

    @cached_property
    def _images(self) -> _NameIndex:
        index = _NameIndex()
        for path, directory_names in self._directory_names.items():
            if path.suffix.lower() not in IMAGE_SUFFIXES or parse_frame_origin(path.name):
                continue
            if match := _NUMBERED_STEM.fullmatch(remove_image_suffixes(path.name)):
                self._image_numbers[path] = int(match["number"])
                index.add_path(path, [match["prefix"], *directory_names])
        return index

    def _list_recordings(self, name: str) -> list[Path]:
        for index in self._file_indexes:
            if (path := index.find_file(name, index.root)) and is_recording(path):
                return [path]
        return remove_right_eyes(list(filter(is_recording, self._possible_recordings.find_paths(name))))

    def find_recording(self, name: str) -> Path | None:
        """Return the video file that has `name`, or is the only one in a directory of that name."""
        if name not in self._recording_cache:
            paths = self._list_recordings(name)
            if len(paths) > 1 and not self.find_images(name):
                raise DataError(f"The video {name} may be {paths[0]} or {paths[1]}. Give its path in the table.")
            self._recording_cache[name] = paths[0] if len(paths) == 1 else None
        return self._recording_cache[name]

    def find_images(self, name: str) -> ImagesByNumber:
        """Return the images that have `name` before their number or as a directory, without right eyes."""
        if name not in self._image_cache:
            paths = self._images.find_paths(name)
            if right_paths := find_left_eye_paths(paths):
                logger.info(f"The images of {name} are stereo pairs. Only the left eye is used.")
            self._image_cache[name] = {}
            for path in paths:
                if path not in right_paths:
                    self._image_cache[name].setdefault(self._image_numbers[path], []).append(path)
        return self._image_cache[name]

    def find_table_video(self, table_path: Path) -> str | None:
        """Return the video that a table's name or directory gives, such as `video01` for `video01-tool.txt`."""
        for name in _list_name_parts(table_path.stem):
            if self.find_images(name) or self.find_recording(name):
                return name
        name = table_path.parent.name
        is_named = not re.search(r"\d", _RATER_TOKEN.sub("", table_path.stem)) and re.search(r"\d", name)
        return name if is_named and (self.find_images(name) or self.find_recording(name)) else None


def _list_name_parts(stem: str) -> Iterator[str]:
    """Yield the runs of words in `stem` that have all of its numbers, except a rater's, from the longest."""
    stem = _RATER_TOKEN.sub("", stem)
    words = list(re.finditer(r"[^\W_]+", stem))
    for length in range(len(words), 0, -1):
        for first, last in zip(words, words[length - 1 :], strict=False):
            if not re.search(r"\d", stem[: first.start()] + stem[last.end() :]):
                yield stem[first.start() : last.end()]
