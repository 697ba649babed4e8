"""Read the Dresden Surgical Anatomy Dataset: one or seven organ masks a frame, and weak labels for the other organs."""

import re
from collections.abc import Mapping
from pathlib import Path

from spatialcontext.data.formats.field_values import parse_number
from spatialcontext.data.formats.file_index import index_directory
from spatialcontext.data.formats.mask_components import find_single_instance
from spatialcontext.data.formats.mask_reading import read_frame_masks
from spatialcontext.data.formats.mask_values import load_binary_mask
from spatialcontext.data.formats.parsed import ParsedDataset, ParsedFrame
from spatialcontext.data.formats.shapes import get_mask_size
from spatialcontext.data.image_probe import probe_image
from spatialcontext.errors import DataError, Refusal
from spatialcontext.files import read_text

ORGANS = (
    "abdominal_wall", "colon", "inferior_mesenteric_artery", "intestinal_veins", "liver", "pancreas",
    "small_intestine", "spleen", "stomach", "ureter", "vesicular_glands",
)  # fmt: skip
MULTI_ORGAN_SUBSET = "multilabel"  # Repeats the frames of the stomach subset, with masks of six more organs.
# The published splits by surgery id. All other surgeries are in "train".
_SPLITS = dict.fromkeys((3, 21, 26), "val") | dict.fromkeys((2, 7, 11, 13, 14, 18, 20, 32), "test")
_BINARY_VALUE = re.compile(r"[01]([.,]0+)?(e\+?0+)?", re.I)

OrganMasks = Mapping[str, Path | bytes]  # Mask files by organ.


def create_dataset() -> ParsedDataset:
    """Return a dataset with DSAD's classes and license, and no frames."""
    return ParsedDataset("DSAD", classes=dict.fromkeys(ORGANS), license="CC BY 4.0 (Dresden Surgical Anatomy Dataset)")


def set_metadata(frame: ParsedFrame, surgery_id: int, weak_labels: dict[str, int]) -> None:
    """Set the frame's case id, weak labels and published split."""
    frame.video = surgery_id
    frame.presence = weak_labels
    frame.split = _SPLITS.get(surgery_id, "train")


def add_masks(frame: ParsedFrame, organ_masks: OrganMasks) -> None:
    """Add a box for each nonempty mask, which overrides a weak label of 0. Among several, an empty one means absent."""
    for organ, source in organ_masks.items():
        mask = load_binary_mask(source)
        frame.size = get_mask_size(mask)
        frame.boxes += find_single_instance(mask, organ)
    if len(organ_masks) == 1:
        frame.primary = next(iter(organ_masks))
    else:
        frame.presence = (frame.presence or {}) | dict.fromkeys(organ_masks, 0)
        frame.primary = "stomach" if any(box.label == "stomach" for box in frame.boxes) else None


def _read_weak_labels(path: Path, organ: str) -> dict[int, dict[str, int]]:
    """Return the weak labels by frame number. The names in the file match the image names only in their numbers."""
    labels = {}
    for index, line in enumerate(read_text(path).splitlines(), 1):
        delimiter = "[;\t]" if re.search("[;\t]", line) else ","
        name, *cells = [cell.strip(' "') for cell in re.split(delimiter, line)]
        while cells and not cells[-1]:
            cells.pop()
        if not (match := re.fullmatch(r"images?(\d+)(\.png)?", name, re.I)):
            continue  # A title, a header or a blank row.
        if len(cells) not in (11, 12) or not all(map(_BINARY_VALUE.fullmatch, cells)):
            raise DataError(f"Line {index} must have a name and 11 or 12 values of 0 or 1.")
        # Of 12 values, the eleventh is the uterus, which has no masks and is not a class.
        values = [int(parse_number(cell)) for cell in [*cells[:10], cells[-1]]]
        labels[int(match[1])] = dict(zip(ORGANS, values, strict=True))
    if sum(frame_labels[organ] for frame_labels in labels.values()) < len(labels) / 2:
        raise DataError(f"Most rows mark {organ}, the organ of this directory, as absent: the column order differs.")
    return labels


def _list_surgery_directories(directory: Path) -> list[Path]:
    return [child for child in sorted(directory.glob("[0-9]*")) if child.name.isdecimal()]


def _list_multi_organ_directories(root: Path) -> list[Path]:
    directories = _list_surgery_directories(root / MULTI_ORGAN_SUBSET) or _list_surgery_directories(root)
    return [directory for directory in directories if any(directory.glob("mask[0-9]*_stomach.png"))]


def _list_images(directory: Path) -> list[Path]:
    return sorted(directory.glob("image[0-9]*.png"))


def is_dsad_directory(root: Path) -> bool:
    return any(_list_surgery_directories(root / organ) for organ in ORGANS) or bool(_list_multi_organ_directories(root))


def _list_single_organ_frames(
    parsed: ParsedDataset, root: Path, directory: Path
) -> dict[Path, tuple[ParsedFrame, OrganMasks]]:
    """Return the frames in `root/ORGAN/SURGERY` with their mask files, by image path."""
    organ = directory.parent.name
    labels = {}
    if (labels_path := index_directory(directory).get("weak_labels.csv")) and labels_path.is_file():
        try:
            labels = _read_weak_labels(labels_path, organ)
        except Refusal as error:
            parsed.add_issue("error", labels_path, str(error), "Compare the file with the published one.")
            return {}
    if not labels:
        parsed.add_issue("note", directory, "There are no weak labels, so the other organs are unknown.")
    jobs: dict[Path, tuple[ParsedFrame, OrganMasks]] = {}
    for image in _list_images(directory):
        mask_path = image.with_name(image.name.replace("image", "mask"))
        if mask_path.is_file():
            frame = ParsedFrame(image.relative_to(root).as_posix(), mask_path, image)
            frame_number = int(re.findall(r"\d+", image.stem)[0])
            set_metadata(frame, int(directory.name), labels.get(frame_number, {}))
            jobs[image] = (frame, {organ: mask_path})
        else:
            parsed.unannotated_count += 1
    return jobs


def _is_same_image(first: Path, second: Path) -> bool:
    return first.read_bytes() == second.read_bytes() or probe_image(first).digest == probe_image(second).digest


def read_dsad(root: Path) -> ParsedDataset:
    """Read the organ directories in `root`. A stomach frame that is also in the multi-organ subset gets its masks."""
    parsed = create_dataset()
    jobs: dict[Path, tuple[ParsedFrame, OrganMasks]] = {}
    for organ in ORGANS:
        for directory in _list_surgery_directories(root / organ):
            jobs |= _list_single_organ_frames(parsed, root, directory)
    for directory in _list_multi_organ_directories(root):
        for image in _list_images(directory):
            paths = {organ: directory / f"{image.stem.replace('image', 'mask')}_{organ}.png" for organ in ORGANS}
            organ_masks = {organ: path for organ, path in paths.items() if path.is_file()}
            stomach_image = root / "stomach" / directory.name / image.name
            if not organ_masks:
                parsed.unannotated_count += 1
            elif stomach_image in jobs and _is_same_image(stomach_image, image):
                jobs[stomach_image] = (jobs[stomach_image][0], organ_masks)
            else:
                frame = ParsedFrame(image.relative_to(root).as_posix(), directory, image)
                set_metadata(frame, int(directory.name), {})
                jobs[image] = (frame, organ_masks)
    read_frame_masks(parsed, list(jobs.values()), add_masks)
    return parsed
