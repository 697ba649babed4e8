"""The rule that turns frame labels into a verdict on a recording, and `evaluate --verdicts`."""

import csv
import json
import shutil

import numpy as np
import pytest
from videos import grey_frames, write_video

from spatialcontext import evaluate, predict
from spatialcontext.data.formats.verdict_table import read_verdict_table
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import CheckpointError, DataError, LeakageError
from spatialcontext.inference.frame_label_predictor import FrameLabelPrediction, FrameLabelPredictor
from spatialcontext.inference.video.verdicts import VerdictRule
from spatialcontext.metrics.verdicts import Verdict, score_verdicts
from spatialcontext.runs.directory import Run
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.structures.images import load_rgb

RULE = VerdictRule(5, 0, 60, range(60))


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([], []),
        ([[10, 11]], []),
        ([[10, 14]], []),
        ([[10, 15]], [[10, 15]]),
        ([[0, 8], [52, 60]], [[0, 8], [52, 60]]),
        ([[10, 14], [15, 19], [30, 31], [33, 34]], [[10, 19]]),
    ],
)
def test_spikes_are_removed_and_dropouts_bridged(spans, expected):
    assert np.array(RULE.smooth_spans(spans)) == pytest.approx(np.array(expected), abs=0.03)


def test_one_long_frame_is_no_verdict():
    assert VerdictRule(5, 0, 60, range(0, 60, 10)).smooth_spans([[10, 20]]) == []


def test_labels_must_hold_together_for_the_minimum_duration():
    assert RULE.intersect_spans([[[0, 12]], [[9, 30]]]) == []
    assert np.array(RULE.intersect_spans([[[0, 20]], [[9, 30]]])) == pytest.approx(np.array([[9, 20]]))


def test_scores_count_cases_and_not_recordings():
    verdicts = [Verdict("a", True, 10, 14), Verdict("a", False, None, None), Verdict("b", True, 10, 8)]
    scores = score_verdicts([*verdicts, Verdict("c", True, 5, None), Verdict("d", False, None, None)])
    assert (scores.sensitivity.value, scores.sensitivity.count) == (pytest.approx(2 / 3), 3)
    assert scores.specificity.interval == pytest.approx((0.2065, 1), abs=1e-4)  # Wilson's, for 1 of 1.
    assert (scores.timing_error.value, scores.timing_bias.value) == (3, 1)
    assert scores.timing_bias.interval == pytest.approx((1 - 12.706 * 3, 1 + 12.706 * 3), abs=0.01)


@pytest.mark.parametrize(
    "text",
    [
        "recording,reached,time\nop1.mp4,yes,1:30\nop2.mp4,no,\n",
        "\ufeffVideo;reached;Notes;CVS time\r\nop1.mp4;Ja;fine;00:01:30\r\nop2.mp4;0;bleeding;n/a\r\n",
        "file,reached,time_ms,operative time\nop1.mp4,2/3,90000,45\nop2.mp4,1/3,,50\nTotal,,90000,95\n",
    ],
)
def test_table_spellings(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    rows = [row[1:] for row in read_verdict_table(tmp_path / "table.csv")]
    assert rows == [("op1.mp4", {"reached": True}, 90), ("op2.mp4", {"reached": False}, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("video,reached\nop1,yes\nop2,yse\n", "Line 3.*yse"),
        ("video,reached,time\nop1,yes,soon\n", "Line 2.*soon"),
        ("video,surgeon\nop1,A. B.\n", "no column of yes and no"),
    ],
)
def test_invalid_table_names_the_cause(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_verdict_table(tmp_path / "table.csv")


@pytest.fixture
def recordings(tmp_path, monkeypatch):
    """Three recordings at one frame a second, with a model for which all labels are positive in a bright frame."""

    def predict_by_brightness(predictor, images, *_):
        predictions = []
        for image in images:
            frame_labels = dict.fromkeys(predictor.classes, 0.9 if image.mean() > 100 else 0.2 * (image.mean() > 50))
            present = [name for name, value in frame_labels.items() if value]
            findings = Findings(frame_labels=frame_labels, present=present, source=MODEL_SOURCE)
            predictions.append(FrameLabelPrediction(findings, None))
        return predictions

    monkeypatch.setattr(FrameLabelPredictor, "predict_frames", predict_by_brightness)
    dark, *_, bright = grey_frames(10)
    (tmp_path / "in").mkdir()
    for name, seconds in {"op71": range(4, 12), "op72": [3, 9], "op73": range(8, 14)}.items():
        frames = [bright if second in seconds else dark for second in range(14)]
        write_video(tmp_path / "in" / f"{name}.mp4", frames, range(0, 14_000, 1000))
    return tmp_path / "in"


def read_rows(path, key):
    with path.open(encoding="utf-8-sig") as file:
        return {row[key]: row for row in csv.DictReader(file)}


def test_predict_gives_a_verdict_for_each_recording(tmp_path, label_run, recordings):
    predict(label_run, recordings, tmp_path / "out", draw=False)
    summary = read_rows(tmp_path / "out" / "summary.csv", "recording").values()
    assert [row["all together reached"] for row in summary] == ["yes", "no", "yes"]
    assert float(read_rows(tmp_path / "out/op71/verdicts.csv", "label")["all together"]["time"]) == pytest.approx(
        4, abs=0.03
    )
    assert {row["reached"] for row in read_rows(tmp_path / "out/op72/best.csv", "label").values()} == {"no"}
    assert not read_rows(tmp_path / "out/op72/timeline.csv", "structure")
    statistics = predict(label_run, recordings / "op72.mp4", tmp_path / "raw", draw=False, min_duration=0)
    assert statistics["reached"]["all together"] == 3


def test_a_low_threshold_gives_no_verdict_unless_it_is_explicit(tmp_path, label_run, recordings):
    path = write_video(tmp_path / "dim.mp4", [grey_frames(5)[4]] * 10, range(0, 10_000, 1000))
    statistics = predict(label_run, path, tmp_path / "default", draw=False)
    assert statistics["reached"]["all together"] is None
    assert min(statistics["thresholds"].values()) >= 0.5
    assert predict(label_run, path, tmp_path / "explicit", draw=False, threshold=0.1)["reached"]["all together"] == 0


def test_truncated_recording_has_no_negative_verdict(tmp_path, label_run, recordings):
    frames = list(np.random.default_rng(0).integers(0, 90, (40, 48, 64, 3), np.uint8))
    path = write_video(tmp_path / "cut.mp4", frames, range(0, 40_000, 1000), options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert predict(label_run, path, tmp_path / "out", draw=False)["reached"] == {}
    assert {row["reached"] for row in read_rows(tmp_path / "out/verdicts.csv", "label").values()} == {"unknown"}


def test_recording_shorter_than_the_rule_has_no_verdict(tmp_path, label_run, recordings, caplog):
    path = write_video(tmp_path / "op74.mp4", [grey_frames(10)[-1]] * 3, range(0, 3000, 1000))
    assert predict(label_run, path, tmp_path / "out", draw=False)["reached"] == {}
    assert {row["reached"] for row in read_rows(tmp_path / "out/verdicts.csv", "label").values()} == {"unknown"}
    assert "--min-duration" in caplog.text
    (tmp_path / "table.csv").write_text("video,reached\nop74,yes\n")
    with pytest.raises(DataError, match="too short"):
        evaluate(path, label_run, verdicts=tmp_path / "table.csv")


def test_evaluate_scores_the_table(tmp_path, label_run, recordings, cli):
    table = tmp_path / "verdicts.csv"
    table.write_text("video,CVS,time\nop71,yes,0:06\nop72.mp4,no,\nop73,no,\n")
    arguments = ["evaluate", recordings, label_run, "--verdicts", table]
    code, output, _ = cli(*arguments, "--json", "--out", tmp_path / "out")
    scores = json.loads(output)
    values = {key: estimate["value"] for key, estimate in scores["per_class"]["all together"].items()}
    assert code == 0
    assert values == pytest.approx(
        {"sensitivity": 1, "specificity": 0.5, "timing_error": 2, "timing_bias": -2}, abs=0.03
    )
    assert not scores["held_out"]
    assert read_rows(tmp_path / "out" / "verdicts.csv", "recording")["op73.mp4"]["model"] == "yes"
    assert "Specificity" in cli(*arguments)[1]


def test_a_case_of_the_run_is_scored_by_its_held_out_fold(tmp_path, label_run, detector_run, phantom):
    video = Run(label_run).folds[1][0]
    images = [load_rgb(frame.image) for frame in load_annotated_dataset(phantom).frames if frame.video == video]
    for name, expected_error in ((video, None), ("op99", LeakageError)):
        path = write_video(tmp_path / f"{name}.mp4", images, range(0, 5000, 1000))
        table = tmp_path / "verdicts.csv"
        table.write_text(f"video,reached\n{name},no\n")
        if expected_error:
            with pytest.raises(expected_error, match="trained on frames"):
                evaluate(path, label_run, verdicts=table)
        else:
            assert evaluate(path, label_run, verdicts=table)["held_out"]
            with pytest.raises(LeakageError, match="trained on video"):
                evaluate(path, label_run / "final", verdicts=table)
    one_fold_run = shutil.copytree(label_run, tmp_path / "run", ignore=shutil.ignore_patterns("fold-0*"))
    table.write_text(f"video,reached,time\n{video},yes,3\n")
    with pytest.raises(LeakageError, match="one finished fold"):
        evaluate(tmp_path / f"{video}.mp4", one_fold_run, verdicts=table)
    table.write_text(f"video,reached,time\n{video},yes,23:10:00\n")
    with pytest.raises(DataError, match="83400 s, but it lasts"):
        evaluate(tmp_path / f"{video}.mp4", label_run, verdicts=table)
    with pytest.raises(CheckpointError, match="--labels"):
        evaluate(path, detector_run, verdicts=table)
