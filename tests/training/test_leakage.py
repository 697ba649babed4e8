"""The evidence for "never trained on", checked without training."""

import shutil
from dataclasses import replace

import pytest
import tiny
from saved_formats import FORMATS_DIRECTORY

from modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import LeakageError, Refusal
from spatialcontext.files import write_json
from spatialcontext.runs.directory import Run
from spatialcontext.runs.migrations import migrate_result_from_1
from spatialcontext.training.experiment import FoldJob
from spatialcontext.training.leakage import TrainingSplit, check_context, check_evaluation, check_initialization


@pytest.fixture
def job(detector_run):
    """The job of fold 0 of `detector_run`, without images or a device."""
    run = Run(detector_run)
    frames = run.read_dataset().frames
    training_frames = [frame for frame in frames if frame.video not in run.folds[0]]
    validation_frames = [frame for frame in frames if frame.video in run.folds[0]]
    return FoldJob("fold-0", training_frames, validation_frames, seed=0, device_context=None, split_id=0)


def make_new_frames(frames, prefix=""):
    """Return frames with unknown images, whose video ids are `prefix` plus those of `frames`."""
    return [tiny.build_frame(frame.id, prefix + frame.video) for frame in frames]


def check_checkpoints(run, names, frames, other_cases=False):
    checkpoints = [run / name for name in names]
    return check_evaluation(
        checkpoints, list(map(TrainingFingerprints.from_checkpoint, checkpoints)), frames, other_cases
    )


def test_one_frame_of_training_video_is_refused(detector_run, job):
    with pytest.raises(LeakageError, match="--other-cases"):
        check_checkpoints(detector_run, ["fold-0"], make_new_frames(job.training_frames[:1]))


def test_same_fold_is_evidence(detector_run, job):
    assert check_checkpoints(detector_run, ["fold-0"], make_new_frames(job.validation_frames))


def test_each_ensemble_member_is_checked(detector_run, job):
    with pytest.raises(LeakageError, match="--other-cases"):
        check_checkpoints(detector_run, ["fold-0", "fold-1"], make_new_frames(job.validation_frames))


def test_different_ids_are_no_evidence(detector_run, job):
    assert not check_checkpoints(detector_run, ["final"], make_new_frames(job.training_frames, "renamed"))


def test_statement_overrides_ids(detector_run, job):
    assert check_checkpoints(detector_run, ["final"], make_new_frames(job.training_frames), other_cases=True)


def test_statement_does_not_override_content(detector_run, job):
    with pytest.raises(LeakageError):
        check_checkpoints(detector_run, ["final"], job.training_frames[:1], other_cases=True)


def test_patient_ids_overlap():
    training_split = TrainingSplit([tiny.build_frame(1, "a", patient="P1")])
    assert training_split.find_id_overlap([tiny.build_frame(2, "b", patient="p1")]) == "patient p1"


def test_disproved_statement_is_no_evidence(detector_run, job):
    job = replace(job, validation_frames=make_new_frames(job.validation_frames))
    assert not check_initialization("init", detector_run / "final", job, unrelated_init=True)


def test_training_outside_run_is_no_evidence(tmp_path, detector_run, job):
    checkpoint = shutil.copytree(detector_run, tmp_path / "run") / "fold-0"
    assert check_initialization("init", checkpoint, job, unrelated_init=False)
    model = GSPDabDetrForObjectDetection.from_pretrained(checkpoint).train()
    pixel_values, labels = tiny.build_batch()
    model(pixel_values, labels=labels)
    model.save_pretrained(checkpoint)
    assert not check_initialization("init", checkpoint, job, unrelated_init=False)


def test_checkpoint_without_fingerprints(tmp_path, detector_run, job):
    checkpoint = shutil.copytree(detector_run, tmp_path / "run") / "final"
    write_json(checkpoint / "config.json", tiny.read_json(checkpoint / "config.json") | {"lineage": None})
    with pytest.raises(LeakageError):
        check_initialization("init", checkpoint, job, unrelated_init=False)
    moved = shutil.move(checkpoint, tmp_path / "moved")
    assert not check_initialization("init", moved, job, unrelated_init=False)


def test_training_recording_is_refused(tmp_path, detector_run, job):
    run = shutil.copytree(detector_run, tmp_path / "run")
    recording_cases = {"recording": job.training_frames[0].video}
    write_json(run / "labels.json", tiny.read_json(run / "labels.json") | {"recording_cases": recording_cases})
    job = replace(job, validation_frames=[tiny.build_frame(1, "renamed", recording_digest="recording")])
    with pytest.raises(LeakageError):
        check_checkpoints(run, ["fold-0"], job.validation_frames, other_cases=True)
    with pytest.raises(LeakageError, match="renamed"):
        check_initialization("init", run / "fold-0", job, unrelated_init=True)


@pytest.mark.parametrize(("case_status", "expected"), [("verified", True), ("unverified", False)])
def test_context_claim_needs_verified_cases(detector_run, job, case_status, expected):
    job = replace(job, validation_frames=[tiny.build_frame(1, "new", case_status=case_status)])
    assert check_context(Run(detector_run), job) == expected


def test_context_refuses_unresolved_recording(detector_run, job):
    job = replace(job, validation_frames=[tiny.build_frame(1, "new", recording="new.mp4", case_status="unresolved")])
    with pytest.raises(Refusal, match=r"new\.mp4"):
        check_context(Run(detector_run), job)


def test_context_refuses_renamed_training_frame(detector_run, job):
    job = replace(job, validation_frames=[replace(job.training_frames[0], video="new")])
    with pytest.raises(LeakageError, match="video new"):
        check_context(Run(detector_run), job)


def test_stored_color_statistics_are_dropped():
    stored = tiny.read_json(FORMATS_DIRECTORY / "2" / "run" / "final" / "config.json")["lineage"]
    assert stored.pop("palettes")
    assert TrainingFingerprints.from_checkpoint(FORMATS_DIRECTORY / "2" / "run" / "final").to_json() == stored


@pytest.mark.parametrize(("start", "expected"), [("yolo26m.pt", True), ("yolo_finetuned.pt", False)])
def test_format_1_claim_needs_published_weights(start, expected):
    assert migrate_result_from_1({"start": start})["is_held_out"] == expected
