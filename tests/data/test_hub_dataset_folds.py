"""`load_dataset` with folds gives a `DatasetDict` that keeps them through storage and training."""

import datasets
import pytest
import tiny
from datasets.table import embed_table_storage

from spatialcontext import load_dataset, train_detector
from spatialcontext.data.folds import read_folds, resolve_folds
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError, LeakageError, OptionError

BOXES = [(1, [4, 4, 20, 20])]
PARTIAL_FOLDS = {0: ["1", "2"], 3: ["5"]}  # Of the phantom's six videos.


def get_videos(splits):
    return {key: sorted(set(split["video_id"])) for key, split in splits.items()}


def resolve_default_folds(data):
    return resolve_folds(load_annotated_dataset(data), None)


def save_to_disk(splits, directory):
    splits.save_to_disk(directory)


def save_parquet_shards(splits, directory):
    """Write what `push_to_hub` uploads: shards that are named by split, with the images embedded."""
    for key, split in splits.items():
        embedded = split.with_format("arrow").map(embed_table_storage, batched=True, keep_in_memory=True)
        embedded.to_parquet(directory / "data" / f"{key}-00000-of-00001.parquet")


@pytest.fixture(autouse=True)
def datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def test_splits_are_the_training_folds(phantom):
    expected = resolve_folds(load_annotated_dataset(phantom), 5)
    splits = load_dataset(phantom, folds=5)
    assert get_videos(splits) == {f"fold_{fold}": expected[fold] for fold in range(5)}
    assert sum(splits.num_rows.values()) == 30
    assert get_videos(load_dataset(phantom, folds=5, fold=1))["validation"] == expected[1]


def test_videos_in_no_fold_always_train(tmp_path, phantom):
    (tmp_path / "folds.csv").write_text("fold,video\n0,1\n0,2\n3,5")
    splits = load_dataset(phantom, folds=tmp_path / "folds.csv")
    assert get_videos(splits) == {"fold_0": ["1", "2"], "fold_3": ["5"], "always_train": ["3", "4", "6"]}
    assert get_videos(load_dataset(splits, fold=3)) == {"train": ["1", "2", "3", "4", "6"], "validation": ["5"]}


def test_official_fold_omits_the_val_split(tmp_path):
    for video, split in enumerate(["train", "valid", "test"]):
        tiny.write_coco(tmp_path / "data" / split, {f"{video}.png": (video, BOXES)})
    splits = load_dataset(tmp_path / "data", folds="official", fold=0)
    assert get_videos(splits) == {"train": ["0"], "validation": ["2"]}
    assert get_videos(load_dataset(tmp_path / "data", folds="official")) == {
        "fold_0": ["2"],
        "always_train": ["0", "1"],
    }


def test_augmented_copies_never_validate(tmp_path):
    for split, names in {"train": ["a_1", "a_1", "b_1", "b_1"], "valid": ["a_2", "b_2"]}.items():
        images = {f"{name}_jpg.rf.{index:032x}.jpg": (None, BOXES) for index, name in enumerate(names)}
        tiny.write_coco(tmp_path / "data" / split, images)
    all_folds = load_dataset(tmp_path / "data", folds={0: ["a"], 1: ["b"]})
    assert all_folds.num_rows == {"fold_0": 3, "fold_1": 3}
    splits = load_dataset(all_folds, fold=0)
    assert list(splits["validation"]["augmented"]) == [False]
    assert list(splits["train"]["video_id"]) == ["b"] * 3


@pytest.mark.parametrize("save", [save_to_disk, save_parquet_shards])
@pytest.mark.parametrize(("fold", "expected"), [(None, PARTIAL_FOLDS), (3, {3: ["5"]})])
def test_folds_survive_storage(tmp_path, phantom, save, fold, expected):
    save(load_dataset(phantom, folds=PARTIAL_FOLDS, fold=fold), tmp_path / "saved")
    dataset = load_annotated_dataset(tmp_path / "saved")
    assert resolve_folds(dataset, None) == expected
    original = load_annotated_dataset(phantom)
    assert {frame.digest for frame in dataset.frames} == {frame.digest for frame in original.frames}


def test_keys_override_the_fold_column(phantom):
    splits = load_dataset(phantom, folds=PARTIAL_FOLDS)
    swapped = datasets.DatasetDict(fold_0=splits["fold_3"], fold_1=splits["fold_0"])
    assert resolve_default_folds(swapped) == {0: ["5"], 1: ["1", "2"]}


def test_other_splits_are_joined(phantom, capsys):
    rows = load_dataset(phantom)
    splits = datasets.DatasetDict(train=rows.select(range(22)), validation=rows.select(range(22, 30)))
    assert len(resolve_default_folds(splits)) == 5
    assert "train, validation" in capsys.readouterr().err


def test_video_in_two_splits_is_refused(phantom):
    splits = load_dataset(phantom, folds=PARTIAL_FOLDS, fold=3)
    splits["train"] = datasets.concatenate_datasets([splits["train"], splits["validation"].select([0])])
    with pytest.raises(LeakageError, match="Video 5"):
        resolve_default_folds(splits)


def test_extra_split_is_refused(phantom):
    splits = load_dataset(phantom, folds=PARTIAL_FOLDS)
    splits["test"] = splits.pop("always_train")
    with pytest.raises(DataError, match="'test'"):
        resolve_default_folds(splits)


def test_unknown_fold_is_refused(phantom):
    with pytest.raises(OptionError, match="fold 5"):
        load_dataset(phantom, folds=5, fold=5)


@pytest.mark.slow
def test_training_uses_the_splits(tmp_path, phantom, detector_options):
    splits = load_dataset(phantom, folds=PARTIAL_FOLDS, fold=3)
    options = {name: value for name, value in detector_options.items() if name != "folds"}
    train_detector(splits, tmp_path / "run", **options, max_steps=1, final=False)
    assert read_folds(tmp_path / "run" / "folds.json") == {3: ["5"]}
    assert tiny.read_json(tmp_path / "run" / "records" / "fold-3.json")["training_frames"] == len(splits["train"])
