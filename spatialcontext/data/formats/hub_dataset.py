"""Read `datasets` objects: this package's schema, the common `objects` layout with COCO boxes, and DSAD's schemas."""

from pathlib import Path
from typing import Any, NamedTuple

import datasets

from spatialcontext.data.dataset import UNKNOWN
from spatialcontext.data.formats import dsad
from spatialcontext.data.formats.field_values import Size, parse_size
from spatialcontext.data.formats.parsed import SPLIT_ALIASES, ParsedBox, ParsedDataset, ParsedFrame
from spatialcontext.errors import DataError, summarize_error
from spatialcontext.structures.masks import Rle

SYNTHETIC_DESCRIPTION = "Synthetic data"  # The `info.description` of a synthetic dataset.
_LABEL_FIELDS = ("category", "label", "categories", "category_id")

DatasetRow = dict[str, Any]


class _EmbeddedImage(NamedTuple):
    """An image that stays in its memory-mapped `Dataset` until it is read."""

    image_column: datasets.Dataset
    row_index: int

    def read_bytes(self) -> bytes:
        return self.image_column[self.row_index]["image"]["bytes"]


def _open_dataset(source: str | Path) -> datasets.Dataset | datasets.DatasetDict:
    if isinstance(source, Path):
        if source.is_file():
            return datasets.load_dataset("parquet", data_files=str(source))
        is_saved = (source / "state.json").exists() or (source / "dataset_dict.json").exists()
        return datasets.load_from_disk(str(source)) if is_saved else datasets.load_dataset(str(source))
    repository, _, config = source.partition(":")
    try:
        return datasets.load_dataset(repository, config or ("single_organ" if repository == "nct-tso/dsad" else None))
    except Exception as error:  # `datasets` propagates the exceptions of its HTTP client and its builders.
        raise DataError(
            f"{source} is not a file or directory, and could not be loaded from the Hub ({summarize_error(error)})."
        ) from None


def _is_dsad_schema(features: datasets.Features) -> bool:
    return "surgery_id" in features and ({"organ", "mask"} <= set(features) or "mask_stomach" in features)


def _get_class_names(feature: object) -> list[str] | None:
    """Return the names of a `ClassLabel`, which may be nested in lists."""
    while hasattr(feature, "feature"):
        feature = feature.feature
    return getattr(feature, "names", None)


def _build_rle(counts: str, frame_size: Size) -> Rle:
    return {"size": [frame_size[1], frame_size[0]], "counts": counts}


class _SplitReader:
    """Appends the rows of one split to `parsed`."""

    def __init__(self, parsed: ParsedDataset, dataset: datasets.Dataset, split_key: str | None) -> None:
        if dataset.format["type"] == "custom":
            raise DataError(
                "The Dataset has a transform from `with_transform` or `set_transform`, which is not applied to the "
                "stored rows that are read. Apply it with `map`, or remove it with `with_format(None)`."
            )
        self.parsed = parsed
        self.split_key = split_key
        self.features = dataset.features
        self.is_dsad = _is_dsad_schema(self.features)
        if "image" not in self.features or not (self.is_dsad or "objects" in self.features):
            raise DataError(f"The Dataset needs the columns `image` and `objects`, but has {', '.join(self.features)}.")
        for name, feature in self.features.items():
            if isinstance(feature, datasets.Image):
                dataset = dataset.cast_column(name, datasets.Image(decode=False))
        self.rows = dataset.with_format(None)
        self.image_column = self.rows.select_columns("image")
        if not self.is_dsad:
            object_features = getattr(self.features["objects"], "feature", self.features["objects"])
            self.label_field = next((name for name in _LABEL_FIELDS if name in object_features), "category")
            self.class_names = _get_class_names(object_features[self.label_field])

    def _build_frame(self, row: DatasetRow, row_index: int) -> ParsedFrame:
        cell = row["image"] if isinstance(row["image"], dict) else {"path": row["image"]}
        path = cell.get("path")
        image: Path | _EmbeddedImage | None = None
        if cell.get("bytes"):
            image = _EmbeddedImage(self.image_column, row_index)
        elif path and Path(path).is_file():
            image = Path(path)
        image_id = row.get("image_id")
        return ParsedFrame(
            str(row.get("file_name") or path or f"{self.split_key or 'row'}/#{row_index}#"),
            "the Dataset",
            image,
            size=parse_size(row.get("width"), row.get("height")),
            id=int(str(image_id)) if str(image_id).isdecimal() else image_id,
            fields={key: value for key, value in row.items() if isinstance(value, str | int | float)},
            split=SPLIT_ALIASES.get(str(row.get("split") or self.split_key).lower()),
            split_key=self.split_key,
            is_augmented=bool(row.get("augmented")),
        )

    def _add_dsad_masks(self, frame: ParsedFrame, row: DatasetRow) -> None:
        if "organ" in row:
            organs = _get_class_names(self.features["organ"])
            subset = organs[row["organ"]] if organs else row["organ"]
            cells = {subset: row["mask"]}
        else:
            subset = dsad.MULTI_ORGAN_SUBSET
            cells = {organ: row[f"mask_{organ}"] for organ in dsad.ORGANS if row.get(f"mask_{organ}")}
        surgery_id = int(row["surgery_id"])
        frame.name = f"{subset}/{surgery_id:02d}/image{row['frame_id']}"
        weak_labels = {organ: int(row[organ]) for organ in dsad.ORGANS if row.get(organ) in (0, 1)}
        dsad.set_metadata(frame, surgery_id, weak_labels)
        dsad.add_masks(frame, {organ: cell["bytes"] or Path(cell["path"]) for organ, cell in cells.items()})

    def _add_objects(self, frame: ParsedFrame, row: DatasetRow) -> None:
        objects = row["objects"] or []
        if isinstance(objects, dict):
            objects = [dict(zip(objects, values, strict=True)) for values in zip(*objects.values(), strict=True)]
        names = self.class_names
        if names and not self.parsed.classes:
            self.parsed.classes = dict(zip(names, row.get("category_ids") or range(len(names)), strict=True))
        for index, entry in enumerate(objects, 1):
            x, y, width, height = entry["bbox"]
            category = entry[self.label_field]
            label = names[category] if names else str(category)
            if not names and isinstance(category, int):
                self.parsed.classes[label] = category
            segmentation = entry.get("segmentation") or None
            if isinstance(segmentation, str) and frame.size:
                segmentation = _build_rle(segmentation, frame.size)
            xyxy = (x, y, x + width, y + height)
            frame.boxes.append(ParsedBox(label, xyxy, f"object {index}", segmentation, bool(entry.get("iscrowd"))))
        if names and row.get("presence"):
            frame.presence = {name: flag for name, flag in zip(names, row["presence"], strict=True) if flag != UNKNOWN}
        if names and row.get("primary") is not None:
            frame.primary = names[row["primary"]]
        if row.get("ignored") and frame.size:
            frame.ignore_mask = _build_rle(row["ignored"], frame.size)
        if frame_labels := row.get("frame_labels"):
            frame.frame_labels = dict(zip(frame_labels["name"], frame_labels["value"], strict=True))

    def read(self, split_override: str | None) -> None:
        """Read all rows. `split_override` replaces the split from a row's `split` column or DSAD's published splits."""
        add_annotations = self._add_dsad_masks if self.is_dsad else self._add_objects
        for row_index, row in enumerate(self.rows):
            frame = self._build_frame(row, row_index)
            add_annotations(frame, row)
            frame.split = split_override or frame.split
            self.parsed.frames.append(frame)


def read_hub_dataset(source: object) -> ParsedDataset:
    """Read all splits of a dataset.

    Args:
        source: A `Dataset`, a `DatasetDict`, a Hub id (`owner/name` or `owner/name:config`), or the `Path` of a parquet
            file or a dataset directory.
    """
    data = _open_dataset(source) if isinstance(source, str | Path) else source
    splits: dict[str | None, datasets.Dataset] = data if isinstance(data, datasets.DatasetDict) else {None: data}
    if not all(isinstance(dataset, datasets.Dataset) for dataset in splits.values()):
        raise DataError(f"DATA must be a path, a Hub id, a Dataset or a DatasetDict, not {type(data).__name__}.")
    is_dsad = all(_is_dsad_schema(dataset.features) for dataset in splits.values())
    parsed = dsad.create_dataset() if is_dsad else ParsedDataset("Dataset")
    has_explicit_splits = list(splits) != ["train"]  # `datasets` puts data without splits under this key.
    for key, dataset in splits.items():
        split_override = SPLIT_ALIASES.get(str(key).lower()) if has_explicit_splits else None
        _SplitReader(parsed, dataset, None if key is None else str(key)).read(split_override)
        parsed.license = parsed.license or dataset.info.license or None
        parsed.is_synthetic |= dataset.info.description == SYNTHETIC_DESCRIPTION
    return parsed
