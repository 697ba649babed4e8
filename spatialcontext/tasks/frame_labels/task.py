"""The frame-label task."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Never

from spatialcontext.data.case_alignment import adopt_case_ids, verify_case_ids
from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.frame_labels import convert_presence_to_labels, load_frame_labels, remove_positive_only_labels
from spatialcontext.errors import CheckpointError, OptionError
from spatialcontext.options import EvaluateOptions, PredictOptions, TrainClassifierOptions
from spatialcontext.runs.directory import Run
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.frame_labels.evaluator import FrameLabelEvaluator
from spatialcontext.tasks.frame_labels.report_sections import FrameLabelReportSections
from spatialcontext.tasks.interface import LearnerSet
from spatialcontext.tasks.presence.task import ClassifierTask, load_context_detector
from spatialcontext.training.recipes import StoredRecipe

if TYPE_CHECKING:
    from spatialcontext.inference.frame_label_predictor import FrameLabelPredictor
    from spatialcontext.inference.pipelines import Pipeline
    from spatialcontext.training.experiment import Experiment


class FrameLabelTask(ClassifierTask[Never, "FrameLabelPredictor"]):
    """Classifies whole frames by binary labels, optionally given a detector's masks. It has no study."""

    name = "labeller"
    evaluator = FrameLabelEvaluator()
    report_sections = FrameLabelReportSections()

    def load_dataset(self, data: Any, options: TrainClassifierOptions | EvaluateOptions) -> AnnotatedDataset:
        if options.labels:
            dataset = load_frame_labels(data, options.labels, options.videos, options.columns)
            dataset = remove_positive_only_labels(dataset)
        else:
            dataset = convert_presence_to_labels(super().load_dataset(data, options))
        if isinstance(options, TrainClassifierOptions) and (run := self.get_base_run(options)):
            detector_dataset = run.read_dataset()
            adopt_case_ids(dataset, detector_dataset, is_stated=options.videos is not None)
            if options.videos is None:
                is_directory = isinstance(data, str | Path) and Path(data).is_dir()
                verify_case_ids(dataset, detector_dataset, Path(data) if is_directory else None)
        return dataset

    def get_base_run(self, options: TrainClassifierOptions) -> Run | None:
        if options.context is None:
            return None
        run = Run(options.context)
        if not run.exists or run.settings.task != "detector" or not run.checkpoints:
            raise CheckpointError(
                f"--context must be a run directory of `train detector` with a finished fold, and {options.context} is "
                "not. Each fold needs a detector that did not train on its validation videos."
            )
        return run

    def build_learners(
        self, experiment: Experiment, options: TrainClassifierOptions, stored: StoredRecipe | None
    ) -> LearnerSet:
        from spatialcontext.tasks.frame_labels.learner import build_learners

        return build_learners(experiment, options, stored, self.get_base_run(options))

    def find_label_conflict(self, first: AnnotatedDataset, second: AnnotatedDataset) -> str | None:
        is_equal = [frame.rater_labels for frame in first.frames] == [frame.rater_labels for frame in second.frames]
        return None if is_equal else "other frame labels"

    def predict_dataset(self, predictor: FrameLabelPredictor, dataset: AnnotatedDataset) -> Iterator[Findings]:
        """The context detector's boxes are left out."""
        for findings in predictor.iterate_predictions([frame.image for frame in dataset.frames]):
            yield Findings(frame_labels=findings.frame_labels, source=findings.source, foreign=findings.foreign)

    def build_pipeline(self, predictor: FrameLabelPredictor, options: PredictOptions) -> Pipeline:
        from spatialcontext.inference.pipelines import FrameLabelPipeline

        if any(value is not None for value in (options.organ, options.mask, options.box, options.point)):
            raise OptionError(
                "A frame-label model takes no primary organ. Leave out --organ, --mask, --box and --point."
            )
        if detector := load_context_detector(options):
            if detector.classes != predictor.config.context_classes:
                raise CheckpointError(
                    f"--context {options.context} detects {detector.classes}, and this model needs "
                    f"{predictor.config.context_classes}. Leave out --context."
                )
            predictor.detector = detector
        return FrameLabelPipeline(predictor, options.threshold)
