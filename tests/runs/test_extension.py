"""`--extends` identifies frames by their images, and reads the current annotations of earlier rounds."""

import shutil
from dataclasses import replace

import pytest
import tiny
from PIL import Image

from spatialcontext import DataError
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.files import write_json
from spatialcontext.options import TrainingOptions
from spatialcontext.runs.directory import Run
from spatialcontext.runs.extension import extend_dataset
from spatialcontext.runs.sources import get_data_sources, load_dataset_with_images
from spatialcontext.tasks.detection.recipes import QUICK
from spatialcontext.training.experiment import prepare_experiment

BOXES = [(1, [4, 4, 40, 30]), (2, [8, 8, 10, 10])]
CORRECTED_BOXES = [(1, [10, 6, 40, 30])]
ROUND_1 = {f"v{video}_{index}.png": (video, BOXES) for video in (1, 2, 3, 4) for index in (0, 1)}


def create_run(path, data, dataset, base_run=None):
    """Create a run directory without training."""
    experiment = prepare_experiment(data, dataset, TrainingOptions(folds=2), path, None)
    earlier_sources = get_data_sources(base_run) if base_run else ()
    settings = replace(experiment, earlier_sources=earlier_sources).build_settings("detector", QUICK, 0)
    with Run(path).acquire_fold_locks([], settings, dataset, experiment.folds, False, {}):
        return Run(path)


@pytest.fixture(params=["digests", "training_fingerprints"])
def run(tmp_path, request):
    """With `training_fingerprints`, it has no digests.json, like a run of version 0.4."""
    data = tiny.write_coco(tmp_path / "round1", ROUND_1)
    dataset = load_annotated_dataset(data)
    run = create_run(tmp_path / "run", data, dataset)
    if request.param == "training_fingerprints":
        (run.path / "digests.json").unlink()
        write_json(
            run.path / "final" / "config.json",
            {"lineage": TrainingFingerprints().merge_frames(dataset.frames).to_json()},
        )
    return run


def extend_run(run, images, directory="round2"):
    dataset = extend_dataset(run, load_annotated_dataset(tiny.write_coco(run.path.parent / directory, images)))
    return {frame.name: frame for frame in dataset.frames}


def copy_image(tmp_path, name, new_name):
    (tmp_path / "round2").mkdir(exist_ok=True)
    shutil.copy(tmp_path / "round1" / name, tmp_path / "round2" / new_name)


@pytest.mark.parametrize("names", [["v1_0.png"], list(ROUND_1)])
def test_reused_names_are_refused(run, names):
    with pytest.raises(DataError, match=r"v1_0\.png"):
        extend_run(run, {name: (ROUND_1[name][0], CORRECTED_BOXES) for name in names})


def test_reused_stem_keeps_both_frames(run):
    assert set(extend_run(run, {"new/v1_0.png": (1, CORRECTED_BOXES)})) == {*ROUND_1, "new/v1_0.png"}


def test_renamed_frame_replaces_original(tmp_path, run):
    copy_image(tmp_path, "v1_0.png", "renamed.png")
    frames = extend_run(run, {"renamed.png": (9, CORRECTED_BOXES)})
    assert set(frames) == set(ROUND_1) - {"v1_0.png"} | {"renamed.png"}
    assert frames["renamed.png"].video == "1"


def test_recompressed_frame_replaces_original(tmp_path, run):
    (tmp_path / "round2").mkdir()
    Image.open(tmp_path / "round1" / "v1_0.png").save(tmp_path / "round2" / "v1_0.jpg", quality=95)
    assert set(extend_run(run, {"v1_0.jpg": (1, CORRECTED_BOXES)})) == set(ROUND_1) - {"v1_0.png"} | {"v1_0.jpg"}


def test_frame_in_other_video_is_refused(tmp_path, run):
    copy_image(tmp_path, "v1_0.png", "moved.png")
    with pytest.raises(DataError, match=r"moved\.png"):
        extend_run(run, {"moved.png": (2, BOXES)})


def test_replaced_image_is_refused_in_addition(tmp_path, run):
    tiny.write_image(tmp_path / "round1" / "v1_0.png", seed=5)
    with pytest.raises(DataError, match=r"v1_0\.png"):
        extend_run(run, {"new.png": (5, BOXES)})


def test_replaced_image_is_refused_in_full_dataset(tmp_path, run):
    tiny.write_image(tmp_path / "round1" / "v1_0.png", seed=5)
    with pytest.raises(DataError, match=r"v1_0\.png"):
        extend_run(run, ROUND_1, "round1")


def test_replaced_image_is_not_audited(tmp_path, run):
    tiny.write_image(tmp_path / "round1" / "v1_0.png", seed=5)
    assert [frame.name for frame in load_dataset_with_images(run).frames if frame.image is None] == ["v1_0.png"]


def test_corrections_to_earlier_export_apply(tmp_path, run):
    changes = {"v1_0.png": (1, CORRECTED_BOXES), "v2_0.png": (2, []), "v3_9.png": (3, BOXES)}
    tiny.write_coco(tmp_path / "round1", ROUND_1 | changes)
    frames = extend_run(run, {"new.png": (5, BOXES)})
    assert list(frames) == [*ROUND_1, "v3_9.png", "new.png"]
    assert frames["v1_0.png"].ground_truth.boxes.tolist() == [[10, 6, 50, 36]]
    assert len(frames["v2_0.png"].ground_truth) == 0


@pytest.mark.parametrize("skip_empty", [False, True])
def test_latest_round_takes_precedence(tmp_path, run, skip_empty):
    copy_image(tmp_path, "v1_0.png", "v1_0.png")
    copy_image(tmp_path, "v1_1.png", "v1_1.png")
    images = {"v1_0.png": (1, CORRECTED_BOXES), "v1_1.png": (1, []), "empty.png": (1, [])}
    data = tiny.write_coco(tmp_path / "round2", images)
    second_run = create_run(
        tmp_path / "run2", data, extend_dataset(run, load_annotated_dataset(data, skip_empty=skip_empty)), run
    )
    tiny.write_coco(tmp_path / "round1", ROUND_1 | {"v4_0.png": (4, CORRECTED_BOXES)})
    frames = extend_run(second_run, {"new.png": (5, BOXES)}, "round3")
    assert frames["v1_0.png"].ground_truth.boxes.tolist() == [[10, 6, 50, 36]]
    assert frames["v4_0.png"].ground_truth.boxes.tolist() == [[10, 6, 50, 36]]
    assert len(frames["v1_1.png"].ground_truth) == (2 if skip_empty else 0)
