"""The presence task, and the base class that it shares with the frame-label task."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.data.formats.mask_values import load_mask
from spatialcontext.errors import CheckpointError, DataError, OptionError
from spatialcontext.metrics.matches import ClassMatches
from spatialcontext.metrics.thresholds import calibrate_scores, fit_calibration, fit_threshold
from spatialcontext.options import PredictOptions, StudyClassifierOptions, TrainClassifierOptions, TrainingOptions
from spatialcontext.runs.methods import MethodResults
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.interface import LearnerSet, MethodSpec, StoredRecipes, Task
from spatialcontext.tasks.presence.evaluator import PresenceEvaluator
from spatialcontext.tasks.presence.report_sections import PresenceReportSections
from spatialcontext.training.recipes import StoredRecipe

if TYPE_CHECKING:
    from spatialcontext.inference.detector import DetectionPredictor
    from spatialcontext.inference.pipelines import Pipeline
    from spatialcontext.inference.presence_predictor import PresencePredictor
    from spatialcontext.training.experiment import Experiment


def load_context_detector(options: PredictOptions) -> DetectionPredictor | None:
    """Load the detector that `--context` names. Return None without that option."""
    from spatialcontext.inference.detector import DetectionPredictor
    from spatialcontext.inference.loading import load_predictor

    if not options.context:
        return None
    detector = load_predictor(options.context, views=options.views, device=options.device, screen=options.screen)
    if not isinstance(detector, DetectionPredictor):
        raise CheckpointError(f"--context must be a detector, and {options.context} is a classifier.")
    return detector


class ClassifierTask[StudyOptionsT: TrainingOptions, PredictorT](
    Task[TrainClassifierOptions, StudyOptionsT, PredictorT]
):
    """A task of the SpatialContext model, which outputs a calibrated probability for each class."""

    title = "SpatialContext"
    model_type = "spatialcontext"
    pipeline_tag = "image-classification"

    def fit_decision_fields(self, matches: Sequence[ClassMatches], config: Mapping[str, Any]) -> dict[str, Any]:
        calibrations = [fit_calibration(class_matches) for class_matches in matches]
        thresholds = [
            float(calibrate_scores(fit_threshold(class_matches), calibration))
            for class_matches, calibration in zip(matches, calibrations, strict=True)
        ]
        return {"calibration": calibrations, "thresholds": thresholds}


class PresenceTask(ClassifierTask[StudyClassifierOptions, "PresencePredictor"]):
    """Classifies which structures a frame shows, given the name and location of its primary organ."""

    name = "classifier"
    evaluator = PresenceEvaluator()
    report_sections = PresenceReportSections()

    def build_learners(
        self, experiment: Experiment, options: TrainClassifierOptions, stored: StoredRecipe | None
    ) -> LearnerSet:
        from spatialcontext.tasks.presence.learner import build_learners

        return build_learners(experiment, options, stored)

    def list_study_methods(
        self, experiment: Experiment, options: StudyClassifierOptions, stored: StoredRecipes
    ) -> list[MethodSpec]:
        from spatialcontext.tasks.presence.study import list_study_methods

        return list_study_methods(experiment, options, stored)

    def load_external_methods(
        self, experiment: Experiment, options: StudyClassifierOptions, folds: Sequence[int]
    ) -> list[MethodResults]:
        from spatialcontext.tasks.presence.study import load_detector_methods

        return load_detector_methods(experiment, options.detections, folds, self.evaluator)

    def find_label_conflict(self, first: AnnotatedDataset, second: AnnotatedDataset) -> str | None:
        is_equal = [frame.primary for frame in first.frames] == [frame.primary for frame in second.frames]
        return None if is_equal else "other primary organs"

    def predict_dataset(self, predictor: PresencePredictor, dataset: AnnotatedDataset) -> Iterator[Findings]:
        """Each frame's primary organ comes from the ground truth, as in cross-validation."""
        from spatialcontext.inference.presence_predictor import PresenceQuery
        from spatialcontext.tasks.presence.context import assign_primary_organs, locate_primary_organ

        excluded_labels = [label for label, name in enumerate(dataset.classes) if name not in predictor.primaries]
        assign_primary_organs(dataset, excluded_labels, None)

        def load_query(frame: Frame) -> PresenceQuery:
            primary = predictor.classes.index(dataset.classes[frame.primary or 0])
            return PresenceQuery(load_rgb(frame.image), primary, locate_primary_organ(frame))

        batches = predictor.load_batches(load_query, [frame for frame in dataset.frames if frame.primary is not None])
        predictions = chain.from_iterable(map(predictor.predict_frames, batches))
        for frame in dataset.frames:
            yield Findings(source=MODEL_SOURCE) if frame.primary is None else next(predictions)

    def build_pipeline(self, predictor: PresencePredictor, options: PredictOptions) -> Pipeline:
        from spatialcontext.inference.pipelines import PresencePipeline

        arguments = {"mask": options.mask, "box": options.box, "point": options.point}
        location: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
        if len(location) + bool(options.context) != 1 or (location and not options.organ):
            raise OptionError(
                "The classifier needs its context: --context DETECTOR, or --organ NAME with one of --mask, --box "
                "and --point."
            )
        if options.mask is not None:
            mask_path = Path(options.mask)
            if not mask_path.exists():
                raise DataError(f"--mask {options.mask} does not exist.")
            # A directory has a mask for each image, which is read with that image.
            location = {} if mask_path.is_dir() else {"mask": load_mask(mask_path)}
        return PresencePipeline(predictor, load_context_detector(options), options.threshold, options.organ, location)
