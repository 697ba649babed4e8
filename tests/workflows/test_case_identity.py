"""The case ids of `pick` reach every later command."""

import csv
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import tiny
from videos import write_video

from spatialcontext import pick, train_classifier, train_detector
from spatialcontext.data.case_alignment import check_case_status
from spatialcontext.data.folds import extend_folds
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.phantom import generate_phantom_frames
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.data.validation import ClassRoles
from spatialcontext.errors import LeakageError, Refusal
from spatialcontext.files import write_json
from spatialcontext.options import TrainClassifierOptions
from spatialcontext.runs.directory import Run
from spatialcontext.runs.records import RunSettings, labels_to_json
from spatialcontext.tasks.registry import FRAME_LABELS

NAMES = ["smith/chole_914.mp4", "jones/chole_17.mp4", "brown/chole_5.mp4"]


def write_recordings(directory, names, start=0):
    scenes = generate_phantom_frames(16, (64, 48))
    for index, name in enumerate(names, start):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(directory / name, scenes[4 * index : 4 * index + 4], range(0, 4000, 1000))
    return directory


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def annotate_frames(directory):
    images = {f"images/{path.name}": (None, [(1, [4, 4, 20, 20])]) for path in sorted(directory.glob("images/*"))}
    return tiny.write_coco(directory, images, name="export.json")


def write_detector_run(path, dataset):
    """Write a run's files without weights, with one fold for each case."""
    settings = RunSettings(
        task="detector", recipe={}, seed=0, anchors=(), train_share=1, official=False, roles=ClassRoles([], [], []),
        fingerprint="", source=None, licence=None, synthetic=True, independent=False,
    )  # fmt: skip
    write_json(path / "settings.json", asdict(settings))
    write_json(path / "labels.json", labels_to_json(dataset))
    write_json(path / "folds.json", {fold: [video] for fold, video in enumerate(dataset.videos)})
    (path / "fold-0").mkdir()
    return Run(path)


def load_with_context(directory, names, run, **options):
    table = directory.with_name("labels.csv")
    table.write_text("video,frame,a\n" + "\n".join(f"{name},1,0" for name in names))
    return FRAME_LABELS.load_dataset(directory, TrainClassifierOptions(labels=str(table), context=run.path, **options))


@pytest.fixture
def run(tmp_path):
    pick(write_recordings(tmp_path / "recordings", NAMES), tmp_path / "picked", count=3)
    result = write_detector_run(tmp_path / "run", load_annotated_dataset(annotate_frames(tmp_path / "picked")))
    shutil.rmtree(tmp_path / "picked")
    return result


@pytest.mark.parametrize("names", [NAMES, ["op1_1.mp4", "op1_2.mp4", "smith.mp4"]])
@pytest.mark.parametrize("videos", [None, "field:video"])
def test_recordings_keep_their_detector_fold(tmp_path, run, names, videos):
    for old_name, new_name in zip(NAMES, names, strict=True):
        (tmp_path / "recordings" / old_name).rename(tmp_path / "recordings" / new_name)
    dataset = load_with_context(tmp_path / "recordings", names, run, videos=videos)
    assert [frame.video for frame in dataset.frames] == ["smith", "jones", "brown"]
    assert extend_folds(run.folds, run.read_dataset().frames, dataset) == run.folds
    assert check_case_status(dataset.frames, run.path)


@pytest.mark.parametrize(("name", "expected"), [("smith/chole_914_part2.mp4", "smith"), ("green/x.mp4", "green")])
def test_new_recording_beside_the_known_ones(tmp_path, run, name, expected):
    directory = write_recordings(tmp_path / "recordings", [name], start=3)
    dataset = load_with_context(directory, [name], run)
    assert dataset.videos == [expected]
    assert check_case_status(dataset.frames, run.path)


def test_unknown_recording_needs_a_stated_id(tmp_path, run):
    directory = write_recordings(tmp_path / "converted", ["chole_914.mp4"], start=3)
    with pytest.raises(LeakageError, match=r"chole_914\.mp4"):
        check_case_status(load_with_context(directory, ["chole_914.mp4"], run).frames, run.path)
    (tmp_path / "ids.csv").write_text("file,video\nchole_914.mp4,smith")
    dataset = load_with_context(directory, ["chole_914.mp4"], run, videos=str(tmp_path / "ids.csv"))
    assert dataset.videos == ["smith"]
    assert check_case_status(dataset.frames, run.path)


def test_mapping_gives_ids_of_renamed_frames_and_recordings(tmp_path):
    directory = write_recordings(tmp_path / "recordings", NAMES)
    pick(directory, tmp_path / "picked", count=3)
    for index, path in enumerate(sorted(tmp_path.glob("picked/images/*"))):
        path.rename(path.with_name(f"{index}.jpg"))
    assert load_annotated_dataset(annotate_frames(tmp_path / "picked")).videos == ["brown", "jones", "smith"]
    moved = (directory / NAMES[0]).rename(tmp_path / "moved.mp4")
    pick(moved, tmp_path / "second", count=1, videos=tmp_path / "picked" / "recordings.csv")
    assert read_rows(tmp_path / "second" / "frames.csv")[0]["video"] == "smith"


def test_corrected_mapping_overrides_frame_names(tmp_path):
    pick(write_recordings(tmp_path / "recordings", NAMES), tmp_path / "picked", count=3)
    mapping = tmp_path / "picked" / "frames.csv"
    mapping.write_bytes(mapping.read_bytes().replace(b",jones,", b",smith,"))
    assert load_annotated_dataset(tmp_path / "picked", keep_prelabels=True).videos == ["brown", "smith"]


def test_ambiguous_recordings_are_refused(tmp_path):
    with pytest.raises(Refusal, match=r"op7_1\.mp4.*op7_2\.mp4"):
        pick(write_recordings(tmp_path / "recordings", ["op7_1.mp4", "op7_2.mp4"]), tmp_path / "picked", count=2)


def test_identical_files_are_one_case(tmp_path, capsys):
    directory = write_recordings(tmp_path / "recordings", ["op7.mp4"])
    shutil.copy(directory / "op7.mp4", directory / "backup.mp4")
    pick(directory, tmp_path / "picked", count=2)
    assert [row["video"] for row in read_rows(tmp_path / "picked" / "recordings.csv")] == ["op7"]
    assert "recordings' paths" in capsys.readouterr().err


@pytest.mark.parametrize("output_format", ["coco", "cvat", "label-studio"])
def test_pseudonymous_output_has_no_path(tmp_path, output_format, capsys):
    directory = write_recordings(tmp_path / "recordings", NAMES)
    result = pick(directory, tmp_path / "picked", count=3, format=output_format, pseudonym_key=tmp_path / "key.csv")
    files = [path for path in (tmp_path / "picked").rglob("*") if path.is_file()]
    content = b"".join(path.name.encode() + path.read_bytes() for path in files) + json.dumps(result).encode()
    assert [word for word in (b"smith", b"jones", b"brown", b"chole", b".mp4") if word in content] == []
    assert {row["recording"] for row in read_rows(tmp_path / "key.csv")} == set(NAMES)
    assert str(tmp_path / "key.csv") in capsys.readouterr().err


def test_key_keeps_ids_of_moved_recordings_and_new_parts(tmp_path):
    key_path = tmp_path / "key.csv"
    directory = write_recordings(tmp_path / "recordings", NAMES)
    pick(directory, tmp_path / "first", count=3, pseudonym_key=key_path)
    first_rows = read_rows(key_path)
    (directory / "smith").rename(directory / "renamed")
    write_recordings(directory, ["renamed/chole_914_part2.mp4"], start=3)
    pick(directory, tmp_path / "second", count=3, pseudonym_key=key_path)
    *old_rows, new_row = read_rows(key_path)
    assert old_rows == first_rows
    assert new_row["video"] == next(row["video"] for row in first_rows if row["original_video"] == "smith")
    assert load_annotated_dataset(annotate_frames(tmp_path / "second")).videos == sorted(
        row["video"] for row in first_rows
    )


@pytest.mark.parametrize(("name", "message"), [("picked/key.csv", "--out"), ("notes.csv", r"notes\.csv")])
def test_unusable_key_path_is_refused(tmp_path, name, message):
    (tmp_path / "notes.csv").write_text("a,b\n1,2")
    directory = write_recordings(tmp_path / "recordings", NAMES[:1])
    with pytest.raises(Refusal, match=message):
        pick(directory, tmp_path / "picked", count=1, pseudonym_key=tmp_path / name)
    assert (tmp_path / "notes.csv").read_text() == "a,b\n1,2"


@pytest.mark.slow
def test_training_refuses_an_unresolved_recording(tmp_path, label_options):
    names = [f"chole_{number}.mp4" for number in range(4)]
    directory = write_recordings(tmp_path / "recordings", names)
    rows = [f"{name},{frame},{frame}" for name in names for frame in (0, 1)]
    (tmp_path / "labels.csv").write_text("\n".join(["video,frame,a", *rows]))
    with pytest.raises(LeakageError, match=r"chole_\d\.mp4"):
        train_classifier(directory, tmp_path / "run", **label_options | {"labels": tmp_path / "labels.csv"})


@pytest.mark.slow
def test_context_detector_never_trained_on_a_scored_recording(tmp_path, models, detector_options):
    # The file names sort in another order than the cases, so folds that were made from them would differ.
    names = ["op1/chole_914.mp4", "op2/chole_17.mp4", "op3/chole_5.mp4", "op4/chole_230.mp4"]
    directory = write_recordings(tmp_path / "recordings", names)
    pick(directory, tmp_path / "picked", count=8)
    annotations = annotate_frames(tmp_path / "picked")
    train_detector(annotations, tmp_path / "detector", **detector_options, max_steps=1, final=False)
    rows = [f"{name},{frame},{frame % 2}" for name in names for frame in range(4)]
    (tmp_path / "labels.csv").write_text("\n".join(["video,frame,a", *rows]))
    options = {"labels": tmp_path / "labels.csv", "context": tmp_path / "detector", "image_encoder": models["dino"]}
    train_classifier(directory, tmp_path / "classifier", **options, size=(48, 80), epochs=1, final=False)

    picked_frames = load_annotated_dataset(annotations).frames
    source_recordings = {Path(row["file"]).name: row["recording"] for row in read_rows(tmp_path / "picked/frames.csv")}
    labeled_frames = tiny.read_json(tmp_path / "classifier/labels.json")["frames"]
    recording_by_id = {frame["id"]: f"{Path(frame['name']).parent}.mp4" for frame in labeled_frames}
    all_scored = []
    for fold in ("fold-0", "fold-1"):
        fingerprints = TrainingFingerprints.from_checkpoint(tmp_path / "detector" / fold)
        training_frames = fingerprints.find_training_frames(picked_frames)
        trained = {source_recordings[Path(frame.name).name] for frame in training_frames}
        record = tiny.read_json(tmp_path / "classifier/records" / f"{fold}.json")
        scored = {recording_by_id[prediction["image_id"]] for prediction in record["predictions"]}
        assert scored == set(names) - trained
        all_scored += scored
    assert sorted(all_scored) == names
