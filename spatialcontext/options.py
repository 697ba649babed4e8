"""The options of each workflow, shared by the commands and the Python calls. Field docstrings are the help texts."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from spatialcontext.errors import LimitError, OptionError
from spatialcontext.limits import MAX_MIN_DURATION, MAX_SAMPLED_FRAMES

# Passes one argument through as a string, whatever the union type of its field.
_FOLDS_SPEC = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="N|FILE|official",
    instance_from_str=lambda args: args[0],
    is_instance=lambda value: True,
    str_from_instance=lambda value: [str(value)],
)
Time = Annotated[float | str, dataclasses.replace(_FOLDS_SPEC, metavar="TIME")]


def _validate_positive(options: object, *names: str) -> None:
    """Require that each of these fields is None, or has only finite numbers above 0."""
    for name in names:
        value = getattr(options, name)
        numbers = value if isinstance(value, tuple) else [value]
        if value is not None and not all(0 < number < math.inf for number in numbers):
            raise OptionError(f"--{name.replace('_', '-')} must be above 0, not {value}.")


def _validate_frame_count(count: int) -> None:
    if count <= 0:
        raise OptionError(f"--count must be above 0, not {count}.")
    if count > MAX_SAMPLED_FRAMES:
        raise LimitError(f"--count is {count:,}; the limit is {MAX_SAMPLED_FRAMES:,}.")


def _parse_seconds(time: float | str, flag: str) -> float:
    if not re.fullmatch(r"(\d+:){0,2}\d+(\.\d*)?", str(time).strip()):
        raise OptionError(f"{flag} must be seconds, MM:SS or HH:MM:SS, not {time!r}.")
    return sum(float(part) * 60**exponent for exponent, part in enumerate(reversed(str(time).split(":"))))


def _parse_job(job: str | None) -> slice:
    if job is None:
        return slice(None)
    match = re.fullmatch(r"(\d+)/(\d+)", job)
    if not match or int(match[1]) >= int(match[2]):
        raise OptionError(f"--job must be I/N with I from 0 to N-1, such as 0/4, not {job}.")
    return slice(int(match[1]), None, int(match[2]))


def get_shard[T](items: list[T], job: str | None) -> list[T]:
    """Return the `items` of the array job "I/N": every Nth from index I. Without `job`, return all."""
    return items[_parse_job(job)]


def select_folds[T](folds: Mapping[int, T], only_folds: Collection[int]) -> dict[int, T]:
    """Return the `folds` that --only-folds names, or all if it is empty."""
    if unknown := set(only_folds) - set(folds):
        raise OptionError(
            f"--only-folds: there is no fold {min(unknown)}. The folds are: {', '.join(map(str, folds))}."
        )
    return {fold: videos for fold, videos in folds.items() if not only_folds or fold in only_folds}


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    videos: str | None = None
    """The source of video ids: field:NAME, folder, pattern:REGEX, a table, or `independent`. Default: inferred."""
    columns: tuple[str, ...] = ()
    """Map a table's column names to the expected ones, as THEIRS=OURS: `h_min=ymin`."""
    skip_empty: bool = False
    """Skip frames without any annotation, which otherwise count as negatives."""


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(DataOptions):
    classes: tuple[str, ...] = ()
    """Map classes whose names differ, as THEIRS=OURS: the data's name, then the model's name or id."""
    labels: str | None = None
    """For a frame label model, the ground truth: a table, a directory of tables, a field such as `ds`, or `tags`."""
    verdicts: Path | None = None
    """For a frame label model: a table with a verdict, and optionally a time, for each of the recordings in DATA."""
    out: Path | None = None
    """A directory for a report and a gallery of errors."""
    folds: Annotated[int | str | dict[int, list[int | str]] | None, _FOLDS_SPEC] = None
    """For results files: average the scores over these folds. Default: pool all frames."""
    other_cases: bool = False
    """State that the model trained on none of these cases, even where a case id equals one in its run."""
    device: str | None = None
    """`cpu`, `cuda`, `cuda:N` or `mps`. Default: a CUDA GPU, if one is usable."""


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    epochs: int | None = None
    """The number of epochs; with --labels or --context, the maximum of L-BFGS iterations. Default: the recipe's."""
    batch_size: int | None = None
    """The total over all processes. Not with --labels or --context. Default: the recipe's."""
    learning_rate: float | None = None
    """The peak learning rate. Not with --labels or --context. Default: the recipe's."""
    size: tuple[int, int] | None = None
    """The input height and width, in pixels. Default: the recipe's."""
    max_steps: int | None = None
    """The maximum number of optimizer steps for each fold. The learning rate schedule is shortened to fit."""
    licence: str | None = None
    """The license of the data, for the model card. Default: the one that the data states."""
    cache: Path | None = None
    """A directory for cached features, which runs can share. Default: `cache` in the output directory."""
    device: str | None = None
    """`cpu`, `cuda`, `cuda:N` or `mps`. Default: a CUDA GPU, if one is usable."""

    def __post_init__(self) -> None:
        _validate_positive(self, "epochs", "batch_size", "learning_rate", "max_steps", "size")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(FitOptions, DataOptions):
    folds: Annotated[int | str | dict[int, list[int | str]] | None, _FOLDS_SPEC] = None
    """The number of folds, a folds file, or `official` (the data's test split). Default: its `fold_K` splits, or 5."""
    anchors: tuple[str, ...] = ()
    """The anchor classes. Default: the frequent, large classes of each fold's training videos."""
    instruments: tuple[str, ...] | None = None
    """Classes that are never anchors, dependents or primary organs. Default: recognized by name."""
    train_share: float = 1.0
    """The fraction of each fold's training videos to train on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_positive(self, "train_share")
        if self.train_share > 1:
            raise OptionError(f"--train-share must be at most 1, not {self.train_share}.")


@dataclass(frozen=True, kw_only=True)
class DetectorOptions(FitOptions):
    recipe: str | None = None
    """`strong`, `quick` or `paper`. Default: `strong`, or the stored recipe of a run that has started."""
    init: str | None = None
    """A GSP, DAB-DETR or DETR checkpoint, a transformers or timm backbone, or timm weights. Default: the recipe's."""
    unrelated_init: bool = False
    """State that --init trained on none of these cases, even where a case id equals one in its run."""
    prior_strength: float | None = None
    """λ, the weight of the prior; 0 disables it. Default: the recipe's."""
    overrides: tuple[str, ...] = ()
    """Any other field of the recipe, as NAME=JSON: frozen_blocks=2 augmentation.roll=0 model.decoder_layers=3."""


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions(TrainingOptions):
    recipe: str | None = None
    """`pooled` or `paper`; with --labels or --context, `outlined`. Default: the first, or a started run's recipe."""
    image_encoder: str | None = None
    """A CLIP checkpoint or a vision transformer. Default: BiomedCLIP; for `outlined`, DINOv2-base."""
    text_encoder: str | None = None
    """A text encoder, for an --image-encoder that is not a CLIP checkpoint."""
    primary: str | None = None
    """The class that is each frame's primary organ. Default: the one that the data names, or else the largest."""
    overrides: tuple[str, ...] = ()
    """Any other field of the recipe, as NAME=JSON: fine_prompts=true."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(FitOptions):
    fold: int | Literal["final"] | None = None
    """Train only this fold, or only the final model, so that a job array can fill one run directory."""
    final: bool = True
    """After all folds, train a final model on all videos."""
    resume: bool = False
    """Resume an interrupted run exactly, or regenerate the reports of a finished one."""
    seed: int = 0
    """The seed of the new weights and the frame order. The folds and the cached augmentations do not depend on it."""
    log_with: tuple[str, ...] = ()
    """accelerate trackers, such as tensorboard."""
    push_to_hub: str | None = None
    """A Hub repository ID. Each fold is pushed to ID-fold-K as it finishes, and the final model to ID."""
    public: bool = False
    """Make the pushed repositories public."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed < 0:
            raise OptionError(f"--seed must not be negative, not {self.seed}.")


@dataclass(frozen=True, kw_only=True)
class StudyOptions(TrainingOptions):
    systems: tuple[str, ...] = ()
    """The methods to train. Default: all that can run on this machine."""
    seeds: tuple[int, ...] = (0,)
    """Train each method once with each of these seeds."""
    only_folds: tuple[int, ...] = ()
    """Train only these folds. Default: all."""
    shares: tuple[float, ...] = ()
    """Measure a learning curve: also train on these fractions of the training cases, such as 0.25 0.5."""
    workers: int | None = None
    """The number of runs to train in parallel. Default: one for each GPU."""
    job: str | None = None
    """I/N: train shard I of N, counting from 0, as one job of an array."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_positive(self, "workers")
        _parse_job(self.job)
        if not all(0 < fraction < 1 for fraction in self.shares):
            raise OptionError(f"--shares must be between 0 and 1, not {self.shares}. The curve always includes 1.")
        if min(self.seeds, default=0) < 0:
            raise OptionError(f"--seeds must not be negative, not {min(self.seeds)}.")


@dataclass(frozen=True, kw_only=True)
class TrainDetectorOptions(RunOptions, DetectorOptions, TrainingOptions):
    extends: str | None = None
    """An earlier run, to which DATA adds new or corrected annotations. Its folds and recipe are kept."""


@dataclass(frozen=True, kw_only=True)
class TrainClassifierOptions(RunOptions, ClassifierOptions):
    controls: bool = True
    """Also train the controls, which measure the effect of the spatial context."""
    labels: str | None = None
    """Learn these frame labels: a table, a directory of tables, a field such as `ds`, or `tags`. Default: presence."""
    context: str | None = None
    """A detector run. Its predicted masks are the context, instead of a primary organ."""


@dataclass(frozen=True, kw_only=True)
class DistillOptions(RunOptions, DetectorOptions):
    count: int = 1000
    """The number of unlabelled frames to sample."""
    videos: str | None = None
    """The source of the recordings' case ids: folder, pattern:REGEX, or a table. Default: their names and content."""
    other_cases: bool = False
    """State that each recording whose id and content are not in the run is of a case that the run does not have."""
    data: str | None = None
    """The run's annotations, if they have moved. The images are read from there."""
    recipe: str | None = None
    """`student` or `strong-student`. Default: `student`, or the stored recipe of a run that has started."""
    controls: bool = True
    """Also train the student on the human labels alone, for equally many steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_frame_count(self.count)


@dataclass(frozen=True, kw_only=True)
class StudyDetectorOptions(DetectorOptions, StudyOptions):
    strengths: tuple[float, ...] | None = None
    """The values of λ to compare. Default: 3, or 1 3 5 7 with the recipe `paper`."""
    baselines: tuple[str, ...] = ()
    """Checkpoints of transformers' object detection, semantic or universal segmentation models, to train as well."""
    detr: str = "facebook/detr-resnet-50"
    """The initial weights of the DETR baseline."""
    yolo: str = "yolo26m.pt"
    """Ultralytics weights, or an architecture file such as yolo26n.yaml. A `-seg` model also predicts masks."""


@dataclass(frozen=True, kw_only=True)
class StudyClassifierOptions(StudyOptions, ClassifierOptions):
    detections: tuple[Path, ...] = ()
    """Out-of-fold COCO results, or detector runs, to score as classifiers."""
    yolo: str = "yolov9c.pt"
    """Ultralytics weights, or an architecture file such as yolov9t.yaml."""


@dataclass(frozen=True, kw_only=True)
class PickOptions:
    count: int
    """The number of frames to sample."""
    model: str | None = None
    """A detector. It generates pre-labels, and frames that show its classes are preferred."""
    format: Literal["coco", "cvat", "label-studio"] = "coco"
    """The format of the annotation files."""
    boxes: bool = False
    """Use boxes instead of masks."""
    classes: tuple[str, ...] = ()
    """Classes for the label configuration, in addition to the model's. Default: those of --annotated."""
    annotated: tuple[str, ...] = ()
    """Existing annotations. Their frames are not sampled again, and cases with fewer of them have priority."""
    videos: str | None = None
    """The source of case ids: folder, pattern:REGEX, a table, or `independent`. Default: the recordings' names."""
    pseudonym_key: Path | None = None
    """Name frames by random case ids, and keep their mapping to the recordings in this CSV file, outside --out."""
    device: str | None = None
    """`cpu`, `cuda`, `cuda:N` or `mps`. Default: a CUDA GPU, if one is usable."""

    def __post_init__(self) -> None:
        _validate_frame_count(self.count)


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    threshold: float | None = None
    """One score threshold for all classes; 0 keeps every box, for scoring. Default: each class's fitted one."""
    context: str | Path | None = None
    """For the classifier: a detector, whose highest-scoring anchor is the primary organ."""
    organ: str | None = None
    """For the classifier: the name of the primary organ."""
    mask: str | Path | None = None
    """The primary organ's mask, or a directory with a PNG mask for each image."""
    box: tuple[float, float, float, float] | None = None
    """The primary organ's box: left, top, right, bottom in pixels."""
    point: tuple[float, float] | None = None
    """A point on the primary organ: x, y in pixels."""
    views: bool = True
    """Run the detector's second pass, on a region of interest. One pass is about twice as fast, and less accurate."""
    device: str | None = None
    """`cpu`, `cuda`, `cuda:N` or `mps`. Default: a CUDA GPU, if one is usable."""
    draw: bool = True
    """Write a copy of each image or video with the predictions drawn on it."""
    classes: tuple[str, ...] = ()
    """Report only these classes. Default: all."""
    screen: bool = True
    """Filter out-of-distribution frames: they get no predictions, and are blurred."""
    fps: float | None = None
    """Resample videos to this frame rate. Default: keep all frames."""
    start: Time | None = None
    """The start time in each video: seconds, MM:SS or HH:MM:SS."""
    end: Time | None = None
    """The end time in each video, in the same format."""
    looks: float = 3
    """Keyframes per second. The model runs on keyframes, and optical flow propagates its predictions to the rest."""
    every_frame: bool = False
    """Run the model on every frame."""
    track: bool = True
    """In a video, track each structure and smooth its predictions over time."""
    min_duration: float = 5
    """For frame labels in a video: the seconds over which a label is smoothed, and must hold. 0 disables the rule."""
    resume: bool = False
    """Continue in an existing output directory, with the recordings that are not finished."""
    workers: int | None = None
    """The number of recordings to process in parallel. Default: one for each GPU."""
    job: str | None = None
    """I/N: process shard I of N of the recordings, counting from 0, as one job of an array."""
    reconnect: float = 30
    """The timeout, in seconds, for reconnecting to a stream."""
    live: bool | None = None
    """Drop stale frames instead of lagging. Default: for devices, pipes, and streams other than HTTP."""

    def __post_init__(self) -> None:
        _validate_positive(self, "fps", "looks", "workers")
        _parse_job(self.job)
        start, end = self.time_range
        if start >= end:
            raise OptionError(f"--end {self.end} must come after --start {self.start or 0}.")
        if not 0 <= self.min_duration <= MAX_MIN_DURATION:
            raise OptionError(f"--min-duration must be from 0 to {MAX_MIN_DURATION} seconds, not {self.min_duration}.")
        if not self.reconnect >= 0:
            raise OptionError(f"--reconnect must be 0 or more seconds, not {self.reconnect}.")

    @property
    def time_range(self) -> tuple[float, float]:
        """The start and end, in seconds."""
        start = _parse_seconds(self.start or 0, "--start")
        return start, math.inf if self.end is None else _parse_seconds(self.end, "--end")
