"""`demo`: both models, end to end, on the synthetic phantom."""

import shlex
import sys
from pathlib import Path

from spatialcontext.console import logger
from spatialcontext.data.phantom import make_phantom
from spatialcontext.files import JsonObject, validate_empty_directory
from spatialcontext.workflows.predict import predict
from spatialcontext.workflows.study import study_detector
from spatialcontext.workflows.train import train_classifier

# Small encoders, which download quickly. BiomedCLIP, the classifier's default, has 780 MB.
IMAGE_ENCODER = "facebook/dinov2-small"
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_COMMON_OPTIONS = {"folds": 3, "size": (112, 182), "anchors": ("ligament", "triangle")}
# A fold's thresholds come from the other folds, so their scores must have converged to a similar scale. Without the ROI
# pass and with two trained blocks, there is time for enough steps.
_DETECTOR_OVERRIDES = ("close_up=null", "frozen_blocks=10")


def format_app_command(models: list[Path], examples: Path) -> str:
    """Return the shell command that opens `models` in the app, with this interpreter, which may not be on the PATH."""
    return shlex.join(map(str, [sys.executable, "-m", "spatialcontext", "app", *models, "--examples", examples]))


def run_demo(
    out: Path | str, epochs: int = 5, image_encoder: str = IMAGE_ENCODER, text_encoder: str = TEXT_ENCODER
) -> JsonObject:
    """Generate a phantom, cross-validate both models on it, and run the detector on new frames.

    The detector is trained with and without its prior, and the classifier with its controls.

    Args:
        out: An empty directory for the data, the runs and the predictions.
        epochs: The number of epochs of the detector.
        image_encoder: The vision transformer of both models, as a Hub id or a directory.
        text_encoder: The classifier's text encoder, as a Hub id or a directory.

    Returns:
        The result of `study_detector` under `detector`, and that of `train_classifier` under `classifier`.

    Raises:
        CheckpointError: An encoder cannot be fetched or loaded.
        OutputConflictError: `out` is not empty.
    """
    directory = Path(out)
    validate_empty_directory(directory)
    data = make_phantom(directory / "phantom", frames=8, hard=True)
    detector_results = study_detector(
        data,
        directory / "detector",
        recipe="quick",
        systems=("gsp", "dab-detr"),
        init=image_encoder,
        epochs=epochs,
        overrides=_DETECTOR_OVERRIDES,
        **_COMMON_OPTIONS,
    )
    classifier_metrics = train_classifier(
        data,
        directory / "classifier",
        image_encoder=image_encoder,
        text_encoder=text_encoder,
        final=False,
        **_COMMON_OPTIONS,
    )
    test_data = make_phantom(directory / "unseen", videos=4, frames=2, size=(560, 336), seed=1, hard=True)
    detector_run = directory / "detector" / "runs" / "gsp-3-seed-0"
    test_images = test_data.parent / "images"
    predict(detector_run, test_images, directory / "pictures")
    gsp_scores = next(iter(detector_results["systems"].values()))
    class_scores = ", ".join(f"{name} {scores['ap_50']:.2f}" for name, scores in gsp_scores["per_class"].items())
    logger.info(
        f"\nAll of this is synthetic data. The detector's AP50 on held-out videos: {class_scores}.\n"
        f"  Detector report    {directory / 'detector' / 'report.html'}\n"
        f"  Detector tables    {directory / 'detector' / 'tables'}\n"
        f"  Classifier report  {directory / 'classifier' / 'report.html'}\n"
        f"  Predictions        {directory / 'pictures' / 'images'}\n\n"
        "Try both models in the browser, on the phantom (it needs this package's `app` extra):\n"
        f"  {format_app_command([detector_run, directory / 'classifier'], test_images)}"
    )
    return {"detector": detector_results, "classifier": classifier_metrics}
