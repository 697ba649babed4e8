import pytest
import tiny

from spatialcontext.reporting.sections import ErrorKind
from spatialcontext.structures import masks
from spatialcontext.tasks.detection.evaluator import DetectionEvaluator
from spatialcontext.tasks.detection.report_sections import DetectionReportSections

BOX = [0, 0, 40, 40]
FAR_BOX = [100, 0, 140, 40]


def find_errors(frame, predictions):
    fold_matches = DetectionEvaluator().match_predictions([frame], [predictions], ["c0", "c1", "c2"])
    fold_matches.thresholds = [0.5] * 3
    return list(DetectionReportSections().find_errors([frame], fold_matches))


@pytest.mark.parametrize(
    ("boxes", "scores", "expected"),
    [
        ([], [], [ErrorKind.MISS]),
        ([BOX, FAR_BOX], [0.9, 0.2], []),
        ([BOX], [0.2], [ErrorKind.MISS]),
        ([FAR_BOX], [0.9], [ErrorKind.SPURIOUS, ErrorKind.MISS]),
        ([BOX, BOX], [0.9, 0.8], [ErrorKind.DUPLICATE]),
        ([[0, 0, 40, 19]], [0.9], [ErrorKind.MISLOCALIZED_PREDICTION, ErrorKind.MISLOCALIZED_TARGET]),
    ],
)
def test_error_kinds(boxes, scores, expected):
    errors = find_errors(tiny.build_frame(0, 0, [BOX], [0]), tiny.build_findings(boxes, [0] * len(boxes), scores))
    assert [error.kind for error in errors] == expected


def test_one_box_matches_only_one_target():
    frame = tiny.build_frame(0, 0, [BOX, [0, 0, 40, 36]], [0, 0])
    (error,) = find_errors(frame, tiny.build_findings([BOX], [0], [0.9]))
    assert error.ground_truth.boxes.tolist() == [[0, 0, 40, 36]]


def test_confusion_names_and_draws_other_class():
    confusion, miss = find_errors(tiny.build_frame(0, 0, [BOX], [1]), tiny.build_findings([BOX], [0], [0.9]))
    assert confusion.kind == ErrorKind.CONFUSION
    assert confusion.text == "c0 at 0.90: drawn on the labelled c1"
    assert confusion.ground_truth.names == ["c1"]
    assert miss.text == "c1 missed: c0 is predicted on it"
    assert miss.predictions.names == ["c0"]


@pytest.mark.parametrize(
    ("target_mask_box", "expected"), [([0, 0, 40, 20], ErrorKind.CONFUSION), ([0, 20, 40, 40], ErrorKind.SPURIOUS)]
)
def test_masks_decide_confusion(target_mask_box, expected):
    frame = tiny.build_frame(0, 0, [BOX], [1])
    frame.ground_truth.outlines = [masks.from_box(target_mask_box, frame.width, frame.height)]
    predicted_mask = masks.from_box([0, 0, 40, 10], frame.width, frame.height)
    assert find_errors(frame, tiny.build_findings([BOX], [0], [0.9], [predicted_mask]))[0].kind == expected
