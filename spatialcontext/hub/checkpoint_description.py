"""What a saved checkpoint is and can do, according to its stored config and the code that was saved with it.

The config is not loaded through the installed config class, which would migrate it and register pipelines that a
checkpoint of an earlier version does not have.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from spatialcontext.errors import CheckpointError
from spatialcontext.files import read_json
from spatialcontext.schemas import validate_fields


@dataclass(frozen=True)
class CustomPipeline:
    impl: str  # "module.Class"


@dataclass(frozen=True)
class StoredConfig:
    """The fields of either model's `config.json` that a card needs. The config classes document them."""

    id2label: dict[int, str]
    auto_map: dict[str, str] = field(default_factory=dict)
    custom_pipelines: dict[str, CustomPipeline] = field(default_factory=dict)
    init_license: str | None = None
    lineage: object = None
    thresholds: list[float] | None = None

    # The detector's.
    score_shifts: list[float] | None = None
    prior_strength: float = 0
    prior_means: list[list[float]] | None = None
    proposals_per_class: int = 0
    outlines: bool = False
    query_masks: bool = False
    traced_classes: list[int] | None = None
    mask_box_weights: list[float] | None = None
    mask_score_weights: list[float] | None = None

    # The classifier's.
    calibration: list[list[float]] | None = None
    primary_classes: list[int] | None = None
    context_classes: list[str] | None = None

    @classmethod
    def from_checkpoint(cls, directory: Path) -> Self:
        path = directory / "config.json"
        return validate_fields(cls, read_json(path), str(path), CheckpointError)

    @property
    def class_names(self) -> list[str]:
        return [self.id2label[label] for label in sorted(self.id2label)]

    @property
    def decoder_bypass_classes(self) -> list[str]:
        """The classes whose mask, box and score all come from the dense head, and none from the decoder."""
        if self.query_masks:
            return []
        weights = zip(self.mask_box_weights or [], self.mask_score_weights or [], strict=False)
        labels = self.traced_classes or [label for label, pair in enumerate(weights) if pair == (1, 1)]
        return [self.id2label[label] for label in labels]


def find_pipeline_tag(directory: Path, config: StoredConfig) -> str | None:
    """Return the task with which `transformers.pipeline` runs the checkpoint in `directory`, or None."""
    if config.context_classes:  # It needs a second model, which a pipeline does not load.
        return None
    for task, pipeline in config.custom_pipelines.items():
        module_name = pipeline.impl.partition(".")[0]
        if (directory / f"{module_name}.py").is_file():
            return task
    return "object-detection" if "AutoModelForObjectDetection" in config.auto_map else None
