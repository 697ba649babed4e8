"""A method's saved predictions, matched to the ground truth for each seed and fold, with its training metadata."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_natural_sort_key, get_video_ids
from spatialcontext.data.folds import Folds
from spatialcontext.data.offsets import PairPrior
from spatialcontext.errors import LeakageError
from spatialcontext.metrics.bootstrap import StatisticGrid
from spatialcontext.metrics.coco_results import CocoResults, parse_coco_results, validate_category_ids
from spatialcontext.metrics.evaluator import AggregateMetric, Evaluator
from spatialcontext.metrics.matches import FoldMatches, MatchesByFold, Ratio
from spatialcontext.runs.records import DistillationRecord
from spatialcontext.structures.findings import MODEL_SOURCE, Findings


class TrainingInfo(NamedTuple):
    """How one fold's model was trained."""

    recipe_name: str
    init_checkpoint: str | None
    input_size: tuple[int, int] | None  # Height and width in pixels.
    inference_passes: str | None  # A description, if the model runs more than once on a frame.
    epochs: int | None
    seconds: float
    hardware: str
    loss_history: list[tuple[int, float]]  # Steps, each with the mean loss since the previous one.
    prior: list[PairPrior]
    training_video_count: int
    versions: dict[str, str]  # By library name.
    recipe_fields: Mapping[str, Any]  # The stored JSON, which only the task's recipe class can parse.
    task: str
    training_frame_count: int = 0  # Of those with human labels.
    distillation: DistillationRecord | None = None


@dataclass
class MethodResults:
    """The matched predictions of one method: a run, several seeds of it, a trained model or a results file."""

    name: str
    runs: list[MatchesByFold]  # One for each seed, all on the same folds.
    training: dict[int, TrainingInfo] = field(default_factory=dict)  # Of the first seed, by fold; may be empty.
    is_held_out: bool = False  # None of its models trained on the videos that it is scored on, and that is verified.
    prior_strength: float | None = None
    thresholds: Sequence[float] = ()  # Those of a trained model. If empty, each fold's are fitted on the other folds.

    def select_folds(self, folds: Sequence[int]) -> Self:
        training = {fold: self.training[fold] for fold in folds if fold in self.training}
        return replace(self, runs=[{fold: run[fold] for fold in folds} for run in self.runs], training=training)

    def get_statistic_grid(self, aggregate: AggregateMetric) -> StatisticGrid:
        """Return the statistics that `aggregate` averages, indexed by fold, seed and class."""
        key = aggregate.metric.key
        return [
            [[run[fold].statistics[key][label] for label in aggregate.class_indices] for run in self.runs]
            for fold in self.runs[0]
        ]


def select_scored_frames(dataset: AnnotatedDataset, video_ids: Iterable[str]) -> list[Frame]:
    """Return the frames of `video_ids`, without augmented copies."""
    selected_ids = set(video_ids)
    return [frame for frame in dataset.frames if (frame.video or "") in selected_ids and not frame.augmented]


def match_frames(
    predictions: Mapping[Frame, Findings], frames: Sequence[Frame], dataset: AnnotatedDataset, evaluator: Evaluator
) -> FoldMatches:
    """Match `predictions` on `frames`. A frame that is not in `predictions` has no detections."""
    empty = Findings(dataset.classes, source=MODEL_SOURCE)
    return evaluator.match_predictions(frames, [predictions.get(frame, empty) for frame in frames], dataset.classes)


def match_folds(
    predictions: Mapping[Frame, Findings], dataset: AnnotatedDataset, folds: Folds, evaluator: Evaluator
) -> MatchesByFold:
    """Match `predictions` on the held-out frames of each fold."""
    return {
        fold: match_frames(predictions, select_scored_frames(dataset, video_ids), dataset, evaluator)
        for fold, video_ids in folds.items()
    }


def load_external_method(
    name: str, source: str, results: CocoResults, dataset: AnnotatedDataset, folds: Folds, evaluator: Evaluator
) -> MethodResults:
    """Match the `results` of the file `source` as the method `name`.

    Raises:
        LeakageError: The results state that their model trained on a video in `folds`.
    """
    predictions = parse_coco_results(results, dataset)
    if results and "category" not in results[0]:
        validate_category_ids(predictions, dataset, source)
    scored_ids = {video_id for video_ids in folds.values() for video_id in video_ids}
    training_ids = get_video_ids(frame for frame, findings in predictions.items() if findings.seen_in_training)
    if leaked_ids := training_ids & scored_ids:
        raise LeakageError(
            f"The model behind {source} was trained on video {min(leaked_ids, key=get_natural_sort_key)}, so its "
            "scores there would be too high. Use each fold's own model, as a run's predictions.json does, or pass "
            "--only-folds."
        )
    return MethodResults(name, [match_folds(predictions, dataset, folds, evaluator)])


def count_videos_without_predictions(
    dataset: AnnotatedDataset, video_ids: Iterable[str], fold_matches: FoldMatches
) -> tuple[int, int]:
    """Return how many of a fold's videos with ground-truth boxes have no prediction, and how many have such boxes."""
    frames = select_scored_frames(dataset, video_ids)
    annotated_ids = get_video_ids(frame for frame in frames if len(frame.ground_truth))
    pairs = zip(frames, fold_matches.predictions, strict=True)
    predicted_ids = get_video_ids(frame for frame, findings in pairs if len(findings) or findings.frame_labels)
    return len(annotated_ids - predicted_ids), len(annotated_ids)


def pad_missing_statistics(all_fold_matches: Iterable[FoldMatches]) -> None:
    """Add an undefined statistic to each fold that lacks a metric of another, as when only some videos have masks."""
    all_fold_matches = list(all_fold_matches)
    keys = {key for fold_matches in all_fold_matches for key in fold_matches.statistics}
    for fold_matches in all_fold_matches:
        for key in keys - fold_matches.statistics.keys():
            zeros = np.zeros(len(fold_matches.class_matches[0].positive_counts))
            fold_matches.statistics[key] = [Ratio(zeros, zeros, zeros) for _ in fold_matches.class_matches]


def merge_seeds(name: str, seeds: Sequence[MethodResults]) -> MethodResults:
    """Combine single-seed results of one method."""
    runs = [seed.runs[0] for seed in seeds]
    return replace(seeds[0], name=name, runs=runs, is_held_out=all(seed.is_held_out for seed in seeds))


def find_common_folds(methods: Sequence[MethodResults]) -> list[int]:
    """Return the folds that every seed of every method has."""
    return sorted(set.intersection(*(set(run) for method in methods for run in method.runs)))
