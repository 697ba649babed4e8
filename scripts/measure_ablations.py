"""Measure what a trained detector loses when one part of it is changed at inference, with its weights unchanged."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tyro

from spatialcontext import compare
from spatialcontext.console import silence_transformers
from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.files import write_json
from spatialcontext.hardware import select_device
from spatialcontext.inference.backends import RuntimeConfig
from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.metrics.coco_results import CocoResult, encode_frame_results
from spatialcontext.models.gsp.configuration_gsp import GSPConfig
from spatialcontext.runs.directory import Run
from spatialcontext.runs.sources import load_dataset_with_images
from spatialcontext.structures.images import load_rgb

Ablation = Callable[[GSPConfig], dict[str, Any]]  # Returns the config fields to replace.
ABLATIONS: dict[str, Ablation] = {
    "no-prior": lambda config: {"prior_strength": 0},
    "mirrored-prior": lambda config: {"prior_means": [[-x, -y] for x, y in config.prior_means or []]},
    "prior-shifts-roi": lambda config: {"prior_shifts_roi": True},
    "decoder-only": lambda config: {"mask_box_weights": None, "mask_score_weights": None},
    "no-roi": lambda config: {"close_up": None},
}


def predict_fold(run: Run, dataset: AnnotatedDataset, fold: int, ablation: Ablation) -> Iterator[CocoResult]:
    """Yield the COCO results of the ablated checkpoint of `fold` on its held-out frames."""
    checkpoint = run.get_checkpoint_path(fold)
    overrides = ablation(GSPConfig.from_pretrained(checkpoint)) | {"score_shifts": None}
    predictor = DetectionPredictor([checkpoint], RuntimeConfig(select_device()), overrides)
    for frame in dataset.frames:
        if frame.video in run.folds[fold]:
            yield from encode_frame_results(frame, predictor(load_rgb(frame.image), threshold=0), dataset)


@silence_transformers()
def main(run: Path, /, out: Path) -> None:
    """Write the results of each ablation, and their comparison with the run.

    Args:
        run: A finished run of `train detector`.
        out: The output directory. Results that it already has are reused.
    """
    run_directory = Run(run)
    dataset = load_dataset_with_images(run_directory)
    for name, ablation in ABLATIONS.items():
        for fold in run_directory.finished_folds:
            if not (path := out / name / f"fold-{fold}.json").exists():
                write_json(path, list(predict_fold(run_directory, dataset, fold, ablation)), indent=None)
    write_json(out / "ablations.json", compare(run, *(out / name for name in ABLATIONS)))


if __name__ == "__main__":
    tyro.cli(main)
