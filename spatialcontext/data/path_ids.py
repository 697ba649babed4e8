"""Video ids inferred from image paths. Nothing is inferred where it could divide one case between two ids."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.field_values import normalize_id
from spatialcontext.data.formats.parsed import SPLIT_ALIASES
from spatialcontext.data.media_files import IMAGE_SUFFIXES

OptionalIds = list[str | None]
_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-zA-Z]{16,}$", re.I)
_PATIENT_NUMBER = re.compile(r"(?<![a-z])patient[ _-]?\d+(?!\d)", re.I)
_CASE_NUMBER = re.compile(r"(?<![a-z])(?:case|surgery|procedure)[ _-]?\d+(?!\d)", re.I)
_RECORDING_NUMBER = re.compile(r"(?<![a-z])(?:video|vid)[ _-]?\d+(?!\d)", re.I)
_PREFIX_AND_FRAME_NUMBER = re.compile(r"(.+?)(?:[ _.-]+(?:frame|img|image|f)?|frame)[ _-]?\d+", re.I)
_PART_WORD = re.compile(r"clip|seq|part|seg|chunk|scene|batch|fold", re.I)
_VARIANT_WORDS = {
    *("left", "right", "pre", "post", "before", "after", "start", "end", "cont", "first", "second", "copy", "new"),
}
_CASE_WORDS = {"op", "operation", "video", "vid", "case", "patient", "surgery", "procedure"}
_CONTAINER_NAMES = {
    *SPLIT_ALIASES,
    *("", "images", "image", "img", "imgs", "frames", "frame", "jpegimages", "data", "default", "all"),
}
_CATEGORY_WORDS = {
    *("positive", "negative", "pos", "neg", "yes", "no", "present", "absent", "empty", "background", "other"),
    *("normal", "abnormal", "easy", "hard", "good", "bad"),
}


def is_roboflow_export(name: str) -> bool:
    return bool(_ROBOFLOW_SUFFIX.search(PurePosixPath(name).stem))


def remove_image_suffixes(name: str) -> str:
    """Return a frame's path without its file extension and without the hash that Roboflow appends to each copy."""
    path = PurePosixPath(name)
    return _ROBOFLOW_SUFFIX.sub("", str(path.with_suffix("")) if path.suffix.lower() in IMAGE_SUFFIXES else name)


def get_independent_id(name: str) -> str | None:
    """Return the id of a frame that is its own case. Roboflow's copies of it get the same id, in any split."""
    path = remove_image_suffixes(name)
    return normalize_id(PurePosixPath(path).name if is_roboflow_export(name) else path)


def get_directory_ids(names: Sequence[str]) -> OptionalIds:
    """Return each path's directories, without generic ones such as `images` and the leading ones that all share."""
    paths = [
        [part for part in name.split("/")[:-1] if part.lower().removesuffix("_seg") not in _CONTAINER_NAMES]
        for name in names
    ]
    while all(len(parts) > 1 and parts[0] == paths[0][0] for parts in paths):
        paths = [parts[1:] for parts in paths]
    return [normalize_id("/".join(parts)) for parts in paths]


def _match_all_names(names: Sequence[str], pattern: re.Pattern[str]) -> list[re.Match[str]] | None:
    """Return the match in each name, or None if one has none. In `case_001.jpg`, the number may count frames."""
    matches = [match for name in names if (match := pattern.search(remove_image_suffixes(name)))]
    if len(matches) < len(names) or any(match.end() == len(match.string) for match in matches):
        return None
    return matches


def _parse_frame_prefix(name: str) -> str | None:
    match = _PREFIX_AND_FRAME_NUMBER.fullmatch(PurePosixPath(remove_image_suffixes(name)).name)
    return normalize_id(match[1]) if match and match[1].lower() not in _CONTAINER_NAMES else None


def _find_numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", re.sub(r"(?i)mp4|m4v", "", text))]


def _get_case_key(name: str) -> int | str:
    """Return what two parts of one case would share, such as `op7a` and `op7b`, or `anna_left` and `anna_right`."""
    if numbers := _find_numbers(name):
        return numbers[0]
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if specific_words := [word for word in words if word not in _VARIANT_WORDS | _CASE_WORDS and len(word) > 1]:
        return specific_words[0]
    return "" if _VARIANT_WORDS.intersection(words) else name.casefold()


def _is_category(name: str, classes: Collection[str]) -> bool:
    word = normalize_name(name)
    is_class = any(word == class_name or (len(class_name) > 3 and class_name in word) for class_name in classes)
    return is_class or word in _CATEGORY_WORDS


def _are_whole_cases(ids: OptionalIds, classes: Collection[str]) -> bool:
    """Return False if any of `ids` is missing, or may name a part of a case or a category of frames."""
    names = {name.casefold(): name for name in ids if name}.values()
    if not all(ids) or any(len(_find_numbers(name)) > 1 or _PART_WORD.search(name) for name in names):
        return False
    if any(_is_category(name, classes) for name in names):
        return False
    unnumbered = {normalize_name(name) for name in names if not _find_numbers(name)}
    numbered = {normalize_name(re.sub(r"\d", "", name)) for name in names if _find_numbers(name)}
    if unnumbered & numbered:  # `anna2` may be a part of `anna`.
        return False
    return len(set(map(_get_case_key, names))) == len(names)


def _is_coarser_partition(coarse_ids: OptionalIds, fine_ids: OptionalIds) -> bool:
    return len(set(zip(coarse_ids, fine_ids, strict=True))) == len(set(fine_ids))


def _infer_directory_or_prefix_ids(names: Sequence[str], classes: Collection[str]) -> tuple[OptionalIds, str] | None:
    """Choose between directories and file name prefixes. If both name cases, one must subdivide the other."""
    directory_ids = get_directory_ids(names)
    if any("/" in (directory or "") for directory in directory_ids):
        return None
    prefix_ids = list(map(_parse_frame_prefix, names))
    candidates = [(directory_ids, "the folders"), (prefix_ids, "the file names, before the frame number")]
    candidates = [(ids, source) for ids, source in candidates if all(ids) and len(set(ids)) > 1] or candidates
    candidates = [(ids, source) for ids, source in candidates if _are_whole_cases(ids, classes)]
    for ids, source in sorted(candidates, key=lambda candidate: len(set(candidate[0]))):
        if all(_is_coarser_partition(ids, other_ids) for other_ids, _ in candidates):
            return ids, source
    return None


def _remove_class_directories(name: str, classes: Collection[str]) -> str:
    *directories, file_name = name.split("/")
    return "/".join([*(directory for directory in directories if normalize_name(directory) not in classes), file_name])


def _find_trailing_words(match: re.Match[str], classes: Collection[str]) -> tuple[str, ...]:
    """Return the words between a recording's number and the frame's that could name a case."""
    text = re.sub(r"\d+[^\d/]*$", "", match.string[match.end() :])
    words = re.findall(r"[^\W\d_]{2,}\d*", _RECORDING_NUMBER.sub("", text).casefold())
    generic_words = _CONTAINER_NAMES | _VARIANT_WORDS | _CATEGORY_WORDS | {"mp", "avi", "mov", "mkv", *classes}
    return tuple(
        word for word in words if word.rstrip("0123456789") not in generic_words and not _PART_WORD.match(word)
    )


def infer_video_ids(paths: Sequence[str], class_names: Collection[str] = ()) -> tuple[OptionalIds, str] | None:
    """Return the video id of each image in `paths` and a description of their source, or None if they are ambiguous."""
    classes = set(map(normalize_name, class_names))
    names = [_remove_class_directories(path, classes) for path in paths]
    source = "the word and number in each path"
    if matches := _match_all_names(names, _PATIENT_NUMBER) or _match_all_names(names, _CASE_NUMBER):
        return [match[0] for match in matches], source
    if matches := _match_all_names(names, _RECORDING_NUMBER):
        # Recorders divide a case into VID001, VID002, ..., so any text that varies beside that may name the case.
        prefixes = set(get_directory_ids([f"{match.string[: match.start()]}/" for match in matches]))
        suffixes = {_find_trailing_words(match, classes) for match in matches}
        return ([match[0] for match in matches], source) if len(prefixes) == len(suffixes) == 1 else None
    return _infer_directory_or_prefix_ids(names, classes)
