import pytest
import tiny

from spatialcontext.data.validation import assign_roles
from spatialcontext.reporting.controls import ControlComparison, describe_context_effect
from spatialcontext.reporting.methods_paragraph import format_methods_paragraph
from spatialcontext.reporting.overview import format_overview
from spatialcontext.reporting.summary import Analysis, summarize_analysis
from spatialcontext.runs.methods import MethodResults, match_folds
from spatialcontext.tasks.detection.recipes import QUICK, STRONG
from spatialcontext.tasks.detection.report_sections import NO_PRIOR, SHUFFLED_PRIOR
from spatialcontext.tasks.registry import DETECTION

BOX = [0, 0, 40, 40]
FAR_BOX = [100, 0, 140, 40]


def analyze_boxes(boxes_by_frame):
    """Score the predicted boxes of two folds of frames, each of which is a video with one target."""
    frames = [tiny.build_frame(index, index, [BOX], [0], class_count=1) for index in range(len(boxes_by_frame))]
    dataset = tiny.build_dataset(frames)
    predictions = {
        frame: tiny.build_findings(boxes, [0] * len(boxes), [0.9] * len(boxes), class_count=1)
        for frame, boxes in zip(frames, boxes_by_frame, strict=True)
    }
    videos = [frame.video for frame in frames]
    folds = {0: videos[: len(videos) // 2], 1: videos[len(videos) // 2 :]}
    method = MethodResults("model", [match_folds(predictions, dataset, folds, DETECTION.evaluator)])
    analysis = Analysis(DETECTION.evaluator, dataset, folds, assign_roles(dataset, frames), [method])
    return analysis, summarize_analysis(analysis)


@pytest.mark.parametrize(("boxes", "expected"), [([BOX, FAR_BOX], 0.75), ([FAR_BOX], 0.5), ([], 0.5)])
def test_failing_fold_lowers_precision(boxes, expected):
    _, summary = analyze_boxes([[BOX]] * 3 + [boxes] * 3)
    assert summary.primary_scores["precision"] == expected


@pytest.mark.parametrize(("boxes", "is_reported"), [([BOX], False), ([FAR_BOX], True), ([], True)])
def test_fold_without_true_positives_is_reported(boxes, is_reported):
    analysis, summary = analyze_boxes([[BOX]] * 3 + [boxes] * 3)
    overview = " ".join(format_overview(analysis, summary, DETECTION.report_sections, []))
    assert ("no c0 at all in 1" in overview) == is_reported
    assert ("no c0 in 1 of 2 folds" in " ".join(summary.notes)) == is_reported


@pytest.mark.parametrize(("video_count", "has_intervals"), [(2, False), (6, True)])
def test_methods_mention_bootstrap_only_with_intervals(video_count, has_intervals):
    methods = format_methods_paragraph(*analyze_boxes([[BOX]] * video_count), DETECTION.report_sections)
    assert ("bootstrap" in methods) == has_intervals


@pytest.mark.parametrize(("conclusion", "disagrees"), [("better", False), ("no_difference", True), ("worse", True)])
def test_disagreeing_controls(conclusion, disagrees):
    comparisons = [ControlComparison("a", NO_PRIOR, "better"), ControlComparison("b", SHUFFLED_PRIOR, conclusion)]
    assert ("disagree" in describe_context_effect("The prior", comparisons)) == disagrees


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        (STRONG, None),
        (STRONG.replace_fields(prior_strength=1.0), None),
        (STRONG.replace_fields(prior_strength=0.0), NO_PRIOR),
        (STRONG.replace_fields(shuffled_prior=True), SHUFFLED_PRIOR),
        (QUICK.replace_fields(prior_strength=0.0), None),
    ],
)
def test_control_differs_only_in_prior(candidate, expected):
    assert DETECTION.report_sections.identify_control(STRONG, candidate) == expected
