"""A checkpoint's model card. It has metrics and class names, and nothing that identifies a frame or a patient."""

import hashlib
import re
from pathlib import Path

import jinja2
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from spatialcontext.console import logger
from spatialcontext.data.offsets import PairPrior
from spatialcontext.files import read_text, write_atomically, write_text
from spatialcontext.hub.checkpoint_description import StoredConfig, find_pipeline_tag
from spatialcontext.reporting.summary import Summary, format_headline
from spatialcontext.reporting.tables import format_input_size
from spatialcontext.runs.directory import FINAL, Run, SplitId
from spatialcontext.tasks.interface import Task
from spatialcontext.visualization.tables import Table, escape_markdown, format_number

MODEL_ID_PLACEHOLDER = "path/to/this/folder"  # A push replaces it with the repository's id, in earlier cards too.
_PERMISSIVE_LICENSES = {"apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "cc0-1.0"}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("spatialcontext_model_cards", "."), trim_blocks=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.filters["escape_markdown"] = escape_markdown


def get_license_id(data_license: str | None, init_license: str | None) -> str:
    """Return the Hub's id of the data's Creative Commons license, which also binds the weights, or else "other".

    It is "other" too if `init_license`, that of the initial weights, may add restrictions.
    """
    match = re.fullmatch(r"cc[ -]by((?:[ -](?:nc|sa|nd))*)[ -]4\.0( \([^)]*\))?", (data_license or "").lower())
    if not match:
        return "other"
    license_id = f"cc-by{match[1].replace(' ', '-')}-4.0"
    init_ids = set(init_license.lower().split(" + ")) if init_license else set()
    return license_id if init_ids <= {license_id, *_PERMISSIVE_LICENSES} else "other"


def _build_eval_results(task: Task, summary: Summary) -> list[EvalResult]:
    scores = summary.primary_scores
    dataset_name = "Held-out videos, cross-validated" if scores["held_out"] else "Cross-validation"
    return [
        EvalResult(task.pipeline_tag, "private", dataset_name, key, round(scores[key], 4), metric_name=name)
        for key, name in summary.measures.items()
        if scores[key] is not None
    ]


def _format_score_table(task: Task, summary: Summary, thresholds: list[float]) -> str:
    means = summary.primary_scores["per_class"]
    stds = summary.primary_scores["std"]["per_class"]
    metrics = [metric for metric in task.evaluator.metrics if metric.key in means[summary.classes[0]]]
    rows = []
    for name, threshold in zip(summary.classes, thresholds, strict=True):
        cells = [format_number(means[name][metric.key], stds[name][metric.key]) for metric in metrics]
        rows.append([name, *cells, format_number(threshold)])
    return Table("", "", ["Class", *(metric.name for metric in metrics), "Threshold"], rows).to_markdown()


def _format_prior_table(pairs: list[PairPrior]) -> str:
    rows = []
    for pair in pairs:
        for gaussian in pair.gaussians:
            offsets = map(format_number, gaussian.mean, gaussian.std, strict=True)
            rows.append([pair.dependent, pair.anchor, *offsets, str(gaussian.count)])
    return Table("", "", ["Structure", "Anchor", "x", "y", "Samples"], rows).to_markdown()


def _write_prior_plot(pairs: list[PairPrior], path: Path) -> None:
    from spatialcontext.reporting.offset_plot import plot_offsets

    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(plot_offsets(pairs).png)


def _format_checksum(text: str) -> str:
    return f"<!-- Written by spatialcontext: {hashlib.sha256(text.encode()).hexdigest()[:8]} -->\n"


def _is_edited(path: Path) -> bool:
    """Return whether the card at `path` exists, and does not end with the checksum of its text."""
    if not path.exists():
        return False
    text = read_text(path)
    checksum_length = len(_format_checksum(""))
    return text[-checksum_length:] != _format_checksum(text[:-checksum_length])


def render_model_card(run: Run, split_id: SplitId, task: Task, summary: Summary | None) -> str:
    """Return the card of the checkpoint `split_id`. `summary` has the run's metrics, if any fold is finished."""
    directory = run.get_checkpoint_path(split_id)
    settings = run.settings
    result = run.read_result(split_id)
    config = StoredConfig.from_checkpoint(directory)
    pipeline_tag = find_pipeline_tag(directory, config)
    init_name = result.start or ""
    eval_results = _build_eval_results(task, summary) if summary else []
    card_data = ModelCardData(
        library_name="transformers",
        pipeline_tag=pipeline_tag,
        tags=["spatialcontext", "surgery", "medical"],
        base_model=[name for name in init_name.split(" + ") if re.fullmatch(r"[\w.-]+/[\w.-]+", name)] or None,
        license=get_license_id(settings.licence, config.init_license),
        model_name=task.title if eval_results else None,
        eval_results=eval_results or None,
    )
    text = _TEMPLATES.get_template(f"{task.name}_card.md").render(
        metadata=card_data.to_yaml(),
        title=task.title,
        config=config,
        pipeline_tag=pipeline_tag,
        model_id=MODEL_ID_PLACEHOLDER,
        fold=None if split_id == FINAL else split_id,
        recipe_name=settings.recipe["name"],
        init_name=init_name,
        input_size=format_input_size(result.size, result.looks),
        example_primary=(config.primary_classes or settings.roles.anchors or [0])[0],
        headline=summary and format_headline(summary)[0],
        notes=summary.notes if summary else [],
        has_single_fold=summary and len(summary.folds) == 1,
        score_table=summary and _format_score_table(task, summary, config.thresholds or []),
        prior_table=result.prior and _format_prior_table(result.prior),
        frame_count=result.training_frames,
        video_count=result.training_videos,
        distillation=result.distillation,
        data_license=settings.licence,
    )
    return f"{ModelCard(text)}\n"


def write_model_card(
    run: Run, split_id: SplitId, task: Task, summary: Summary | None, is_outdated: bool = False
) -> None:
    """Write `README.md` and `prior.png` into the checkpoint `split_id`.

    A card that the user has edited is kept. If it `is_outdated`, the new card is written as `README.new.md`.
    """
    directory = run.get_checkpoint_path(split_id)
    path = directory / "README.md"
    if _is_edited(path):
        path = directory / "README.new.md"
        if not is_outdated or _is_edited(path):
            return
        logger.warning(f"The edited card in {directory} is kept, but is outdated. {path.name} has the current metrics.")
    plot_path = directory / "prior.png"
    if not plot_path.exists() and (pairs := run.read_result(split_id).prior):
        _write_prior_plot(pairs, plot_path)
    card = render_model_card(run, split_id, task, summary)
    write_text(path, card + _format_checksum(card))
