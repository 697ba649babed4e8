"""Detection and segmentation with GSP-DAB-DETR."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from spatialcontext.data.case_alignment import adopt_case_ids
from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.folds import require_video_ids
from spatialcontext.errors import OptionError
from spatialcontext.metrics.coco_results import CocoResults
from spatialcontext.metrics.matches import ClassMatches
from spatialcontext.metrics.thresholds import calibrate_scores, compute_logit_shift, fit_threshold
from spatialcontext.options import EvaluateOptions, PredictOptions, StudyDetectorOptions, TrainDetectorOptions
from spatialcontext.reporting.summary import Analysis
from spatialcontext.runs.directory import Run
from spatialcontext.runs.extension import extend_dataset
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.detection.evaluator import DetectionEvaluator
from spatialcontext.tasks.detection.report_sections import DetectionReportSections
from spatialcontext.tasks.interface import LearnerSet, MethodSpec, StoredRecipes, Task
from spatialcontext.training.recipes import StoredRecipe

if TYPE_CHECKING:
    from spatialcontext.inference.detector import DetectionPredictor
    from spatialcontext.inference.pipelines import Pipeline
    from spatialcontext.training.experiment import Experiment


class DetectionTask(Task[TrainDetectorOptions, StudyDetectorOptions, "DetectionPredictor"]):
    """The learners, evaluator, thresholds and pipeline of the detector."""

    name = "detector"
    title = "GSP-DAB-DETR"
    model_type = "gsp-dab-detr"
    pipeline_tag = "object-detection"
    evaluator = DetectionEvaluator()
    report_sections = DetectionReportSections()

    def build_learners(
        self, experiment: Experiment, options: TrainDetectorOptions, stored: StoredRecipe | None
    ) -> LearnerSet:
        from spatialcontext.tasks.detection.study import build_learner, choose_detector_recipe

        if stored is None and (base_run := self.get_base_run(options)):
            stored = base_run.settings.recipe
        return LearnerSet(build_learner(experiment, choose_detector_recipe(experiment, options, stored)), {})

    def is_baseline(self, recipe: StoredRecipe) -> bool:
        return recipe["family"] != "gsp"

    def get_base_run(self, options: TrainDetectorOptions) -> Run | None:
        if options.extends is None:
            return None
        run = Run(options.extends)
        if not run.exists or run.settings.task != self.name:
            raise OptionError(f"--extends {options.extends} is not a run directory of `train detector`.")
        return run

    def load_dataset(
        self, data: Any, options: TrainDetectorOptions | StudyDetectorOptions | EvaluateOptions
    ) -> AnnotatedDataset:
        dataset = super().load_dataset(data, options)
        base_run = self.get_base_run(options) if isinstance(options, TrainDetectorOptions) else None
        if base_run is None:
            return dataset
        adopt_case_ids(dataset, base_run.read_dataset(), is_stated=options.videos is not None)
        require_video_ids(dataset)
        return extend_dataset(base_run, dataset)

    def list_study_methods(
        self, experiment: Experiment, options: StudyDetectorOptions, stored: StoredRecipes
    ) -> list[MethodSpec]:
        from spatialcontext.tasks.detection.study import list_study_methods

        return list_study_methods(experiment, options, stored)

    def select_study_pairs(self, analysis: Analysis, kinds: Mapping[str, str]) -> None:
        from spatialcontext.tasks.detection.study import select_study_pairs

        select_study_pairs(analysis, kinds)

    def fit_decision_fields(self, matches: Sequence[ClassMatches], config: Mapping[str, Any]) -> dict[str, Any]:
        thresholds = map(fit_threshold, matches)
        return {
            "score_shifts": [compute_logit_shift(threshold) for threshold in thresholds],
            "thresholds": [0.5] * len(matches),
        }

    def calibrate_entries(self, entries: CocoResults, config: Mapping[str, Any]) -> CocoResults:
        if shifts := config.get("score_shifts"):
            for entry in entries:
                shift = shifts[config["label2id"][entry["category"]]]
                entry["score"] = round(float(calibrate_scores(entry["score"], (1, shift))), 10)
        return entries

    def predict_dataset(self, predictor: DetectionPredictor, dataset: AnnotatedDataset) -> Iterator[Findings]:
        return predictor.iterate_predictions([frame.image for frame in dataset.frames], threshold=0)

    def build_pipeline(self, predictor: DetectionPredictor, options: PredictOptions) -> Pipeline:
        from spatialcontext.inference.pipelines import DetectionPipeline

        if any(getattr(options, name) is not None for name in ("context", "organ", "mask", "box", "point")):
            raise OptionError(
                "--context, --organ, --mask, --box and --point are for the classifier, and this model is a detector."
            )
        return DetectionPipeline(predictor, options.threshold)
