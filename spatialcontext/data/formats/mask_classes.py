"""Assign a class to each value in masks, from the label map and from the conventions that the masks follow."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

from spatialcontext.data.formats.label_maps import BACKGROUND, IGNORED, LabelMap
from spatialcontext.data.formats.mask_pairing import MaskFile
from spatialcontext.data.formats.mask_values import MaskEncoding, load_binary_mask, load_mask
from spatialcontext.data.formats.parsed import ParsedDataset
from spatialcontext.data.formats.pixel_values import (
    VOC_VOID_COLOR,
    WHITE,
    find_unique_values,
    is_packed_color,
    pack_color,
    unpack_color,
)
from spatialcontext.data.issues import IssueKind, Severity
from spatialcontext.structures.boxes import Array

DEFAULT_CLASS = "object"
# White is the background if it covers this fraction of the border, averaged over the masks.
MIN_BACKGROUND_BORDER_FRACTION = 0.8
MAX_FOREGROUND_BORDER_FRACTION = 0.6  # Between the two fractions, it is ambiguous.
_LABEL_MAP_HINT = "In classes.txt, write a line `ID name` for each class, or in labelmap.txt, `name:r,g,b`."
_POLARITY_HINT = "State it in classes.txt: `0 background` and `255 NAME`, or `255 background` and `0 NAME`."


def _compute_border_fraction(mask: Array) -> float:
    return float(np.concatenate((mask[0], mask[-1], mask[:, 0], mask[:, -1])).mean())


class MaskClassifier:
    """Splits the mask files that share `label_map` by class, and collects the statistics for `infer_conventions`."""

    def __init__(self, parsed: ParsedDataset, root: Path, label_map: LabelMap, has_id_color_table: bool) -> None:
        self.parsed = parsed
        self.root = root
        self.label_map = label_map
        self.encoding = MaskEncoding(label_map.names_by_id, label_map.names_by_color, has_id_color_table)
        self.listed_names = label_map.names_by_value
        self.names_by_value = {0: BACKGROUND, WHITE: IGNORED, pack_color(VOC_VOID_COLOR): IGNORED} | self.listed_names
        self.has_white_background = self.listed_names.get(WHITE) == BACKGROUND
        self.inverted_labels: set[str] = set()
        self.value_sets: dict[frozenset[int], Path] = {}  # The values of each semantic mask, with an example file.
        self.border_fractions: dict[str | None, list[float]] = defaultdict(list)  # By binary class; None for white.

    @property
    def observed_values(self) -> dict[int, Path]:
        return {value: path for values, path in self.value_sets.items() for value in values}

    def _resolve_value(self, value: int) -> str:
        if value in self.names_by_value:
            return self.names_by_value[value]
        return IGNORED if self.label_map.classes or is_packed_color(value) or value < 0 else f"class_{value}"

    def _load_binary_mask(self, path: Path, label: str) -> dict[str, Array]:
        mask = load_binary_mask(path, self.has_white_background or label in self.inverted_labels)
        self.border_fractions[label].append(_compute_border_fraction(mask))
        return {label: mask}

    def load_class_masks(self, file: MaskFile) -> dict[str, Array]:
        """Return the boolean (height, width) mask of each class in `file`, of `BACKGROUND` and of `IGNORED`."""
        if file.label is not None and (label := self.label_map.find_name(file.label)) is not None:
            return self._load_binary_mask(file.path, label)
        class_count = len(self.label_map.classes)
        if file.label is not None and not class_count:
            return self._load_binary_mask(file.path, file.label)
        values = load_mask(file.path, self.encoding)
        names = {value: self._resolve_value(value) for value in find_unique_values(values)}
        if file.label is not None and set(names.values()) - {BACKGROUND} == {IGNORED} and class_count > 1:
            return self._load_binary_mask(file.path, file.label)  # The label map describes other masks.
        self.value_sets.setdefault(frozenset(names), file.path)
        self.border_fractions[None].append(_compute_border_fraction(values == WHITE))
        class_masks: dict[str, Array] = {}
        for value, name in names.items():
            class_masks[name] = class_masks[name] | (values == value) if name in class_masks else values == value
        return class_masks

    def _add_issue(self, severity: Severity, path: Path | None, message: str, hint: str) -> None:
        self.parsed.add_issue(severity, path or self.root, message, hint, kind=IssueKind.CLASS)

    def _infer_white_background(self, label: str | None) -> bool:
        """Return whether white is the background in the binary masks of `label` or, if None, in the semantic masks."""
        fraction = fmean(self.border_fractions[label])
        if WHITE in self.listed_names or fraction <= MAX_FOREGROUND_BORDER_FRACTION:
            return False
        observation = f"White covers {fraction:.0%} of the border of the {label + ' ' if label else ''}masks"
        if self.label_map.has_explicit_values and self.listed_names.get(0) == BACKGROUND and label is not None:
            self._add_issue("warning", None, f"{observation}, but the label map has 0 as background.", _POLARITY_HINT)
            return False
        if fraction < MIN_BACKGROUND_BORDER_FRACTION:
            self._add_issue("error", None, f"{observation}, so it may be the background.", _POLARITY_HINT)
            return False
        self._add_issue("warning", None, f"{observation}, so it is read as the background.", _POLARITY_HINT)
        return True

    def _infer_black_and_white(self) -> None:
        """Assign the only class to white or black in single-class masks, and detect a white background in others."""
        values = self.observed_values.keys()
        is_single_class = len(self.label_map.classes) <= 1
        only_class = next(iter(self.label_map.classes), DEFAULT_CLASS)
        has_black_background = 0 in values and self.names_by_value[0] == BACKGROUND
        if is_single_class and values <= {0, WHITE}:
            if self.has_white_background or self._infer_white_background(None):
                self.names_by_value |= {WHITE: BACKGROUND, 0: only_class}
            elif WHITE not in self.listed_names:
                self.names_by_value[WHITE] = only_class
        elif (
            is_single_class
            and values <= {0, 1, WHITE}
            and not any({1, WHITE} <= value_set for value_set in self.value_sets)
        ):
            self.names_by_value[WHITE] = self.listed_names.get(WHITE, self._resolve_value(1))  # Mixed bit depths.
        elif not has_black_background and self._infer_white_background(None):
            self.names_by_value[WHITE] = BACKGROUND

    def infer_conventions(self) -> bool:
        """Update the meaning of black and white after all masks were loaded. Return whether it has changed."""
        previous_names = dict(self.names_by_value)
        if WHITE in self.observed_values:
            self._infer_black_and_white()
        labels = [label for label in self.border_fractions if label not in (None, BACKGROUND, IGNORED)]
        self.inverted_labels = {label for label in labels if label and self._infer_white_background(label)}
        return bool(self.inverted_labels) or self.names_by_value != previous_names

    def report_issues(self) -> bool:
        """Report a label map that is unusable or incomplete. Return whether any value has no class."""
        label_map = self.label_map
        names = {value: self._resolve_value(value) for value in self.observed_values}
        if names and label_map.error:
            message = f"This file may name the classes, but is not understood: {label_map.error}."
            self._add_issue("error", label_map.path, message, _LABEL_MAP_HINT)
            return True
        if names and label_map.possible_path:
            hint = "If it does, rename it so that its name contains `classes`."
            self._add_issue(
                "warning", label_map.possible_path, "This file may name the classes, but is not used.", hint
            )
        is_one_based = label_map.classes and 0 not in label_map.names_by_id and not label_map.has_explicit_values
        if is_one_based and label_map.classes[-1] not in {*names.values(), *self.border_fractions}:
            message = f"No mask has the last class, {label_map.classes[-1]}, so the first name may be the background's."
            self._add_issue("error", None, message, "Make `background` the first line of the class list.")
        unlisted_values = [
            value for value in sorted(names) if value not in self.names_by_value and names[value] == IGNORED
        ]
        for value in unlisted_values:
            if is_packed_color(value):
                message = f"The color {unpack_color(value)} has no class."
                self._add_issue("error", self.observed_values[value], message, _LABEL_MAP_HINT)
            else:
                message = f"The value {value} has no class, so its pixels are ignored."
                self._add_issue("warning", self.observed_values[value], message, _LABEL_MAP_HINT)
        return bool(unlisted_values)
