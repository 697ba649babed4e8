"""Matching the rows of a label table to annotated frames, image files or frames of recordings."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from spatialcontext.data.case_ids import normalize_video_id, resolve_case_ids
from spatialcontext.data.formats.file_index import FileIndex, casefold_name, have_matching_directories
from spatialcontext.data.formats.label_table import FrameReference
from spatialcontext.data.formats.parsed import ParsedDataset, ParsedFrame, RecordingReference, format_video_frame_name
from spatialcontext.data.frame_names import parse_frame_origin, remove_video_suffix
from spatialcontext.data.media_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from spatialcontext.data.recording_cases import normalize_case_name
from spatialcontext.data.recording_files import is_recording
from spatialcontext.data.video_index import VideoIndex
from spatialcontext.errors import DataError


def _is_in_video_directory(reference: FrameReference) -> bool:
    """Return whether `reference` is an image without a directory, so that its `video` may be that directory."""
    name = reference.file or ""
    return bool(name and reference.video) and not set(name) & set("/\\") and remove_video_suffix(name) == name


def _get_referenced_path(reference: FrameReference) -> str:
    if _is_in_video_directory(reference):
        return f"{reference.video}/{reference.file}"
    return reference.file or reference.video or ""


def _get_source_name(frame: ParsedFrame) -> str:
    return frame.recording.name if frame.recording else frame.name


class FrameIndex:
    """Finds the frames that labels refer to. A frame that has no annotations is added to `parsed.frames`.

    Args:
        parsed: The annotated frames, of which there may be none.
        directories: Where to search for images and recordings. Frames are named relative to the first.
        videos: Where the video ids come from, as in `--videos`.
    """

    def __init__(self, parsed: ParsedDataset, directories: Sequence[Path], videos: str | Path | None) -> None:
        self._parsed = parsed
        self._file_indexes = [FileIndex(directory) for directory in dict.fromkeys(directories)]
        self.videos = VideoIndex(self._file_indexes)
        self._found_files: dict[tuple[str, Path | None], Path | None] = {}
        self._image_case_ids: dict[str, str] = {}  # By the table's video name.
        self._by_image = {frame.image: frame for frame in parsed.frames if frame.frame_index is None}
        self._by_stem: dict[str, list[ParsedFrame]] = defaultdict(list)
        self._by_video_and_number: dict[tuple[str | None, int], list[ParsedFrame]] = defaultdict(list)
        self._by_recording: dict[tuple[Path, int | None], ParsedFrame] = {}
        frames = parsed.frames + parsed.label_only_frames
        video_ids = resolve_case_ids(frames, videos, parsed.classes).video_ids if frames else []
        self._annotated_case_ids = {frame.image: video for frame, video in zip(frames, video_ids, strict=True)}
        for frame, video in zip(frames, video_ids, strict=True):
            stem = PurePosixPath(frame.name).stem
            self._by_stem[casefold_name(stem)].append(frame)
            if not parse_frame_origin(stem) and (match := re.search(r"(\d{1,18})\D*$", stem)):
                recording = frame.recording.name if frame.recording else ""
                keys = set(map(normalize_video_id, (video, recording, PurePosixPath(recording).name)))
                for key in keys - {None}:
                    self._by_video_and_number[key, int(match[1])].append(frame)
            if frame.recording and frame.recording.path and frame.frame_index is not None:
                self._by_recording[frame.recording.path, frame.frame_index] = frame

    def _find_file(self, name: str, directory: Path | None = None) -> Path | None:
        if (name, directory) not in self._found_files:
            paths = (index.find_file(name, directory or index.root) for index in self._file_indexes)
            self._found_files[name, directory] = next(filter(None, paths), None)
        return self._found_files[name, directory]

    def is_video_name(self, name: str) -> bool:
        """Return whether the `file` cell `name` refers to a video, by its suffix or by the file that it matches."""
        suffix = PurePosixPath(name).suffix.lower()
        if suffix in IMAGE_SUFFIXES:
            return False
        path = self._find_file(name)
        return is_recording(path) if path else suffix in VIDEO_SUFFIXES

    def _list_candidates(self, reference: FrameReference) -> list[ParsedFrame]:
        if reference.file is None:
            return self._by_video_and_number[normalize_video_id(reference.video), reference.frame or 0]
        path = PurePosixPath(reference.file.replace("\\", "/"))
        stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name
        return [
            frame
            for frame in self._by_stem[casefold_name(stem)]
            if not any(index.is_in_other_directory(reference.file, frame.name) for index in self._file_indexes)
        ]

    def _add_image_frame(self, frame: ParsedFrame, path: Path) -> ParsedFrame:
        name = self._file_indexes[0].get_relative_name(path, frame.name)
        self._by_image[path] = replace(frame, name=name, image=path)
        self._parsed.frames.append(self._by_image[path])
        return self._by_image[path]

    def _add_recording_frame(self, path: Path, frame_index: int, table_path: Path) -> ParsedFrame:
        first_index = self._file_indexes[0]
        index = next((index for index in self._file_indexes if path.is_relative_to(index.root)), first_index)
        recording = RecordingReference(index.get_relative_name(path, path.name), path)
        name = format_video_frame_name(remove_video_suffix(first_index.get_relative_name(path, path.name)), frame_index)
        fields = {"video": remove_video_suffix(recording.name)}  # For `--videos field:video`.
        frame = ParsedFrame(name, table_path, path, frame_index=frame_index, recording=recording, fields=fields)
        self._by_recording[path, frame_index] = frame
        self._parsed.frames.append(frame)
        return frame

    def attach_image(self, frame: ParsedFrame) -> ParsedFrame | None:
        """Return `frame` with its image, which readers do not locate for label-only frames. None if it is missing."""
        if frame.image is not None:
            return frame
        path = self._find_file(frame.name, Path(frame.annotation_path).parent)
        if path is None:
            return None
        return self._by_image.get(path) or self._add_image_frame(frame, path)

    def _select_match(self, reference: FrameReference, table_path: Path, path: Path | None) -> ParsedFrame | None:
        """Return the annotated frame that `reference` names. If `path` is given, that must be its image."""
        candidates = filter(None, map(self.attach_image, self._list_candidates(reference)))
        matches = list({id(frame): frame for frame in candidates if path in (None, frame.image)}.values())
        if len(matches) > 1:
            raise DataError(
                f"{table_path} names {reference.file or reference.video}, which matches several frames. Give its "
                "directory too."
            )
        return matches[0] if matches else None

    def _get_image_case_id(self, video: str) -> str:
        """Return the id of the annotated images of `video`, or else its name without a part marker."""
        if video not in self._image_case_ids:
            paths = (path for paths in self.videos.find_images(video).values() for path in paths)
            annotated_id = next(filter(None, map(self._annotated_case_ids.get, paths)), None)
            self._image_case_ids[video] = annotated_id or normalize_case_name(video)
        return self._image_case_ids[video]

    def _find_numbered_image(self, video: str, number: int, table_path: Path) -> ParsedFrame | None:
        paths = self.videos.find_images(video).get(number, [])
        paths = [path for path in paths if path in self._by_image] or paths
        if len(paths) > 1:
            raise DataError(
                f"Frame {number} of {video} in {table_path} may be {paths[0]} or {paths[1]}. Give the table a column "
                "file with each image's path."
            )
        if not paths:
            return None
        case_id = self._get_image_case_id(video)
        frame = ParsedFrame(paths[0].name, table_path, paths[0], video=case_id, fields={"video": video})
        return self._by_image.get(paths[0]) or self._add_image_frame(frame, paths[0])

    def _find_video_frame(self, reference: FrameReference, table_path: Path, has_images: bool) -> ParsedFrame | None:
        """`has_images` is whether every frame that the table names in this video has a numbered image."""
        video, number = reference.video or "", reference.frame or 0
        path = self.videos.find_recording(video)
        if path and (path, number) in self._by_recording:
            return self._by_recording[path, number]
        if not reference.is_from_time:
            if frame := self._select_match(reference, table_path, None):
                return frame
            if has_images or path is None:
                return self._find_numbered_image(video, number, table_path)
        return self._add_recording_frame(path, number, table_path) if path else None

    def _find_file_frame(self, reference: FrameReference, table_path: Path) -> ParsedFrame | None:
        file = reference.file or ""
        path = self._find_file(_get_referenced_path(reference)) or self._find_file(file)
        if path and is_recording(path):
            name = _get_referenced_path(reference) if self._find_file(_get_referenced_path(reference)) else file
            return self._find_video_frame(FrameReference(None, name, reference.frame), table_path, has_images=False)
        if path in self._by_image:
            return self._by_image[path]
        frame = self._select_match(reference, table_path, path)
        if frame is None and path:
            return self._add_image_frame(ParsedFrame(file, table_path, path, video=reference.video), path)
        return frame

    def match_rows(self, references: Collection[FrameReference], table_path: Path) -> dict[FrameReference, ParsedFrame]:
        """Return the frame of each of `references` that has one.

        Files are also found by name alone, but two different paths never get the same frame.
        """
        videos_without_images = {
            reference.video
            for reference in references
            if reference.file is None and reference.frame not in self.videos.find_images(reference.video or "")
        }
        matches = {}
        for reference in references:
            if reference.file:
                frame = self._find_file_frame(reference, table_path)
            else:
                frame = self._find_video_frame(reference, table_path, reference.video not in videos_without_images)
            if frame:
                matches[reference] = frame
        paths_by_source: dict[str, set[str]] = defaultdict(set)
        for reference, frame in matches.items():
            paths_by_source[_get_source_name(frame)].add(_get_referenced_path(reference))
        for reference, frame in list(matches.items()):
            path = _get_referenced_path(reference)
            source = _get_source_name(frame)
            other_paths = [other for other in paths_by_source[source] if not have_matching_directories(path, other)]
            if not other_paths or ("/" in source and have_matching_directories(path, source)):
                continue
            if "/" not in source or not any(have_matching_directories(other, source) for other in other_paths):
                raise DataError(
                    f"{table_path} names {path} and {min(other_paths)}, and only {source} was found. If they are one "
                    "file, write one path; otherwise put each file at its path."
                )
            del matches[reference]
        return matches
