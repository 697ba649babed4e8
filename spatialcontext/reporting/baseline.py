"""The baseline of a classifier that always answers yes, which a high sensitivity or precision must be read against."""

from spatialcontext.metrics.matches import compute_nanmean
from spatialcontext.reporting.summary import Analysis, Summary, get_scored_classes
from spatialcontext.visualization.tables import Table, format_number


def compute_baseline_precisions(analysis: Analysis) -> dict[str, float]:
    """Return, by class name, the fraction of its scored frames that are positive, as a mean over folds."""
    folds = analysis.methods[0].runs[0].values()
    return {
        name: compute_nanmean([compute_nanmean(fold.class_matches[label].true_positives[0]) for fold in folds])
        for label, name in enumerate(analysis.dataset.classes)
    }


def build_baseline_table(analysis: Analysis, summary: Summary) -> Table:
    """Return the primary method's sensitivity and precision beside those of always answering yes."""
    baseline_precisions = compute_baseline_precisions(analysis)
    rows = []
    for name in get_scored_classes(summary.primary_scores):
        scores = summary.primary_scores["per_class"][name]
        values = (scores["sensitivity"], 1.0, scores["precision"], baseline_precisions[name])
        rows.append([name, *map(format_number, values)])
    header = ["Class", "Sensitivity", "Sensitivity, always yes", "Precision", "Precision, always yes"]
    caption = (
        f"{analysis.methods[0].name}, beside answering yes in every scored frame. The precision of that baseline is "
        "the fraction of frames with the class, as a mean over folds."
    )
    return Table("baseline", "Always answering yes", header, rows, caption)
