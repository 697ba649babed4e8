"""Migration of format 2 configs. It is checkpoint code, so that `from_pretrained` applies it without the package."""

from typing import Any


def migrate_config(config: Any) -> None:
    """Replace `traced_classes`, each of which had one detection with its mask's box and score, with equal outputs."""
    classes = vars(config).pop("traced_classes", None)
    if not classes or config.max_instances:
        return
    labels = range(len(config.fitted_classes or config.id2label))
    config.max_instances = [1 if label in classes else config.most_detections for label in labels]
    config.mask_box_weights = [float(label in classes) for label in labels]
    config.mask_score_weights = list(config.mask_box_weights)
