"""The GSP paper's study: the recipe at each prior strength, beside its controls and baselines."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from spatialcontext.errors import OptionError
from spatialcontext.metrics.evaluator import AggregateMetric
from spatialcontext.metrics.matches import compute_nanmean, compute_value
from spatialcontext.options import DetectorOptions, StudyDetectorOptions, TrainingOptions
from spatialcontext.reporting.summary import Analysis
from spatialcontext.runs.methods import MethodResults
from spatialcontext.tasks.detection.baselines import BaselineLearner
from spatialcontext.tasks.detection.geometry import is_fine_grained
from spatialcontext.tasks.detection.init_checkpoint import InitCheckpoint
from spatialcontext.tasks.detection.learner import GspLearner
from spatialcontext.tasks.detection.mask_baselines import MaskBaselineLearner
from spatialcontext.tasks.detection.recipes import (
    FINE_GRAINED_RECIPES,
    PAPER,
    RECIPES,
    DetectorRecipe,
    build_baseline_recipe,
    build_mask_baseline_recipe,
    resolve_detector_recipe,
)
from spatialcontext.tasks.detection.yolo import YoloLearner
from spatialcontext.tasks.interface import MethodSpec, StoredRecipes
from spatialcontext.training.cross_validation import Learner
from spatialcontext.training.experiment import Experiment
from spatialcontext.training.recipes import StoredRecipe

PAPER_STRENGTHS = (1.0, 3.0, 5.0, 7.0)

_LEARNER_CLASSES: dict[str, Callable[[Experiment, DetectorRecipe], Learner]] = {
    "gsp": GspLearner,
    "auto": BaselineLearner,
    "segmentation": MaskBaselineLearner,
    "yolo": YoloLearner,
}


def build_learner(experiment: Experiment, recipe: DetectorRecipe) -> Learner:
    """Return the learner of the recipe's model family."""
    return _LEARNER_CLASSES[recipe.family](experiment, recipe)


def select_recipes(experiment: Experiment) -> Mapping[str, DetectorRecipe]:
    """Return the recipes by name, in their fine-grained variants if the dataset needs those."""
    dataset = experiment.dataset
    return FINE_GRAINED_RECIPES if is_fine_grained(dataset.frames, experiment.roles, len(dataset.classes)) else RECIPES


def choose_detector_recipe(
    experiment: Experiment, options: DetectorOptions, stored: StoredRecipe | None
) -> DetectorRecipe:
    """Resolve the recipe for the experiment's dataset. `stored` is that of a started or an extended run."""
    if stored and stored.get("distilled"):
        raise OptionError("That run is a student. Continue it with `distill`, or extend its teacher and distill again.")
    return resolve_detector_recipe(options, stored, select_recipes(experiment))


def get_schedule_options(options: TrainingOptions, names: Sequence[str]) -> dict[str, Any]:
    """Return the options among `names` that the user set, which also apply to the baselines."""
    return {name: getattr(options, name) for name in names if getattr(options, name)}


def build_yolo_spec(experiment: Experiment, weights: str, schedule: Mapping[str, Any]) -> MethodSpec:
    """Return the optional YOLO baseline that starts from `weights`, with the recipe fields `schedule`."""
    build = partial(YoloLearner, experiment, build_baseline_recipe(weights, "yolo").replace_fields(**schedule))
    return MethodSpec("yolo", "yolo", Path(weights).stem.replace("yolo", "YOLO"), build, is_optional=True)


def choose_strengths(options: StudyDetectorOptions, recipe: DetectorRecipe, stored: StoredRecipes) -> Sequence[float]:
    """Return `options.strengths`, or else the default for `recipe` together with the strengths of the `stored` runs.

    A model with proposals gets no sweep by default, because λ has no measurable effect on its accuracy.
    """
    if options.strengths is None:
        default_strengths = (PAPER.prior_strength,) if recipe.proposals else PAPER_STRENGTHS
        stored_strengths = (fields["prior_strength"] for fields in stored.values() if fields["family"] == "gsp")
        return sorted({*default_strengths, *stored_strengths} - {0})
    if not options.strengths or min(options.strengths) <= 0:
        raise OptionError(f"--strengths must be above 0, got {options.strengths}. `dab-detr` in --systems is λ = 0.")
    return options.strengths


def list_study_methods(
    experiment: Experiment, options: StudyDetectorOptions, stored: StoredRecipes
) -> list[MethodSpec]:
    """Return the study's methods: GSP at each strength, the two controls, and the baselines."""
    stored_recipe = next((recipe for recipe in stored.values() if recipe["family"] == "gsp"), None)
    if stored_recipe is not None:  # Reset the fields in which the study's methods differ.
        stored_recipe = stored_recipe | {"prior_strength": PAPER.prior_strength, "shuffled_prior": False}
    recipe = choose_detector_recipe(experiment, options, stored_recipe)
    if recipe.prior_strength != PAPER.prior_strength or options.prior_strength is not None:
        raise OptionError("A study takes its values of λ from --strengths. `dab-detr` in --systems is λ = 0.")
    strengths = choose_strengths(options, recipe, stored)
    schedule = get_schedule_options(options, ("epochs", "batch_size", "size", "max_steps"))

    def specify_gsp(kind: str, directory_name: str, name: str, **changes: Any) -> MethodSpec:
        build = partial(build_learner, experiment, recipe.replace_fields(**changes))
        return MethodSpec(kind, directory_name, name, build, timing_group="gsp")

    def build_baseline(checkpoint: str) -> Learner:
        if InitCheckpoint.fetch(checkpoint).segmentation_kind:
            return build_learner(experiment, build_mask_baseline_recipe(checkpoint, recipe))
        return build_learner(experiment, build_baseline_recipe(checkpoint).replace_fields(**schedule))

    def specify_baseline(kind: str, directory_name: str, name: str, checkpoint: str) -> MethodSpec:
        return MethodSpec(kind, directory_name, name, partial(build_baseline, checkpoint))

    default_strength = min(strengths, key=lambda strength: abs(strength - PAPER.prior_strength))
    specs = []
    for strength in strengths:
        spec = specify_gsp("gsp", f"gsp-{strength:g}", f"GSP λ={strength:g}", prior_strength=strength)
        specs.append(replace(spec, is_default=strength == default_strength))
    no_prior_name = "No prior (λ=0)" if recipe.proposals else "DAB-DETR (λ=0)"
    specs += [
        specify_gsp("dab-detr", "dab-detr", no_prior_name, prior_strength=0.0),
        specify_gsp("shuffled", "shuffled", "Shuffled prior", shuffled_prior=True, prior_strength=default_strength),
        specify_baseline("detr", "detr", "DETR", options.detr),
        build_yolo_spec(experiment, options.yolo, schedule),
    ]
    for checkpoint in options.baselines:
        name = Path(checkpoint).name
        spec = specify_baseline("baseline", "baseline-" + re.sub(r"[^\w.-]+", "-", name), name, checkpoint)
        specs.append(replace(spec, is_always_run=True))
    return specs


def choose_per_fold(candidates: Sequence[MethodResults], metric: AggregateMetric) -> dict[int, MethodResults]:
    """For each fold, return the candidate that is best on the other folds. The first wins ties, and a single fold."""
    scores = np.array(
        [
            [
                compute_nanmean([compute_value(statistic) for seed in fold for statistic in seed])
                for fold in method.get_statistic_grid(metric)
            ]
            for method in candidates
        ]
    )
    return {
        fold: candidates[int(np.nan_to_num(compute_nanmean(np.delete(scores, index, 1), 1)).argmax())]
        for index, fold in enumerate(candidates[0].runs[0])
    }


def _select_strengths(analysis: Analysis, methods: list[MethodResults]) -> MethodResults:
    """Return GSP with each fold's λ chosen on the other folds."""
    candidates = sorted(methods, key=lambda method: abs((method.prior_strength or 0) - PAPER.prior_strength))
    selected = choose_per_fold(candidates, analysis.compared_metrics[0])
    selections = ", ".join(f"λ={method.prior_strength:g} for fold {fold}" for fold, method in selected.items())
    rule = "the one with the best mAP50 on the other folds" if len(selected) > 1 else "the one nearest the paper's"
    analysis.notes.append(f"The headline λ is {rule}: {selections}.")
    seeds = range(len(candidates[0].runs))
    return MethodResults(
        "GSP",
        runs=[{fold: method.runs[seed][fold] for fold, method in selected.items()} for seed in seeds],
        training={fold: method.training[fold] for fold, method in selected.items()},
        is_held_out=all(method.is_held_out for method in candidates),
    )


def select_study_pairs(analysis: Analysis, kinds: Mapping[str, str]) -> None:
    """Pair the selected strength with every other kind of method. Strengths are not compared with each other."""
    analysis.strength_sweep = [name for name, kind in kinds.items() if kind in ("gsp", "dab-detr")]
    gsp_methods = [method for method in analysis.methods if kinds[method.name] == "gsp"]
    if len(gsp_methods) > 1:
        analysis.methods.insert(0, _select_strengths(analysis, gsp_methods))
    primary, *others = analysis.methods
    analysis.pairs = [(other.name, primary.name) for other in others if kinds[other.name] != "gsp"]
