"""The figure of the best, median and worst case."""

import pytest
import tiny

from spatialcontext.data.validation import ClassRoles
from spatialcontext.reporting.case_figure import render_case_figure, select_case_examples
from spatialcontext.reporting.summary import Analysis, summarize_analysis
from spatialcontext.runs.methods import MethodResults, match_folds
from spatialcontext.tasks.registry import DETECTION


@pytest.fixture
def analysis(tmp_path):
    """Five cases of one frame, in which the prediction is shifted by 0, 10, ... 40 pixels. Another is too weak."""
    frames = [tiny.build_frame(index, index, [[0, 0, 100, 100]], [0]) for index in (3, 0, 4, 1, 2)]
    predictions = {}
    for frame in frames:
        frame.image = tiny.write_image(tmp_path / frame.name, (200, 100))
        boxes = [[10 * frame.id, 0, 100 + 10 * frame.id, 100], [0, 0, 9, 9]]
        predictions[frame] = tiny.build_findings(boxes, [0, 1], [0.9, 0.1])
    dataset = tiny.build_dataset(frames)
    folds = {0: dataset.videos}
    matches = match_folds(predictions, dataset, folds, DETECTION.evaluator)
    method = MethodResults("ours $x", [matches], thresholds=[0.5] * 3)
    analysis = Analysis(DETECTION.evaluator, dataset, folds, ClassRoles([0], [1, 2], []), [method])
    summarize_analysis(analysis)
    return analysis


def test_cases_are_ranked_by_thresholded_predictions(analysis):
    examples = select_case_examples(analysis)
    assert {title: example.frame.id for title, example in examples.items()} == {
        "Best case": 0,
        "Median case": 2,
        "Worst case": 4,
    }
    assert [example.mean_score for example in examples.values()] == pytest.approx([1, 0.8, 0.6])


def test_out_of_distribution_frames_are_blurred(analysis):
    examples = select_case_examples(analysis)
    sharp, blurred = (render_case_figure(analysis, examples, frames) for frames in ([], analysis.dataset.frames))
    assert sharp.startswith(b"%PDF")
    assert len(blurred) < len(sharp) / 3


def test_only_the_gallery_links_the_figure(detector_run):
    assert (detector_run / "gallery.pdf").is_file()
    assert "gallery.pdf" in (detector_run / "gallery.html").read_text()
    assert "gallery.pdf" not in (detector_run / "report.html").read_text() + (detector_run / "paper.tex").read_text()
