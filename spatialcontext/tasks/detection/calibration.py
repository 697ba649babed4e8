"""Post-training calibration of a detector: its out-of-distribution classifier, and activation ranges for int8."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from spatialcontext.data.dataset import Frame, sample_evenly
from spatialcontext.hardware import autocast
from spatialcontext.inference import quantization
from spatialcontext.inference.out_of_distribution import fit_ood_classifier
from spatialcontext.inference.preprocessing import Preprocessor, resize_image
from spatialcontext.pretrained import save_checkpoint
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import load_rgb

CALIBRATION_FRAME_COUNT = 32
VALIDATION_FRAME_COUNT = 3
MIN_COSINE_SIMILARITY = 0.95  # The mean over patches, between the int8 and the float32 features.


def _is_int8_accurate(
    model: Any, ranges: quantization.ActivationRanges, frames: Sequence[Frame], preprocessor: Preprocessor
) -> bool:
    backbone = model.model.vision_model.cpu()
    size = tuple(model.config.look_size or preprocessor.size)
    quantized = quantization.Int8Backbone(backbone, ranges, size)
    similarities = []
    for frame in frames:
        pixel_values = preprocessor.normalize(resize_image(load_rgb(frame.image), size))
        expected, actual = (network(pixel_values).feature_maps[-1] for network in (backbone, quantized))
        similarities.append(torch.cosine_similarity(expected, actual).mean())
    return bool(torch.stack(similarities).mean() >= MIN_COSINE_SIMILARITY)


@torch.no_grad()
def save_calibrated_checkpoint(directory: Path, model: Any, processor: Any, frames: Sequence[Frame]) -> None:
    """Calibrate `model` on its training `frames`, and save it. A calibration that fails its check is left out."""
    preprocessor = Preprocessor(processor.to_dict())
    backbone = model.model.vision_model
    sample = sample_evenly([frame for frame in frames if not frame.is_blank] or frames, CALIBRATION_FRAME_COUNT)

    def extract_features(image: Array) -> Array:
        with autocast(model.device):
            return model.eval()(preprocessor(image).to(model.device)).frame_features[0].cpu().numpy()

    is_quantizable = quantization.supports_backbone(backbone) and not model.config.extra_views
    with ExitStack() as stack:
        ranges = stack.enter_context(quantization.record_activation_ranges(backbone)) if is_quantizable else {}
        features = [extract_features(load_rgb(frame.image)) for frame in sample]
    ood_classifier = fit_ood_classifier(features, extract_features)
    validation_frames = sample_evenly(sample, VALIDATION_FRAME_COUNT)
    has_int8 = is_quantizable and _is_int8_accurate(model, ranges, validation_frames, preprocessor)

    model.config.update({"familiar": ood_classifier and ood_classifier.to_json(), "int8": has_int8})
    model.is_config_stale = False
    save_checkpoint(directory, model, processor)
    if has_int8:
        (directory / quantization.RANGES_FILE).write_bytes(save(ranges))
