"""`study`: a comparison of methods over seeds and folds, in one directory with one report."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from spatialcontext.console import logger, silence_transformers
from spatialcontext.data.case_alignment import restore_case_ids
from spatialcontext.errors import OptionError, Refusal
from spatialcontext.files import JsonObject, write_json
from spatialcontext.options import StudyClassifierOptions, StudyDetectorOptions, get_shard, select_folds
from spatialcontext.reporting.report import write_report
from spatialcontext.reporting.summary import Analysis, Summary, summarize_analysis
from spatialcontext.runs.directory import FoldLockedError, Run
from spatialcontext.runs.methods import MethodResults, merge_seeds
from spatialcontext.runs.records import FORMAT_VERSION
from spatialcontext.runs.study_directory import StudyDirectory
from spatialcontext.schemas import expand_options
from spatialcontext.tasks.interface import MethodSpec, Task
from spatialcontext.tasks.registry import DETECTION, PRESENCE
from spatialcontext.training.cross_validation import Learner, acquire_fold_locks, cross_validate
from spatialcontext.training.experiment import Experiment, prepare_experiment
from spatialcontext.training.loop import create_device_context
from spatialcontext.workflows.finalize import finalize_run, log_summary
from spatialcontext.workflows.ood_frames import find_ood_frames
from spatialcontext.workflows.study_methods import LEARNING_CURVE, AnyStudyOptions, select_methods
from spatialcontext.workflows.workers import count_available_gpus, run_in_workers

Failures = dict[str, Refusal]  # The errors of optional methods, by method name.


class ModelVariant(NamedTuple):
    """A method of a study, with the learner that trains it."""

    spec: MethodSpec
    learner: Learner


class Trial(NamedTuple):
    """One model to train."""

    variant: ModelVariant
    seed: int
    fold: int


class Study:
    """Trains each method for each seed and fold, and compares them. Several jobs may share one `directory`."""

    def __init__(self, task: Task, experiment: Experiment, directory: StudyDirectory, options: AnyStudyOptions) -> None:
        self.task = task
        self.experiment = experiment
        self.directory = directory
        self.options = options
        self.folds = dict(sorted(select_folds(experiment.folds, options.only_folds).items()))
        self.seeds = list(dict.fromkeys(options.seeds or [0]))
        self.device_context = create_device_context(options.device)
        if self.device_context.accelerator.num_processes > 1:
            raise OptionError(
                "A study distributes its runs over the GPUs itself. Start it without `accelerate launch`."
            )
        self.notes: list[str] = []
        self.variants: list[ModelVariant] = []
        for spec in select_methods(task, experiment, options, directory.read_recipes()):
            try:
                self.variants.append(ModelVariant(spec, spec.build()))
            except Refusal as error:
                self._skip_method(spec, error)

    def _skip_method(self, spec: MethodSpec, error: Refusal) -> None:
        """Remove an optional method that failed. If the method is required, or --systems is set, raise `error`."""
        if self.options.systems or not spec.is_optional:
            raise error
        logger.info(f"{spec.name} is left out. {error}")
        self.notes.append(f"{spec.name} could not run here, and is left out.")
        self.variants = [variant for variant in self.variants if variant.spec is not spec]

    def _get_run(self, variant: ModelVariant, seed: int) -> Run:
        return self.directory.get_run(variant.spec.directory_name, seed)

    @property
    def trials(self) -> list[Trial]:
        """Ordered by seed and fold, so that an interrupted study has paired results."""
        return [Trial(variant, seed, fold) for seed in self.seeds for fold in self.folds for variant in self.variants]

    def _list_pending_trials(self, job: str | None = None) -> list[Trial]:
        """Return the unfinished trials, of all jobs or of the shard `job`."""
        trials = get_shard(self.trials, job)
        return [trial for trial in trials if not self._get_run(trial.variant, trial.seed).is_finished(trial.fold)]

    def _open_runs(self) -> None:
        """Create the study and its runs, or validate the settings of those that exist."""
        with self.directory.open_locked(self.task.name, self.experiment.fingerprint, self.experiment.folds):
            for variant in self.variants:
                for seed in self.seeds:
                    with acquire_fold_locks(variant.learner, self._get_run(variant, seed), [], seed, resume=True):
                        pass

    def estimate_seconds(self, trials: Sequence[Trial]) -> float:
        """Estimate the training time of `trials` for one worker."""
        seconds_by_group: dict[str, float] = {}
        total_seconds = 0.0
        for variant, seed, fold in trials:
            group = variant.spec.timing_group or variant.spec.directory_name
            if group not in seconds_by_group:
                state_path = self._get_run(variant, seed).get_state_path(fold)
                job = self.experiment.create_job(fold, seed, self.device_context, state_path, variant.spec.name)
                variant.learner.prepare_fold(job)
                seconds_by_group[group] = variant.learner.estimate_seconds(job)
            total_seconds += seconds_by_group[group]
        return total_seconds

    def run_pending_trials(self) -> Failures:
        """Train this job's trials that are neither finished nor locked by another process."""
        failures: Failures = {}
        for variant, seed, fold in self._list_pending_trials(self.options.job):
            spec = variant.spec
            if spec.name in failures:
                continue
            name = f"{spec.name} seed {seed}" if len(self.seeds) > 1 else spec.name
            run = self._get_run(variant, seed)
            try:
                with suppress(FoldLockedError):
                    cross_validate(variant.learner, run, [fold], seed, self.device_context, resume=True, name=name)
            except Refusal as error:
                if not spec.is_optional:
                    raise
                failures[spec.name] = error
        return failures

    def run_in_workers(self, worker_count: int) -> Failures:
        """Run the pending trials in worker processes, which divide them through the fold locks."""
        # The temporary directory belongs to this process, and the cached objects cannot be pickled.
        dataset = replace(self.experiment.dataset, temporary_directory=None)
        experiment = replace(self.experiment, dataset=dataset, _shared={})
        run_worker = partial(_run_worker, self.task, experiment, self.directory, self.options)
        results = run_in_workers(
            run_worker, worker_count, self.device_context.device, "Repeat the command to continue."
        )
        return {name: error for failures in results for name, error in failures.items()}

    def _train_trials(self) -> None:
        trials = self._list_pending_trials(self.options.job)
        if not trials:
            return
        gpu_count = count_available_gpus(self.device_context.device)
        worker_count = min(self.options.workers or max(1, gpu_count), len(trials))
        seconds = round(self.estimate_seconds(trials) / max(1, min(worker_count, gpu_count)))
        logger.info(f"{len(trials)} of {len(self.trials)} runs to do. Estimated time: {timedelta(seconds=seconds)}.")
        failures = self.run_in_workers(worker_count) if worker_count > 1 else self.run_pending_trials()
        for spec, _ in list(self.variants):
            if spec.name in failures:
                self._skip_method(spec, failures[spec.name])

    def _finalize_variant(self, variant: ModelVariant) -> MethodResults:
        dataset = self.experiment.dataset
        seed_results = []
        for seed in self.seeds:
            run = self._get_run(variant, seed)
            finalize_run(run, dataset, name=variant.spec.name, with_report=bool(run.checkpoints))
            seed_results.append(run.build_method(dataset, "", self.task.evaluator).select_folds(list(self.folds)))
        return merge_seeds(variant.spec.name, seed_results)

    def _write_report(self, external_methods: list[MethodResults]) -> Summary:
        experiment = self.experiment
        methods = [*map(self._finalize_variant, self.variants), *external_methods]
        analysis = Analysis(
            self.task.evaluator, experiment.dataset, self.folds, experiment.roles, methods, notes=self.notes
        )
        specs = [variant.spec for variant in self.variants]
        self.task.select_study_pairs(analysis, {spec.name: spec.kind for spec in specs})
        if curve_names := [spec.name for spec in specs if spec.kind == LEARNING_CURVE]:
            analysis.learning_curve = [*curve_names, specs[0].name]
        summary = summarize_analysis(analysis)
        run_directories = [self._get_run(variant, seed).path for variant in self.variants for seed in self.seeds]
        ood_filter = partial(find_ood_frames, run_directories)
        write_report(self.directory.path, analysis, summary, ood_filter, self.task.report_sections)
        return summary

    def run(self) -> JsonObject:
        """Train this job's trials. Return the results, or an empty dictionary if other jobs have trials left."""
        external_methods = self.task.load_external_methods(self.experiment, self.options, list(self.folds))
        self._open_runs()
        self._train_trials()
        if remaining := self._list_pending_trials():
            logger.info(f"Other jobs have {len(remaining)} run(s) left. The last to finish writes the report.")
            return {}
        with self.directory.get_lock():
            summary = self._write_report(external_methods)
            results = {"format_version": FORMAT_VERSION} | summary.to_json()
            write_json(self.directory.path / "results.json", results)
        log_summary(summary, self.task.evaluator, self.directory.path)
        return results


@silence_transformers()
def _run_worker(
    task: Task, experiment: Experiment, directory: StudyDirectory, options: AnyStudyOptions, device: str
) -> Failures:
    return Study(task, experiment, directory, replace(options, device=device)).run_pending_trials()


@silence_transformers()
def _run_study(task: Task, data: Any, directory: StudyDirectory, options: AnyStudyOptions) -> JsonObject:
    directory.validate_output_directory()
    dataset = task.load_dataset(data, options)
    if options.videos is None and (started_run := directory.find_started_run()):
        restore_case_ids(dataset, started_run.read_dataset())
    experiment = prepare_experiment(data, dataset, options, directory.path, directory.started_folds)
    return Study(task, experiment, directory, options).run()


@expand_options(StudyDetectorOptions)
def study_detector(data: Any, out: Path | str, options: StudyDetectorOptions) -> JsonObject:
    """Compare GSP with its controls and baselines, on the same folds. A repeated call resumes.

    Args:
        data: An annotation file, a directory, a Hub dataset id, or a `Dataset` or `DatasetDict`.
        out: The study directory. It must be new or empty, or be a study with equal settings.
        **options: The options of `spatialcontext study detector`, as keyword arguments.

    Returns:
        The content of `results.json`, or an empty dictionary if other jobs of an array have runs left.

    Raises:
        OptionError: An option is invalid.
        DataError: The data cannot be read or trained on.
        LeakageError: A case might be on both sides of a split, or `init` has trained on it.
        CheckpointError: The initial weights of a required method cannot be fetched or loaded.
        OutputConflictError: `out` has other files, or a study with other settings.
        ResourceError: The device, or a dependency of a required method, is unavailable.
    """
    return _run_study(DETECTION, data, StudyDirectory(Path(out)), options)


@expand_options(StudyClassifierOptions)
def study_classifier(data: Any, out: Path | str, options: StudyClassifierOptions) -> JsonObject:
    """Compare SpatialContext with its baselines and controls, on the same folds. A repeated call resumes.

    Args:
        data: An annotation file, a directory, a Hub dataset id, or a `Dataset` or `DatasetDict`.
        out: The study directory. It must be new or empty, or be a study with equal settings.
        **options: The options of `spatialcontext study classifier`, as keyword arguments.

    Returns:
        The content of `results.json`, or an empty dictionary if other jobs of an array have runs left.

    Raises:
        OptionError: An option is invalid.
        DataError: The data or `detections` cannot be read or used.
        LeakageError: A case might be on both sides of a split.
        CheckpointError: An encoder cannot be fetched or loaded.
        OutputConflictError: `out` has other files, or a study with other settings.
        ResourceError: The device, or a dependency of a required method, is unavailable.
    """
    return _run_study(PRESENCE, data, StudyDirectory(Path(out)), options)
