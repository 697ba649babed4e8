"""`distill`: train a small student on a run's human labels and on unlabelled frames that the run's models label."""

import hashlib
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from spatialcontext.annotation.unlabelled_frames import compute_sources_digest, sample_unlabelled_frames
from spatialcontext.annotation.unlabelled_sources import UnlabelledSource, assign_cases
from spatialcontext.console import logger, silence_transformers
from spatialcontext.data.dataset import AnnotatedDataset, get_video_ids
from spatialcontext.data.duplicates import mark_duplicates
from spatialcontext.data.folds import OFFICIAL
from spatialcontext.data.media_files import IMAGE_SUFFIXES
from spatialcontext.data.recording_files import is_recording, select_recordings
from spatialcontext.errors import CheckpointError, DataError, OutputConflictError
from spatialcontext.files import JsonObject, read_json
from spatialcontext.options import DistillOptions, TrainDetectorOptions
from spatialcontext.runs.directory import FINAL, Run
from spatialcontext.runs.records import DistillationSettings
from spatialcontext.runs.sources import load_dataset_with_images
from spatialcontext.schemas import expand_options
from spatialcontext.tasks.detection.learner import GspLearner
from spatialcontext.tasks.detection.recipes import DetectorRecipe, build_student_recipes, resolve_detector_recipe
from spatialcontext.tasks.detection.student import HumanLabelsLearner, StudentLearner
from spatialcontext.tasks.detection.study import select_recipes
from spatialcontext.tasks.interface import LearnerSet
from spatialcontext.tasks.registry import DETECTION
from spatialcontext.training.cross_validation import acquire_fold_locks, run_on_main_process
from spatialcontext.training.experiment import DeviceContext, Experiment
from spatialcontext.training.loop import create_device_context
from spatialcontext.workflows.recordings import list_input_files
from spatialcontext.workflows.train import get_control_run, select_splits, train_learners

TEACHER_NAME = "teacher"
CONTROL_NAME = "labels alone"
_MASK_DIRECTORIES = {"masks", "labels", "annotations"}  # Of a data set whose images serve as the unlabelled frames.


def _validate_runs(teacher_run: Run, student_run: Run) -> None:
    if not teacher_run.exists or teacher_run.settings.task != DETECTION.name:
        raise CheckpointError(f"{teacher_run.path} is not a run directory of `train detector`.")
    checkpoints = [path for split_id, path in teacher_run.checkpoints.items() if teacher_run.is_finished(split_id)]
    if not checkpoints:
        raise CheckpointError(f"The run {teacher_run.path} has no finished checkpoint. Continue it with --resume.")
    if not read_json(checkpoints[0] / "config.json").get("outlines"):
        raise CheckpointError(f"The models of {teacher_run.path} predict no masks. Train with --recipe strong.")
    student_run.validate_output_directory()
    is_other_run = student_run.is_started and not student_run.settings.distillation
    if is_other_run or student_run.path.resolve() == teacher_run.path.resolve():
        raise OutputConflictError(f"{student_run.path} has another run. Choose another --out.")


def _list_unlabelled_files(root: Path) -> list[Path]:
    """Return the recordings below `root` or, if there are none, its images."""
    if not root.exists():
        raise DataError(f"{root} does not exist. Give a recording, or a directory of recordings or images.")
    paths = list_input_files(root) if root.is_dir() else [root]
    if any(map(is_recording, paths)):
        return select_recordings(root, paths) if root.is_dir() else paths
    frame_paths = [path for path in paths if _MASK_DIRECTORIES.isdisjoint(path.relative_to(root).parent.parts)]
    if images := [path for path in frame_paths if path.suffix.lower() in IMAGE_SUFFIXES]:
        return images
    raise DataError(f"{root} contains no recording and no image.")


def _load_labelled_data(teacher_run: Run, data: str | None) -> AnnotatedDataset:
    dataset = load_dataset_with_images(teacher_run, data)
    if missing_names := [frame.name for frame in dataset.frames if frame.image is None]:
        raise DataError(
            f"{len(missing_names)} labelled image(s) of {teacher_run.path} have moved or changed, such as "
            f"{missing_names[0]}. Pass the run's annotations as --data."
        )
    mark_duplicates(dataset.frames)
    return dataset


def _build_experiment(
    teacher_run: Run, dataset: AnnotatedDataset, sources: Sequence[UnlabelledSource], options: DistillOptions, out: Path
) -> Experiment:
    """Return the experiment of the teacher's run, with the student's inputs."""
    settings = teacher_run.settings
    dataset.licence = options.licence or dataset.licence
    dataset.recording_cases |= {
        source.recording_digest: source.case_id for source in sources if source.recording_digest
    }
    inherited_options = TrainDetectorOptions(
        folds=OFFICIAL if settings.official else None,
        anchors=settings.anchors,
        instruments=tuple(dataset.classes[index] for index in settings.roles.instruments),
        train_share=settings.train_share,
        columns=settings.columns,
        unrelated_init=options.unrelated_init,
    )
    distillation = DistillationSettings(
        teacher=hashlib.sha256(repr((settings.recipe, settings.seed)).encode()).hexdigest()[:16],
        recordings=compute_sources_digest(sources),
        count=options.count,
        cases=tuple(sorted({source.case_id for source in sources})),
    )
    data_path = Path(options.data).absolute() if options.data else None
    return Experiment(
        dataset=dataset,
        folds=teacher_run.folds,
        roles=settings.roles,
        options=inherited_options,
        source=str(data_path) if data_path and data_path.exists() else settings.source,
        cache_directory=Path(options.cache or out / "cache"),
        earlier_sources=settings.earlier_sources,
        distillation=distillation,
    )


def _create_run(
    experiment: Experiment, teacher_run: Run, run: Run, options: DistillOptions, context: DeviceContext
) -> DetectorRecipe:
    """Validate the recipe and the settings before any frame is sampled, and return the recipe."""
    stored_recipe = run.settings.recipe if run.is_started else None
    mask_model = teacher_run.settings.recipe.get("outliner")  # The user may have had to replace the default.
    recipes = build_student_recipes(select_recipes(experiment))
    recipes = {name: recipe.replace_fields(outliner=mask_model) for name, recipe in recipes.items()}
    recipe = resolve_detector_recipe(options, stored_recipe, recipes)
    learner = GspLearner(experiment, recipe)

    def write_settings() -> None:
        with acquire_fold_locks(learner, run, [], options.seed, options.resume):
            pass

    run_on_main_process(context.accelerator, write_settings)
    return recipe


def _log_estimate(learners: LearnerSet, run: Run, options: DistillOptions, context: DeviceContext) -> None:
    """Time the first unfinished job of each learner. The estimate excludes scoring."""
    split_ids = select_splits(learners.model, options)
    pending = [(learners.model, [split_id for split_id in split_ids if not run.is_finished(split_id)])]
    for name, control in learners.controls.items():
        control_run = get_control_run(run, name)
        pending.append((control, [fold for fold in split_ids if fold != FINAL and not control_run.is_finished(fold)]))
    seconds = 0.0
    for learner, pending_ids in pending:
        if pending_ids:
            job = learner.experiment.create_job(
                pending_ids[0], options.seed, context, run.get_state_path(pending_ids[0])
            )
            learner.prepare_fold(job)
            seconds += len(pending_ids) * learner.estimate_seconds(job)
    model_count = sum(len(pending_ids) for _, pending_ids in pending)
    logger.info(f"{model_count} model(s) to train. Estimated time: {timedelta(seconds=round(seconds))}.")


@expand_options(DistillOptions)
@silence_transformers()
def distill(run: Path | str, recordings: Path | str, out: Path | str, options: DistillOptions) -> JsonObject:
    """Cross-validate a student of `run` on the same folds, and compare it with its teacher and with labels alone.

    Args:
        run: The run directory of `train detector`, whose models are the teachers.
        recordings: A recording, or a directory of recordings or of images, without labels.
        out: The student's run directory. It must be new or empty, or be a run with equal settings.
        **options: The options of `spatialcontext distill`, as keyword arguments.

    Returns:
        The content of the student's `metrics.json`, or an empty dictionary if no fold is finished.

    Raises:
        OptionError: An option is invalid.
        DataError: The labelled images are missing, or no unlabelled frame is usable.
        LeakageError: The case of a recording is uncertain.
        CheckpointError: `run` has no finished detector with masks, or the initial weights cannot be loaded.
        OutputConflictError: `out` has other files or settings, or has results and `resume` is not set.
    """
    teacher_run, student_run = Run(run), Run(out)
    _validate_runs(teacher_run, student_run)
    paths = _list_unlabelled_files(Path(recordings))
    dataset = _load_labelled_data(teacher_run, options.data)
    sources = assign_cases(Path(recordings), paths, dataset, teacher_run.folds, options)
    experiment = _build_experiment(teacher_run, dataset, sources, options, student_run.path)
    context = create_device_context(options.device, options.log_with, student_run.path / "logs")
    recipe = _create_run(experiment, teacher_run, student_run, options, context)

    frames = sample_unlabelled_frames(sources, options.count, dataset, teacher_run.folds, experiment.cache_directory)
    case_ids = get_video_ids(frames)
    labelled_count = len(case_ids.intersection(dataset.videos))
    logger.info(f"Sampled {len(frames)} frames of {len(case_ids)} case(s), of which {labelled_count} have labels.")
    control = HumanLabelsLearner(experiment, recipe.replace_fields(distilled=False), frames)
    student = StudentLearner(experiment, recipe, frames, teacher_run)
    learners = LearnerSet(student, {CONTROL_NAME: control} if options.controls else {})
    _log_estimate(learners, student_run, options, context)
    return train_learners(learners, student_run, options, context, {TEACHER_NAME: teacher_run})
