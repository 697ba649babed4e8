"""A paper's qualitative figure: the frame, the ground truth and each method, for the best, median and worst case."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import batched
from statistics import fmean
from typing import NamedTuple

import numpy as np

from spatialcontext.data.dataset import Frame, sample_evenly
from spatialcontext.metrics.matches import FoldMatches
from spatialcontext.reporting.summary import Analysis
from spatialcontext.runs.methods import MethodResults
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.structures.images import load_rgb
from spatialcontext.visualization.drawing import blur_image, draw_instances, get_color, resize_with_findings

MAX_METHODS = 6
MAX_FRAMES_PER_CASE = 20  # For the ranking.
MAX_CASES = 500
PANEL_SIDE = 640  # The longer side, in pixels.
PANEL_WIDTH = 2.0  # In inches.
LINE_THICKNESS = 3


class CaseExample(NamedTuple):
    frame: Frame
    predictions: list[Findings]  # Of each method, at its thresholds.
    scores: list[float]  # The `compute_frame_dice` of each.

    @property
    def mean_score(self) -> float:
        return fmean(self.scores)


def _merge_class(findings: Findings, label: int, frame: Frame) -> masks.Rle | None:
    instances = findings.take(findings.labels == label)
    pairs = zip(instances.outlines, instances.boxes, strict=True)
    rles = [rle or masks.from_box(box, frame.width, frame.height) for rle, box in pairs]
    return masks.union(rles) if rles else None


def compute_frame_dice(frame: Frame, predictions: Findings) -> float:
    """Return the mean Dice of the classes that are annotated or predicted. An instance without a mask fills its box."""
    scores = []
    for label in {*frame.ground_truth.labels.tolist(), *predictions.labels.tolist()}:
        target, predicted = (_merge_class(findings, label, frame) for findings in (frame.ground_truth, predictions))
        if target and predicted:
            area_sum = masks.get_area(target) + masks.get_area(predicted)
            scores.append(2 * masks.get_intersection_area(target, predicted) / max(1, area_sum))
        elif target or frame.is_exhaustive[label]:
            scores.append(0.0)
    return fmean(scores)


def _group_positive_indices(fold_matches: FoldMatches) -> dict[int, list[int]]:
    """Return, by frame index, the indices of the predictions that reach their threshold."""
    indices_by_frame = defaultdict(list)
    for matches, is_positive in zip(fold_matches.class_matches, fold_matches.predicted_positives, strict=True):
        for frame_index, prediction_index in matches.source_indices[is_positive].tolist():
            indices_by_frame[frame_index].append(prediction_index)
    return defaultdict(list, {index: sorted(indices) for index, indices in indices_by_frame.items()})


def _select_methods(analysis: Analysis) -> list[MethodResults]:
    """Return the primary method and the last of those that it is compared with. A study lists its baselines last."""
    primary, *others = analysis.methods
    compared_names = {name for pair in analysis.pairs for name in pair}
    return [primary, *[method for method in others if method.name in compared_names][1 - MAX_METHODS :]]


def _score_cases(analysis: Analysis) -> list[list[CaseExample]]:
    """Return the examples of each case that has an annotated frame with an image."""
    cases = []
    for fold, frames in analysis.frames_by_fold.items():
        method_matches = [method.runs[0][fold] for method in _select_methods(analysis)]
        method_indices = list(map(_group_positive_indices, method_matches))
        frame_indices_by_case = defaultdict(list)
        for index, frame in enumerate(frames):
            if frame.image and frame.width and len(frame.ground_truth):
                frame_indices_by_case[frame.group_id].append(index)
        for frame_indices in sample_evenly(list(frame_indices_by_case.values()), MAX_CASES):
            examples = []
            for index in sample_evenly(frame_indices, MAX_FRAMES_PER_CASE):
                pairs = zip(method_matches, method_indices, strict=True)
                predictions = [
                    matches.predictions[index].take(np.array(indices[index], int)) for matches, indices in pairs
                ]
                scores = [compute_frame_dice(frames[index], findings) for findings in predictions]
                examples.append(CaseExample(frames[index], predictions, scores))
            cases.append(examples)
    return cases


def select_case_examples(analysis: Analysis) -> dict[str, CaseExample]:
    """Return the median frame of the best, the median and the worst case, by row title.

    Frames and cases are ranked by the mean over all methods, so that the choice favors none of them.
    """
    cases = sorted(_score_cases(analysis), key=lambda examples: -fmean(example.mean_score for example in examples))
    titles = (
        {len(cases) // 2: "Median case", len(cases) - 1: "Worst case", 0: "Best case"} if len(cases) > 1 else {0: ""}
    )
    return {
        titles[index]: sorted(examples, key=lambda example: example.mean_score)[len(examples) // 2]
        for index, examples in enumerate(cases)
        if index in titles
    }


def _draw_panels(example: CaseExample, is_blurred: bool) -> list[Array]:
    layers = [example.frame.ground_truth, *example.predictions]
    image, layers = resize_with_findings(load_rgb(example.frame.image), PANEL_SIDE, *layers)
    if is_blurred:
        return [blur_image(image)] * (1 + len(layers))
    return [image, *(draw_instances(image.copy(), findings, min_thickness=LINE_THICKNESS) for findings in layers)]


def render_case_figure(analysis: Analysis, examples: Mapping[str, CaseExample], ood_frames: Collection[Frame]) -> bytes:
    """Return a PDF with a row for each of `examples`, in which `ood_frames` are blurred."""
    from matplotlib.patches import Patch

    from spatialcontext.visualization.plots import create_plot, get_text_properties

    headings = ["Frame", "Ground truth", *(method.name[:30] for method in _select_methods(analysis))]
    aspect_ratio = max(example.frame.height / example.frame.width for example in examples.values())
    panel_size = (PANEL_WIDTH, PANEL_WIDTH * aspect_ratio + 0.4)
    with create_plot(len(examples) * len(headings), panel_size, len(headings)) as plot:
        for row, (title, example) in zip(batched(plot.axes, len(headings), strict=True), examples.items(), strict=True):
            captions = ["", "", *(f"Dice {score:.2f}" for score in example.scores)]
            for axes, image, caption in zip(
                row, _draw_panels(example, example.frame in ood_frames), captions, strict=True
            ):
                axes.imshow(image, interpolation="none")
                axes.set(xticks=[], yticks=[], xlabel=caption, frame_on=False)
            row[0].set_ylabel(title)
        for axes, heading in zip(plot.axes, headings, strict=False):
            axes.title.set(**get_text_properties(heading))
        layers = [
            findings for example in examples.values() for findings in (example.frame.ground_truth, *example.predictions)
        ]
        labels = sorted({label for findings in layers for label in findings.labels.tolist()})
        classes = analysis.dataset.classes
        plot.add_legend([Patch(color=get_color(label)) for label in labels], [classes[label] for label in labels])
    return plot.pdf
