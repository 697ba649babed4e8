"""The study of the SpatialContext paper: the presence classifier, its baselines and its controls."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from spatialcontext.errors import DataError
from spatialcontext.metrics.coco_results import read_coco_results
from spatialcontext.metrics.evaluator import Evaluator
from spatialcontext.options import StudyClassifierOptions
from spatialcontext.runs.directory import Run
from spatialcontext.runs.methods import MethodResults, load_external_method
from spatialcontext.tasks.detection.study import build_yolo_spec, get_schedule_options
from spatialcontext.tasks.interface import MethodSpec, StoredRecipes
from spatialcontext.tasks.presence.baselines import CoOpLearner, ZeroShotLearner
from spatialcontext.tasks.presence.learner import FrozenEncoderLearner, PresenceLearner, prepare_recipe
from spatialcontext.tasks.presence.recipes import RECIPES, PresenceRecipe, build_control_recipes
from spatialcontext.training.experiment import Experiment
from spatialcontext.training.recipes import resolve_recipe


def list_study_methods(
    experiment: Experiment, options: StudyClassifierOptions, stored: StoredRecipes
) -> list[MethodSpec]:
    """Return the selected recipe, the paper's recipe if it differs, the baselines and the controls."""
    recipe = prepare_recipe(experiment, options, stored.get("spatialcontext"))
    paper_options = replace(
        options,
        recipe="paper",
        overrides=(),
        image_encoder=recipe.image_encoder,
        text_encoder=recipe.text_encoder,
        size=recipe.size,
        primary=recipe.primary,
    )
    paper_recipe = resolve_recipe(RECIPES, paper_options, PresenceRecipe.from_stored(stored.get("paper")))

    def build_spec(
        kind: str, name: str, learner_class: type[FrozenEncoderLearner], method_recipe: PresenceRecipe
    ) -> MethodSpec:
        # The baselines are optional, because they need a CLIP checkpoint.
        is_optional = learner_class is not PresenceLearner
        return MethodSpec(kind, kind, name, partial(learner_class, experiment, method_recipe), is_optional)

    specs = [build_spec("spatialcontext", "SpatialContext", PresenceLearner, recipe)]
    if recipe != paper_recipe:
        specs.append(build_spec("paper", "SpatialContext, paper's form", PresenceLearner, paper_recipe))
    specs += [
        build_spec("zero-shot", "Zero-shot", ZeroShotLearner, paper_recipe),
        build_spec("biomedcoop", "BiomedCoOp (multi-label, model-written prompts)", CoOpLearner, paper_recipe),
        build_yolo_spec(experiment, options.yolo, get_schedule_options(options, ("epochs", "size"))),
    ]
    for control in build_control_recipes(recipe):
        specs.append(build_spec(control.name.replace(" ", "-"), control.name.capitalize(), PresenceLearner, control))
    return specs


def load_detector_methods(
    experiment: Experiment, paths: Sequence[Path], folds: Sequence[int], evaluator: Evaluator
) -> list[MethodResults]:
    """Evaluate detectors as presence classifiers on `folds`. Each of `paths` is a run or a COCO results file."""
    dataset = experiment.dataset
    methods = []
    for number, path in enumerate(paths, 1):
        name = "Detector's best score" if len(paths) == 1 else f"Detector's best score ({number})"
        run = Run(path)
        if not run.exists:
            fold_videos = {fold: experiment.folds[fold] for fold in folds}
            entries = read_coco_results(path)
            methods.append(load_external_method(name, str(path), entries, dataset, fold_videos, evaluator))
        elif run.folds != experiment.folds or not set(folds) <= set(run.finished_folds):
            raise DataError(
                f"--detections {path} has other folds than this study, or has not finished them. "
                "Give both the same --folds file."
            )
        else:
            methods.append(run.build_method(dataset, name, evaluator).select_folds(folds))
    return methods
