"""The HTML of the app's introduction, messages and tables. Class and file names are escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

import jinja2

from spatialcontext.app.models import AppModels
from spatialcontext.inference.class_scores import ClassScore
from spatialcontext.structures.findings import Findings
from spatialcontext.visualization.drawing import get_color

MAX_LISTED_NAMES = 8
_DISCLAIMER = "For research only: this is not a medical device, and must not guide care."
_LOCAL_NOTICE = "Uploads go only to the computer that runs this app."
_SPACE_NOTICE = (
    "Uploads go to Hugging Face's servers, where this Space runs, and are deleted from it after about an hour. "
    "Upload no patient data that you may not send there."
)
_TABLE_TEMPLATE = jinja2.Template(
    """<table class="predictions"><caption>{{ question }}</caption>
<tr><th>{{ heading }}</th><th>Score</th><th>Threshold</th><th>Result</th></tr>
{% for row in rows %}<tr>
<td>{% if row.color %}<span style="color: {{ row.color }}">■</span> {% endif %}
{{- row.score.name | replace("_", " ") }}</td>
{% for value in row.score.format_values() %}<td>{{ value }}</td>{% endfor %}<td>{{ row.result }}</td>
</tr>{% endfor %}</table>""",
    autoescape=True,
)


class _TableRow(NamedTuple):
    score: ClassScore
    result: str
    color: str | None = None


def format_paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def join_names(names: Sequence[str], conjunction: str = "and") -> str:
    """Return class `names` as a phrase, which counts those beyond `MAX_LISTED_NAMES`."""
    items = [name.replace("_", " ") for name in names[:MAX_LISTED_NAMES]]
    if len(names) > MAX_LISTED_NAMES:
        items.append(f"{len(names) - MAX_LISTED_NAMES} more")
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_introduction(models: AppModels, is_space: bool) -> str:
    """Return what `models` predict, what they are not for, and where uploads go."""
    sentences = []
    if models.detector:
        sentences.append(f"The detector finds {join_names(models.detector.classes)} in surgical images and video.")
    if classifier := models.presence_classifier:
        sentences.append(
            f"Given where the {join_names(classifier.primaries, 'or')} is in a surgical image, the classifier "
            f"estimates which of {join_names(classifier.classes)} are visible."
        )
    if models.frame_classifier:
        labels = join_names(models.frame_classifier.classes)
        sentences.append(f"The frame-label model rates a whole surgical image for: {labels}.")
    notice = _SPACE_NOTICE if is_space else _LOCAL_NOTICE
    return format_paragraphs([" ".join(sentences), f"{_DISCLAIMER} {notice}"])


def format_detection_table(scores: Sequence[ClassScore], detections: Findings) -> str:
    """Return a row for each class of the detector, with its best score."""
    rows = []
    for label, score in enumerate(scores):
        count = int((detections.labels == label).sum())
        result = {0: "not found", 1: "found"}.get(count, f"{count} found")
        rows.append(_TableRow(score, result, get_color(label)))
    return _TABLE_TEMPLATE.render(question="Which structures are found?", heading="Detector", rows=rows)


def format_label_table(heading: str, question: str, scores: Sequence[ClassScore]) -> str:
    """Return a classifier's yes or no to `question` for each label."""
    rows = [_TableRow(score, "yes" if score.margin >= 0 else "no") for score in scores]
    return _TABLE_TEMPLATE.render(question=question, heading=heading, rows=rows)
