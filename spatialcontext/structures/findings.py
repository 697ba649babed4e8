"""`Findings`: the ground truth or the predictions of one frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from PIL import Image

from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import ImageInput, as_rgb
from spatialcontext.structures.masks import Rle
from spatialcontext.structures.overlaps import subtract_smaller_masks

if TYPE_CHECKING:
    import pandas


class AnnotationSource(NamedTuple):
    """The annotator or model that produced a `Findings`."""

    is_model: bool
    name: str | None = None

    def __str__(self) -> str:
        return self.name or ("a model" if self.is_model else "a person")


HUMAN_SOURCE = AnnotationSource(is_model=False)
MODEL_SOURCE = AnnotationSource(is_model=True)


@dataclass(eq=False, repr=False, slots=True)
class Findings:
    """The n instances and the frame labels of one frame. A predictor's instances are sorted by descending score.

    Attributes:
        classes: The class names.
        boxes: (n, 4) xyxy boxes in pixels.
        labels: (n,) indices into `classes`.
        scores: (n,) confidences from 0 to 1. Ground truth has the score 1.
        outlines: Each instance's mask as a COCO RLE, or None if it has only a box.
        track_ids: (n,) track ids in a video, with -1 for an unconfirmed track. None for an image.
        frame_labels: A value from 0 to 1 for each frame-level label. An absent label is unknown.
        source: The annotator or model.
        seen_in_training: Whether the model is known to have trained on this frame.
        foreign: Whether the model rejected the frame as out of distribution.
        image: The default image of `plot`.
        present: The frame labels that reach their thresholds.
        prompt: The text input of the presence classifier.
        mask_logits: Each instance's low-resolution mask, until a predictor upsamples it into `outlines`; else empty.
        disjoint_outlines: A predictor's `outlines` without the pixels where another class has a higher mask logit.
    """

    classes: Sequence[str] = ()
    boxes: Array = field(default_factory=lambda: np.empty((0, 4)))
    labels: Array = field(default_factory=lambda: np.empty(0, np.int64))
    scores: Array = field(default_factory=lambda: np.empty(0))
    outlines: list[Rle | None] = field(default_factory=list)
    track_ids: Array | None = None
    frame_labels: dict[str, float] = field(default_factory=dict)
    source: AnnotationSource = HUMAN_SOURCE
    seen_in_training: bool = False
    foreign: bool = False
    image: ImageInput | None = None
    present: list[str] = field(default_factory=list)
    prompt: str | None = None
    mask_logits: list[Array] = field(default_factory=list)
    disjoint_outlines: list[Rle | None] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not len(self.scores):
            self.scores = np.ones(len(self.labels))
        if not self.outlines:
            self.outlines = [None] * len(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> list[str]:
        """Each instance's class name."""
        return [self.classes[label] for label in self.labels]

    @property
    def masks(self) -> list[Array | None]:
        """Each instance's mask as a (height, width) boolean array, or None if it has only a box."""
        return [None if rle is None else masks.decode(rle) for rle in self.outlines]

    @property
    def probabilities(self) -> dict[str, float]:
        """The `frame_labels` of a classifier."""
        return self.frame_labels

    @property
    def is_prediction(self) -> bool:
        """Whether `source` is a model."""
        return self.source.is_model

    def resolve_overlaps(self) -> list[Rle | None]:
        """Return the masks for drawings and pre-labels, in which predictions of different classes do not overlap.

        Without `disjoint_outlines`, the smaller mask wins. Ground truth is returned as it was annotated.
        """
        if not self.is_prediction:
            return self.outlines
        return self.disjoint_outlines or subtract_smaller_masks(self.outlines, self.labels.tolist())

    def take(self, selection: slice | Sequence[int] | Array) -> Self:
        """Return a copy with the instances that a slice, indices or a boolean array select."""
        indices = np.arange(len(self))[selection]
        return replace(
            self,
            boxes=self.boxes[indices],
            labels=self.labels[indices],
            scores=self.scores[indices],
            outlines=[self.outlines[index] for index in indices],
            track_ids=None if self.track_ids is None else self.track_ids[indices],
            mask_logits=[self.mask_logits[index] for index in indices if self.mask_logits],
            disjoint_outlines=[self.disjoint_outlines[index] for index in indices if self.disjoint_outlines],
        )

    def sort_by_score(self) -> Self:
        """Return a copy in descending order of score. Ties keep their order."""
        return self.take(np.argsort(-self.scores, kind="stable"))

    def table(self) -> pandas.DataFrame:
        """Return a table with a row for each instance, followed by a row for each frame label."""
        import pandas

        rows = [
            [name, score, *box, None if rle is None else masks.get_area(rle)]
            for name, score, box, rle in zip(self.names, self.scores, self.boxes, self.outlines, strict=True)
        ]
        rows += [[name, value, *[None] * 5] for name, value in self.frame_labels.items()]
        return pandas.DataFrame(rows, columns=["class", "score", "left", "top", "right", "bottom", "outlined pixels"])

    def plot(self, image: ImageInput | None = None) -> Image.Image:
        """Draw the findings on a copy of `image`, which defaults to the predictor's input."""
        from spatialcontext.visualization.drawing import draw_findings

        pixels = as_rgb(self.image if image is None else image).copy()
        return Image.fromarray(draw_findings(pixels, self))

    def __repr__(self) -> str:
        lines = [
            f"  {name} {score:.2f} at {box.round().astype(int).tolist()}"
            for name, score, box in zip(self.names, self.scores, self.boxes, strict=True)
        ]
        lines += [f"  {name} {value:.2f}" for name, value in self.frame_labels.items()]
        if not lines:
            lines = ["  none: the frame is out of distribution" if self.foreign else "  none"]
        return "\n".join([f"Findings by {self.source}:", *lines])

    def _repr_html_(self) -> str:
        return self.table().to_html(float_format="{:.2f}".format, na_rep="", index=False)


def concatenate_findings(groups: Sequence[Findings]) -> Findings:
    """Concatenate the instances of `groups`, which are of one frame. The other fields are those of the first."""
    track_ids = [group.track_ids for group in groups if group.track_ids is not None]
    return replace(
        groups[0],
        boxes=np.concatenate([group.boxes for group in groups]),
        labels=np.concatenate([group.labels for group in groups]),
        scores=np.concatenate([group.scores for group in groups]),
        outlines=[rle for group in groups for rle in group.outlines],
        track_ids=np.concatenate(track_ids) if len(track_ids) == len(groups) else None,
        mask_logits=[logits for group in groups for logits in group.mask_logits],
        disjoint_outlines=[],
    )
