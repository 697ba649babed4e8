"""`distill`: a student of the shared detector run, and recordings with planted overlaps."""

import json
import shutil
from collections import defaultdict

import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file
from videos import write_video

from spatialcontext import (
    distill,
    evaluate,
    export,
    load_predictor,
    make_phantom,
    push,
    train_classifier,
    train_detector,
)
from spatialcontext.annotation.unlabelled_sources import assign_cases
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.phantom import generate_phantom_frames
from spatialcontext.errors import CheckpointError, DataError, LeakageError, OptionError, OutputConflictError
from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.options import DistillOptions
from spatialcontext.runs.directory import Run
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.detection.student import StudentTrainingModule
from spatialcontext.tasks.detection.teacher import Teacher
from spatialcontext.training.loop import Trainer

SIZE = (100, 60)


def write_recordings(directory, names, frame_count=4):
    """Write one recording for each of `names`, with phantom frames that the labelled data does not have."""
    directory.mkdir(exist_ok=True)
    images = iter(generate_phantom_frames(len(names) * frame_count, SIZE)[::-1])
    for name in names:
        frames = [next(images)[:, ::-1].copy() for _ in range(frame_count)]
        write_video(directory / f"{name}.mp4", frames, range(0, 1000 * frame_count, 1000))
    return directory


@pytest.fixture(scope="module")
def video_ids(detector_run):
    return Run(detector_run).read_dataset().videos


@pytest.fixture(scope="module")
def recordings(build_shared, video_ids):
    return build_shared("unlabelled", lambda directory: write_recordings(directory, [*video_ids, "77"]))


@pytest.fixture(scope="module")
def options(models):
    return {"init": models["dino"], "epochs": 1, "size": (48, 80), "overrides": tiny.SMALL_HEAD, "count": 21}


@pytest.fixture(scope="module")
def student_run(build_shared, detector_run, recordings, options):
    def build(directory):
        distill(detector_run, recordings, directory, **options | {"epochs": 8, "learning_rate": 4e-3})

    return build_shared("student", build)


@pytest.fixture
def fast_options(options):
    return options | {"fold": 0, "controls": False, "max_steps": 2}


def test_report_compares_student_teacher_and_control(student_run, detector_run):
    metrics = tiny.read_json(student_run / "metrics.json")
    assert metrics["held_out"]
    assert metrics["controls"]["teacher"]["map_50"] == tiny.read_json(detector_run / "metrics.json")["map_50"]
    assert {comparison["a"] for comparison in metrics["comparisons"]} == {"teacher", "labels alone"}
    assert Run(student_run).folds == Run(detector_run).folds
    student, control = (Run(path).read_result(0) for path in (student_run, student_run / "controls/labels-alone"))
    assert student.history[-1][0] == control.history[-1][0]
    assert control.distillation is None


def test_card_and_methods_name_teacher_and_frame_count(student_run):
    frame_count = Run(student_run).read_result("final").distillation.frame_count
    assert 14 <= frame_count <= 21
    card = (student_run / "final" / "README.md").read_text()
    assert f"{frame_count} model-labelled frames of 7 videos" in card
    assert "under the recipe `strong`" in card
    assert ".mp4" not in card + (student_run / "final" / "config.json").read_text()
    methods = " ".join((student_run / "methods.tex").read_text().split())
    assert "15 human-labelled frames" in methods
    assert "model-labelled frames for each fold" in methods
    assert "had equally many steps" in methods
    assert "compared with the human labels alone" in (student_run / "report.html").read_text()


def test_student_is_a_single_pass_detector_and_context(student_run, phantom, label_options, tmp_path):
    predictor = load_predictor(student_run)
    assert predictor.config.close_up is None
    assert predictor(next(phantom.parent.glob("images/*")), 0).masks[0].shape == SIZE[::-1]
    options = label_options | {"context": student_run, "fold": 0, "controls": False}
    assert train_classifier(phantom, tmp_path, **options)["held_out"]


@pytest.mark.slow
def test_student_export_matches_its_checkpoint(student_run, phantom, tmp_path):
    export(student_run, tmp_path / "export")
    image = min(phantom.parent.glob("images/*"))
    expected = load_predictor(student_run, exact=True)(image, 0)
    assert load_predictor(tmp_path / "export")(image, 0).scores == pytest.approx(expected.scores, abs=1e-3)


def test_student_push_has_no_control_or_unlabelled_frame(hub, student_run):
    assert push(student_run, "lab/student") == ["lab/student-fold-0", "lab/student-fold-1", "lab/student"]
    assert b"model-labelled frames" in hub.files["lab/student"]["README.md"]
    for files in hub.files.values():
        assert [name for name in files if name.endswith((".png", ".jpg", ".npy"))] in ([], ["prior.png"])
        assert [name for name, content in files.items() if b".mp4" in content and name.endswith((".json", ".md"))] == []


def test_fold_sees_only_its_teacher_and_no_held_out_case(detector_run, recordings, options, tmp_path, monkeypatch):
    videos_by_teacher = defaultdict(set)
    trained_videos = []
    label_frames, initialize = Teacher.label_frames, StudentTrainingModule.__init__

    def record_labelling(teacher, frames, description):
        videos_by_teacher[tuple(path.name for path in teacher.checkpoints)] |= {frame.video for frame in frames}
        return label_frames(teacher, frames, description)

    def record_training(module, base_module, frames, *arguments):
        trained_videos.append({frame.video for frame in frames})
        assert 2 * sum(frame.ground_truth.is_prediction for frame in frames) == len(frames)
        initialize(module, base_module, frames, *arguments)

    monkeypatch.setattr(Teacher, "label_frames", record_labelling)
    monkeypatch.setattr(StudentTrainingModule, "__init__", record_training)
    distill(detector_run, recordings, tmp_path, **options, max_steps=1, final=False, controls=False)
    folds = Run(detector_run).folds
    expected = [{*folds[1], "77"}, {*folds[0], "77"}]
    assert videos_by_teacher == {("fold-0",): expected[0], ("fold-1",): expected[1]}
    assert trained_videos == expected


def test_patient_table_excludes_recording_of_held_out_patient(detector_run, fast_options, tmp_path):
    folds = Run(detector_run).folds
    recordings = write_recordings(tmp_path / "in", ["first", "second", "third"])
    rows = ["file,video,patient", f"first.mp4,{folds[0][0]},A", "second.mp4,90,A", "third.mp4,91,B"]
    (tmp_path / "ids.csv").write_text("\n".join(rows))
    distill(detector_run, recordings, tmp_path / "out", **fast_options, videos=tmp_path / "ids.csv")
    assert Run(tmp_path / "out").read_result(0).distillation.video_count == 1

    (tmp_path / "ids.csv").write_text("\n".join(rows).replace(",90,", f",{folds[1][0]},"))
    with pytest.raises(LeakageError, match="different folds"):
        distill(detector_run, recordings, tmp_path / "other", **fast_options, videos=tmp_path / "ids.csv")


def test_new_ids_need_evidence(detector_run, fast_options, tmp_path):
    recordings = write_recordings(tmp_path / "in", ["op70", "op71"])
    with pytest.raises(LeakageError, match=r"op70\.mp4.*--other-cases"):
        distill(detector_run, recordings, tmp_path / "out", **fast_options)
    assert not (tmp_path / "out").exists()
    assert distill(detector_run, recordings, tmp_path / "out", **fast_options, other_cases=True)["held_out"]


@pytest.mark.parametrize(
    ("names", "patients", "table", "expected"),
    [
        (["op1", "op2", "op3"], None, None, ["op1", "op2", "op3"]),
        (["op1", "op2", "highlights"], None, None, "highlights.mp4 is of a held-out case"),
        (["a", "b"], None, "file,video\na.mp4,7\nb.mp4,8", "a.mp4 is of a held-out case"),
        (["op1", "op2", "op3"], ["A", "B"], None, "no patient id"),
        (["B"], ["A", "B"], None, ["op2"]),
        (["a", "b"], ["op2", "op9"], "file,video,patient\na.mp4,op1,op2\nb.mp4,op2,op9", ["op1", "op2"]),
    ],
)
def test_case_assignment(tmp_path, names, patients, table, expected):
    frames = [tiny.build_frame(index, f"op{index + 1}", patient=patients and patients[index]) for index in (0, 1)]
    paths = sorted(write_recordings(tmp_path / "in", names, frame_count=2).iterdir())
    (tmp_path / "ids.csv").write_text(table or "")
    options = DistillOptions(videos=table and str(tmp_path / "ids.csv"))
    arguments = (tmp_path / "in", paths, tiny.build_dataset(frames), {0: ["op1"], 1: ["op2"]}, options)
    if isinstance(expected, str):
        with pytest.raises(LeakageError, match=expected):
            assign_cases(*arguments)
    else:
        assert [source.case_id for source in assign_cases(*arguments)] == expected


def test_ambiguous_names_are_refused(detector_run, fast_options, tmp_path):
    recordings = write_recordings(tmp_path / "in", ["op70_1", "op70_2"])
    with pytest.raises(LeakageError, match="one operation or two"):
        distill(detector_run, recordings, tmp_path / "out", **fast_options, other_cases=True)


@pytest.mark.parametrize("as_video", [False, True])
def test_held_out_frames_under_another_name_are_refused(detector_run, phantom, fast_options, tmp_path, as_video):
    held_out = Run(detector_run).folds[0][0]
    images = [load_rgb(frame.image) for frame in load_annotated_dataset(phantom).frames if frame.video == held_out]
    (tmp_path / "in").mkdir()
    if as_video:
        write_video(tmp_path / "in" / "op70.mp4", images, range(0, 5000, 1000))
    else:
        for index, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / "in" / f"case70_frame{index}.png")
        tiny.write_image(tmp_path / "in" / "masks" / "0.png")  # It has no case id, and is not a frame.
    with pytest.raises(LeakageError, match=f"which is of video {held_out}"):
        distill(detector_run, tmp_path / "in", tmp_path / "out", **fast_options, other_cases=True)


def test_unlabelled_case_is_not_scored_as_held_out(student_run, tmp_path):
    annotations = make_phantom(tmp_path, videos=2, frames=2, size=SIZE, seed=11)
    content = tiny.read_json(annotations)
    for image in content["images"]:
        image["video_id"] = "77"
    annotations.write_text(json.dumps(content))
    with pytest.raises(LeakageError, match="trained on video 77"):
        evaluate(annotations, student_run / "fold-0")


def test_out_of_distribution_frames_are_left_out(detector_run, recordings, fast_options, tmp_path, monkeypatch):
    monkeypatch.setattr(DetectionPredictor, "is_out_of_distribution", lambda *_: True)
    with pytest.raises(DataError, match="out of distribution"):
        distill(detector_run, recordings, tmp_path, **fast_options)


def test_resume_reuses_labels_and_is_exact(detector_run, recordings, fast_options, tmp_path, monkeypatch):
    options = fast_options | {"max_steps": 12, "epochs": 2, "cache": tmp_path / "cache"}
    distill(detector_run, recordings, tmp_path / "expected", **options)
    train_step = Trainer.train_step

    def fail_at_step_11(trainer):
        if trainer.step == 11:
            raise KeyboardInterrupt
        return train_step(trainer)

    monkeypatch.setattr(Teacher, "_load_predictor", lambda _: pytest.fail("The labels are cached."))
    with monkeypatch.context() as patches:
        patches.setattr("spatialcontext.training.loop.SAVE_INTERVAL_SECONDS", 0)
        patches.setattr(Trainer, "train_step", fail_at_step_11)
        with pytest.raises(KeyboardInterrupt):
            distill(detector_run, recordings, tmp_path / "out", **options)
    with pytest.raises(OutputConflictError, match="--resume"):
        distill(detector_run, recordings, tmp_path / "out", **options)
    with pytest.raises(OutputConflictError, match="count was 21"):
        distill(detector_run, recordings, tmp_path / "out", **options | {"count": 9}, resume=True)
    distill(detector_run, recordings, tmp_path / "out", **options, resume=True)
    expected, weights = (load_file(tmp_path / name / "fold-0/model.safetensors") for name in ("expected", "out"))
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_fold_teachers_label_for_final_student(detector_run, recordings, fast_options, tmp_path):
    teacher = shutil.copytree(detector_run, tmp_path / "teacher", ignore=shutil.ignore_patterns("final*"))
    distill(teacher, recordings, tmp_path / "out", **fast_options | {"fold": "final"})
    assert Run(tmp_path / "out").read_result("final").distillation.teacher_count == 2


def test_invalid_runs_are_refused(student_run, detector_run, classifier_run, phantom, recordings, options, tmp_path):
    with pytest.raises(CheckpointError, match="train detector"):
        distill(classifier_run, recordings, tmp_path, **options)
    with pytest.raises(OutputConflictError, match="another run"):
        distill(detector_run, recordings, detector_run, **options)
    with pytest.raises(DataError, match="no recording and no image"):
        distill(detector_run, tmp_path, tmp_path / "out", **options)
    with pytest.raises(OptionError, match="is a student"):
        train_detector(phantom, tmp_path / "extended", extends=student_run)


def test_command(detector_run, recordings, models, cli, tmp_path):
    arguments = ["--init", models["dino"], "--size", 48, 80, "--max-steps", 1, "--fold", 1, "--count", 7]
    code, _, log = cli("distill", detector_run, recordings, "--out", tmp_path, *arguments)
    assert code == 0
    assert "2 model(s) to train. Estimated time:" in log
