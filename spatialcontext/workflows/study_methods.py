"""The selection of a study's methods from `--systems` and `--shares`."""

from collections.abc import Sequence
from dataclasses import replace

from spatialcontext.errors import OptionError
from spatialcontext.options import StudyClassifierOptions, StudyDetectorOptions
from spatialcontext.tasks.interface import MethodSpec, StoredRecipes, Task
from spatialcontext.training.experiment import Experiment

AnyStudyOptions = StudyDetectorOptions | StudyClassifierOptions
LEARNING_CURVE = "curve"  # The `kind` of a method that trains on a fraction of the cases.


def _filter_methods(specs: Sequence[MethodSpec], kinds: Sequence[str]) -> list[MethodSpec]:
    """Return the `specs` of these `kinds`, or all if `kinds` is empty."""
    available = list(dict.fromkeys(spec.kind for spec in specs if not spec.is_always_run))
    if unknown := set(kinds) - set(available):
        raise OptionError(f"--systems has no method {min(unknown)!r}. The methods are: {', '.join(available)}.")
    selected = [spec for spec in specs if not kinds or spec.kind in kinds or spec.is_always_run]
    directory_names = {spec.directory_name for spec in selected}
    names = {spec.name for spec in selected}
    if min(len(directory_names), len(names)) < len(selected):
        raise OptionError("Two methods have the same name. Give each of --strengths and --baselines once.")
    return selected


def select_methods(
    task: Task, experiment: Experiment, options: AnyStudyOptions, stored_recipes: StoredRecipes
) -> list[MethodSpec]:
    """Return the methods to train, the primary one first.

    `options.shares` adds the learning curve of the primary method. Unless `options.systems` is set, no other method is
    then trained.
    """
    specs = task.list_study_methods(experiment, options, stored_recipes)
    if options.shares and not options.systems:
        selected = [next((spec for spec in specs if spec.is_default), specs[0])]
    else:
        selected = _filter_methods(specs, options.systems)
    for fraction in sorted(set(options.shares)):
        subsampled = replace(experiment, options=replace(options, train_share=fraction * options.train_share))
        specs = task.list_study_methods(subsampled, options, stored_recipes)
        spec = next(spec for spec in specs if spec.directory_name == selected[0].directory_name)
        directory_name = f"{spec.directory_name}-share-{fraction:g}"
        name = f"{fraction:.0%} of the operations"
        selected.append(replace(spec, kind=LEARNING_CURVE, directory_name=directory_name, name=name))
    return selected
