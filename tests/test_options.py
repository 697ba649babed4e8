import inspect

import pytest

import spatialcontext
from spatialcontext import OptionError, Refusal, errors
from spatialcontext.options import StudyDetectorOptions, TrainClassifierOptions, get_shard, select_folds


@pytest.mark.parametrize(
    ("options_type", "name", "value"),
    [
        (TrainClassifierOptions, "seed", -1),
        (TrainClassifierOptions, "train_share", 1.5),
        (StudyDetectorOptions, "size", (64, 0)),
        (StudyDetectorOptions, "seeds", (0, -1)),
        (StudyDetectorOptions, "shares", (1.0,)),
        (StudyDetectorOptions, "workers", 0),
        (StudyDetectorOptions, "job", "2/2"),
    ],
)
def test_invalid_value_names_flag(options_type, name, value):
    with pytest.raises(OptionError, match=f"--{name.replace('_', '-')} "):
        options_type(**{name: value})


def test_shards_partition_items():
    assert [get_shard([0, 1, 2, 3, 4], job) for job in ("0/2", "1/2")] == [[0, 2, 4], [1, 3]]


def test_select_folds():
    assert select_folds({0: ["a"], 1: ["b"]}, [1]) == {1: ["b"]}
    with pytest.raises(OptionError, match="fold 2"):
        select_folds({0: ["a"], 1: ["b"]}, [2])


def test_evaluate_options_are_keyword_only():
    parameters = inspect.signature(spatialcontext.evaluate).parameters
    positional = [name for name, parameter in parameters.items() if parameter.kind != parameter.KEYWORD_ONLY]
    assert positional == ["data", "predictions"]
    assert "folds" in parameters


def test_error_classes_are_exported():
    error_types = [value for value in vars(errors).values() if isinstance(value, type) and issubclass(value, Refusal)]
    assert [getattr(spatialcontext, error_type.__name__) for error_type in error_types] == error_types
