"""Read CholecSeg8k from its watershed masks."""

from pathlib import Path

from spatialcontext.data.formats.mask_components import find_components, find_single_instance
from spatialcontext.data.formats.mask_reading import read_frame_masks
from spatialcontext.data.formats.mask_values import load_mask
from spatialcontext.data.formats.parsed import ParsedDataset, ParsedFrame, infer_split
from spatialcontext.data.formats.pixel_values import find_unique_values
from spatialcontext.data.formats.shapes import get_mask_size
from spatialcontext.data.offsets import find_instruments

MASK_SUFFIX = "_endo_watershed_mask.png"
CLASS_NAMES = {
    11: "abdominal_wall", 21: "liver", 13: "gastrointestinal_tract", 12: "fat", 31: "grasper", 23: "connective_tissue",
    24: "blood", 25: "cystic_duct", 32: "l_hook", 22: "gallbladder", 33: "hepatic_vein", 5: "liver_ligament",
}  # fmt: skip
MIN_COMPONENT_AREA = 200  # Pixels. The watershed algorithm leaves larger artifacts than a brush does.


def _add_mask(frame: ParsedFrame, mask_path: Path) -> None:
    values = load_mask(mask_path, is_exact=True)
    frame.size = get_mask_size(values)
    for value in find_unique_values(values):
        if label := CLASS_NAMES.get(value):
            find_instances = find_components if find_instruments([label]) else find_single_instance
            frame.boxes += find_instances(values == value, label, MIN_COMPONENT_AREA)


def read_cholecseg8k(root: Path, mask_paths: list[Path]) -> ParsedDataset:
    """Read the frames of `mask_paths`, the files below `root` whose names end with `MASK_SUFFIX`."""
    classes: dict[str, int | None] = dict.fromkeys(CLASS_NAMES.values())
    parsed = ParsedDataset("CholecSeg8k", classes=classes, license="CC BY-NC-SA 4.0 (CholecSeg8k)")
    jobs = []
    for mask_path in mask_paths:
        image = mask_path.with_name(mask_path.name.replace("_watershed_mask", ""))
        video = mask_path.parent.name.partition("_")[0]  # Each directory is one of a video's many clips.
        frame = ParsedFrame(image.relative_to(root).as_posix(), mask_path, image, video=video, split=infer_split(image))
        jobs.append((frame, mask_path))
    read_frame_masks(parsed, jobs, _add_mask)
    return parsed
