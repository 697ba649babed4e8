"""The subcommands. tyro generates their options and help texts from these signatures and docstrings."""

from collections.abc import Callable
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import tyro

import spatialcontext as library
from spatialcontext.cli.printing import format_comparison, format_inspection, format_scores, format_verdict_scores
from spatialcontext.console import logger
from spatialcontext.files import JsonObject
from spatialcontext.options import (
    DistillOptions,
    EvaluateOptions,
    PickOptions,
    PredictOptions,
    StudyClassifierOptions,
    StudyDetectorOptions,
    TrainClassifierOptions,
    TrainDetectorOptions,
)

Data = Annotated[str, tyro.conf.arg(metavar="DATA", help="An annotation file, a directory, or a Hub dataset id.")]
Model = Annotated[str, tyro.conf.arg(metavar="MODEL", help="A run, a checkpoint, an export, or a Hub id.")]
OutputDirectory = Annotated[Path, tyro.conf.arg(metavar="DIR", help="The output directory.")]
Videos = Annotated[
    str | None,
    tyro.conf.arg(help="The source of video ids: field:NAME, folder, pattern:REGEX, a table, or `independent`."),
]
Folds = Annotated[
    str | None,
    tyro.conf.arg(help="The number of folds, a folds file, or `official`. Default: the data's `fold_K` splits, or 5."),
]
Columns = Annotated[
    tuple[str, ...],
    tyro.conf.arg(help="Map a table's column names to the expected ones, as THEIRS=OURS: `h_min=ymin`."),
]
SkipEmpty = Annotated[bool, tyro.conf.FlagCreatePairsOff, tyro.conf.arg(help="Skip frames without any annotation.")]
JsonFlag = Annotated[bool, tyro.conf.FlagCreatePairsOff, tyro.conf.arg(help="Print only JSON.")]
NoPrefix = tyro.conf.arg(name="")  # The fields of an options dataclass become flags without the prefix `options.`.
_GROUP_HELP = {
    "train": "Cross-validate the detector or the classifier.",
    "study": "Compare either model with its baselines and controls.",
}


def _print_result(result: JsonObject, as_json: bool, format_text: Callable[[JsonObject], str]) -> None:
    print(dumps(result, indent=2, allow_nan=False) if as_json else format_text(result))


def run_demo(out: OutputDirectory) -> None:
    """Train, score and run both models on a synthetic phantom, in a few minutes."""
    library.run_demo(out)


def pick_frames(recordings: str, /, out: OutputDirectory, options: Annotated[PickOptions, NoPrefix]) -> None:
    """Sample frames for annotation, with pre-labels if there is a model.

    Args:
        recordings: A recording, or a directory of recordings.
    """
    library.pick(recordings, out, **vars(options))


def audit_labels(run: Path, /, out: OutputDirectory, data: str | None = None) -> None:
    """Rank a run's frames by the probability of a label error.

    Args:
        run: The run directory of `train detector`.
        data: Its annotations, if they have moved. The images are read from there.
    """
    library.audit(run, out, data)


def inspect_data(
    data: Data,
    /,
    videos: Videos = None,
    folds: Folds = None,
    anchors: tuple[str, ...] = (),
    instruments: tuple[str, ...] | None = None,
    out: Path | None = None,
    columns: Columns = (),
    skip_empty: SkipEmpty = False,
    json: JsonFlag = False,
) -> None:
    """Count frames, videos and boxes, and list every validation issue.

    Args:
        anchors: The anchor classes. Default: the frequent, large classes.
        instruments: Classes that are not anatomy. Default: recognized by name.
        out: A directory for a contact sheet and a plot of the offsets.
    """
    inspection = library.inspect(data, videos, folds, anchors, instruments, out, columns, skip_empty)
    _print_result(inspection, json, format_inspection)


def train_detector(data: Data, /, out: OutputDirectory, options: Annotated[TrainDetectorOptions, NoPrefix]) -> None:
    """Cross-validate GSP-DAB-DETR."""
    library.train_detector(data, out, **vars(options))


def train_classifier(data: Data, /, out: OutputDirectory, options: Annotated[TrainClassifierOptions, NoPrefix]) -> None:
    """Cross-validate SpatialContext and its controls."""
    library.train_classifier(data, out, **vars(options))


def distill_run(
    run: Path, recordings: Path, /, out: OutputDirectory, options: Annotated[DistillOptions, NoPrefix]
) -> None:
    """Train a small, fast student on a run's labels and on unlabelled recordings.

    Args:
        run: The run directory of `train detector`, whose models are the teachers.
        recordings: A recording, or a directory of recordings or of images.
    """
    library.distill(run, recordings, out, **vars(options))


def study_detector(data: Data, /, out: OutputDirectory, options: Annotated[StudyDetectorOptions, NoPrefix]) -> None:
    """Compare GSP with its controls and baselines.

    The methods of --systems are gsp, dab-detr, shuffled, detr and yolo.
    """
    library.study_detector(data, out, **vars(options))


def study_classifier(data: Data, /, out: OutputDirectory, options: Annotated[StudyClassifierOptions, NoPrefix]) -> None:
    """Compare SpatialContext with its baselines and controls.

    The methods of --systems are spatialcontext, paper, zero-shot, biomedcoop, yolo, prevalence, prompt-only,
    image-only, name-without-position and shuffled-position.
    """
    library.study_classifier(data, out, **vars(options))


def export_folds(
    data: Data,
    /,
    out: OutputDirectory,
    folds: Folds = None,
    videos: Videos = None,
    columns: Columns = (),
    skip_empty: SkipEmpty = False,
) -> None:
    """Write the folds as COCO, YOLO and nnU-Net datasets, for other tools."""
    print(f"Wrote {library.export_folds(data, out, folds, videos, columns, skip_empty)}")


def evaluate_model(
    data: Data, model: str, /, options: Annotated[EvaluateOptions, NoPrefix], json: JsonFlag = False
) -> None:
    """Score a model, or any tool's COCO results or masks, against annotations.

    Args:
        model: A run, a checkpoint, an export or a Hub id; or a results file, or a directory of those or of PNG masks.
    """
    scores = library.evaluate(data, model, **vars(options))
    _print_result(scores, json, format_verdict_scores if options.verdicts else format_scores)
    for note in scores["notes"]:
        logger.info(note)
    if options.out is not None:
        logger.info(f"Report: {options.out / ('verdicts.csv' if options.verdicts else 'report.html')}")


def compare_methods(
    systems: list[str],
    /,
    data: str | None = None,
    folds: Path | None = None,
    videos: Videos = None,
    only_folds: tuple[int, ...] = (),
    out: Path | None = None,
    columns: Columns = (),
    skip_empty: SkipEmpty = False,
    json: JsonFlag = False,
) -> None:
    """Compare runs or results files with the first one, with confidence intervals.

    Args:
        systems: The methods, as runs, COCO results or directories of masks. Join one method's seeds with commas.
        data: The annotations. Required if no method is a run.
        folds: The folds file. Required if no method is a run.
        only_folds: Compare on these folds only.
        out: A directory for the report.
    """
    results = library.compare(
        *systems,
        data=data,
        folds=folds,
        videos=videos,
        only_folds=only_folds,
        out=out,
        columns=columns,
        skip_empty=skip_empty,
    )
    _print_result(results, json, format_comparison)


def run_model(model: Model, input: str, /, out: OutputDirectory, options: Annotated[PredictOptions, NoPrefix]) -> None:
    """Run a model on images, recordings or a stream.

    Args:
        input: An image, a video, a directory of either, a capture device, or the URL of a stream.
    """
    library.predict(model, input, out, **vars(options))


def export_model(model: Model, /, out: OutputDirectory, frames: Path | None = None, views: bool = True) -> None:
    """Export a model to ONNX, and verify its outputs against PyTorch.

    Args:
        frames: Images or a video to verify on. Default: the run's own frames, or else synthetic ones.
        views: Include the detector's second pass, on a region of interest, as `predict` does.
    """
    library.export(model, out, frames, views)


def push_model(
    run: Path,
    id: str,
    /,
    public: bool = False,
    space: bool = False,
    second: Path | None = None,
    examples: tuple[Path, ...] = (),
) -> None:
    """Upload a run's checkpoints, or the app as a Space.

    Args:
        run: A run or a checkpoint.
        id: OWNER/NAME. Folds go to ID-fold-K and the final model to ID.
        public: Make new repositories public.
        space: Upload the app with this model as a Space.
        second: For the Space, a second model of another task.
        examples: For the Space, image and video files for visitors to click. These files are uploaded.
    """
    library.push(run, id, public, space, second, examples)


def launch_app(
    models: list[str], /, port: int | None = None, device: str | None = None, examples: tuple[Path, ...] = ()
) -> None:
    """Try a model in the browser, on 127.0.0.1.

    Args:
        models: A detector, a classifier, a frame label model, or one of each.
        port: The TCP port. Default: the first free one from 7860.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: a CUDA GPU, if one is usable.
        examples: Images, clips or directories of them, to click on the page.
    """
    library.launch_app(models, port=port, device=device, examples=examples)


def _build_group(**commands: Any) -> tyro.extras.SubcommandApp:
    group = tyro.extras.SubcommandApp()
    for name, command in commands.items():
        group.command(command, name=name, help=_GROUP_HELP.get(name))
    return group


def build_cli() -> tyro.extras.SubcommandApp:
    """Return the tree of subcommands, by their names on the command line."""
    return _build_group(
        demo=run_demo,
        pick=pick_frames,
        inspect=inspect_data,
        train=_build_group(detector=train_detector, classifier=train_classifier),
        distill=distill_run,
        study=_build_group(detector=study_detector, classifier=study_classifier),
        folds=export_folds,
        evaluate=evaluate_model,
        compare=compare_methods,
        audit=audit_labels,
        predict=run_model,
        export=export_model,
        push=push_model,
        app=launch_app,
    )
