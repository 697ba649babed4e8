"""The most severe errors, drawn on their frames. The images are patient data, so the report does not include them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from spatialcontext.data.dataset import Frame
from spatialcontext.reporting.overlays import Overlay, encode_blurred, encode_overlays
from spatialcontext.reporting.sections import ErrorExample, ErrorKind, ReportSections
from spatialcontext.reporting.summary import Analysis
from spatialcontext.runs.methods import MethodResults

MAX_EXAMPLES = 12  # In each section.
_BLUE_INDEX, _ORANGE_INDEX, _GREEN_INDEX = 0, 1, 2  # In the drawing palette.
# In page order. A section shows an example of a later kind only after all those of an earlier one.
_KINDS_BY_HEADING = {
    "Worst confusions": [ErrorKind.CONFUSION],
    "Worst false negatives": [ErrorKind.MISS, ErrorKind.MISLOCALIZED_TARGET],
    "Worst false positives": [ErrorKind.SPURIOUS, ErrorKind.MISLOCALIZED_PREDICTION, ErrorKind.DUPLICATE],
}
OodFilter = Callable[[Collection[Frame]], set[Frame]]  # Returns the frames that are out of distribution.


class GallerySection(NamedTuple):
    method_name: str
    heading: str
    counts: dict[ErrorKind, int]  # Of all the method's errors of the section's kinds, whether shown or not.
    examples: list[ErrorExample]


def encode_error_example(example: ErrorExample, ood_frames: Collection[Frame]) -> bytes:
    """Return a JPEG of the example's frame with its instances, or blurred if it is in `ood_frames`."""
    if example.frame in ood_frames:
        return encode_blurred(example.frame)
    # Masks can agree closely while the boxes, which are what is scored, do not.
    with_boxes = example.kind in (ErrorKind.MISLOCALIZED_TARGET, ErrorKind.MISLOCALIZED_PREDICTION)
    is_own_class = example.ground_truth.labels == example.label
    overlays = [
        Overlay(example.ground_truth.take(is_own_class), "labelled ", _GREEN_INDEX, with_boxes),
        Overlay(example.ground_truth.take(~is_own_class), "labelled ", _BLUE_INDEX),
        Overlay(example.predictions, "predicted ", _ORANGE_INDEX, with_boxes),
    ]
    return encode_overlays(example.frame, overlays)


def _get_class_key(example: ErrorExample) -> tuple[int, ...]:
    """Return the example's class, followed by the class that it is confused with, if any."""
    return example.label, *set(example.ground_truth.labels.tolist()) - {example.label}


def _select_most_severe(examples: Iterable[ErrorExample], excluded_frames: Collection[Frame]) -> list[ErrorExample]:
    """Select up to `MAX_EXAMPLES`, each of another frame. Within a kind, classes alternate, and then videos."""
    kind_ranks = {kind: rank for rank, kind in enumerate(ErrorKind)}
    counts_by_class = Counter[tuple[int, ...]]()
    counts_by_video = Counter[str | None]()

    def get_sort_key(example: ErrorExample) -> tuple[float, ...]:
        repeat_counts = counts_by_class[_get_class_key(example)], counts_by_video[example.frame.video]
        return kind_ranks[example.kind], not example.frame.image, *repeat_counts, -example.severity

    selected: list[ErrorExample] = []
    candidates = [example for example in examples if example.frame not in excluded_frames]
    while candidates and len(selected) < MAX_EXAMPLES:
        worst = min(candidates, key=get_sort_key)
        selected.append(worst)
        counts_by_class[_get_class_key(worst)] += 1
        counts_by_video[worst.frame.video] += 1
        candidates = [example for example in candidates if example.frame is not worst.frame]
    return selected


def group_errors(method_name: str, errors: Collection[ErrorExample]) -> Iterator[GallerySection]:
    """Yield a section for each heading that has any of `errors`. No frame is shown twice."""
    shown_frames: set[Frame] = set()
    counts = Counter(error.kind for error in errors)
    for heading, kinds in _KINDS_BY_HEADING.items():
        if section_counts := {kind: counts[kind] for kind in kinds if counts[kind]}:
            examples = _select_most_severe((error for error in errors if error.kind in kinds), shown_frames)
            shown_frames.update(example.frame for example in examples)
            yield GallerySection(method_name, heading, section_counts, examples)


def select_worst_errors(analysis: Analysis, method: MethodResults, sections: ReportSections) -> list[GallerySection]:
    """Return the gallery sections of the first seed of `method`."""
    run = method.runs[0]
    errors = [
        error for fold, frames in analysis.frames_by_fold.items() for error in sections.find_errors(frames, run[fold])
    ]
    return list(group_errors(method.name, errors))


def collect_predicted_ood_frames(analysis: Analysis) -> set[Frame]:
    """Return the frames that the predictions of any method or seed flag as out of distribution."""
    return {
        frame
        for method in analysis.methods
        for run in method.runs
        for fold, frames in analysis.frames_by_fold.items()
        for frame, predictions in zip(frames, run[fold].predictions, strict=True)
        if predictions.foreign
    }
