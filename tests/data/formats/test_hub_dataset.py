import tempfile

import datasets
import numpy as np
import pytest
import tiny

from spatialcontext import inspect, load_dataset
from spatialcontext.data.folds import resolve_folds
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError


@pytest.fixture(scope="module")
def phantom_dataset(phantom):
    return load_dataset(phantom)


@pytest.fixture
def split_dataset(phantom_dataset):
    """Its `split` column has the first of six videos as the test split."""
    return phantom_dataset.remove_columns("split").add_column("split", ["test"] * 5 + ["train"] * 25)


@pytest.fixture
def hub(monkeypatch):
    """The datasets that `datasets.load_dataset` returns, by id."""
    repositories = {}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: repositories[name])
    return repositories


@pytest.mark.parametrize("is_saved", [False, True])
def test_schema_round_trip(tmp_path, phantom, phantom_dataset, is_saved):
    if is_saved:
        phantom_dataset.save_to_disk(tmp_path / "saved")
    actual = load_annotated_dataset(tmp_path / "saved" if is_saved else phantom_dataset)
    expected = load_annotated_dataset(phantom)
    for key in ("classes", "category_ids", "licence"):
        assert getattr(actual, key) == getattr(expected, key), key
    assert actual.synthetic
    for frame, expected_frame in zip(actual.frames, expected.frames, strict=True):
        for key in ("id", "name", "video", "digest", "presence"):
            assert np.array_equal(getattr(frame, key), getattr(expected_frame, key)), key
        for key in ("outlines", "boxes", "labels"):
            assert np.array_equal(getattr(frame.ground_truth, key), getattr(expected_frame.ground_truth, key)), key


def test_hub_id_with_objects_layout(tmp_path, monkeypatch, hub):
    objects = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"))),
        "category": datasets.List(datasets.ClassLabel(names=["liver", "duct"])),
    }
    features = datasets.Features(image=datasets.Image(), video_id=datasets.Value("int32"), objects=objects)
    row = {
        "image": {"bytes": tiny.write_image(tmp_path / "a.png").read_bytes()},
        "video_id": 4,
        "objects": {"bbox": [[1, 2, 3, 4]], "category": [1]},
    }
    hub["lab/frames"] = datasets.DatasetDict(train=datasets.Dataset.from_list([row], features))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))  # Images must not be copied to temporary files.
    summary = inspect("lab/frames")
    assert not [issue for issue in summary["problems"] if issue["kind"] == "image"]
    assert (summary["frames"], summary["videos"]) == (1, 1)
    assert summary["boxes"] == {"liver": 0, "duct": 1}


def test_mistyped_path_is_not_a_hub_id(hub, phantom_dataset):
    hub["private/frames.json"] = phantom_dataset
    with pytest.raises(DataError, match=r"private/frames\.json"):
        inspect("private/frames.json")


def test_keys_override_split_column(split_dataset):
    splits = datasets.DatasetDict(train=split_dataset.select(range(20)), test=split_dataset.select(range(20, 30)))
    assert resolve_folds(load_annotated_dataset(splits), "official") == {0: ["5", "6"]}


def test_default_key_keeps_split_column(split_dataset):
    splits = datasets.DatasetDict(train=split_dataset)
    assert resolve_folds(load_annotated_dataset(splits), "official") == {0: ["1"]}


def test_transform_is_rejected(phantom_dataset):
    with pytest.raises(DataError, match="with_transform"):
        load_annotated_dataset(datasets.DatasetDict(train=phantom_dataset).with_transform(dict))
