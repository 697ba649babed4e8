"""The `image-classification` pipelines of a classifier checkpoint.

transformers' own passes no context to the model, and applies a softmax to uncalibrated multi-label logits.
"""

from typing import Any

from transformers import ImageClassificationPipeline

_CONTEXT_PARAMETERS = ("organ", "mask", "box", "point", "text")


class _MultiLabelPipeline(ImageClassificationPipeline):
    """Returns a `label` and a `score`, its calibrated probability, for each class, in descending order of score."""

    def check_model_type(self, supported_models: Any) -> None:
        """Skip the check against transformers' built-in architectures, which would log a spurious error."""

    def postprocess(self, model_outputs: Any, top_k: int | None = None) -> list[dict[str, Any]]:
        """Convert one image's output, without the primary organ. `top_k` limits the number of classes."""
        primary = model_outputs["primary"].item() if "primary" in model_outputs else None
        entries = [
            {"label": self.model.config.id2label[label], "score": score}
            for label, score in enumerate(model_outputs["probabilities"][0].tolist())
            if label != primary
        ]
        return sorted(entries, key=lambda entry: entry["score"], reverse=True)[:top_k]


class SpatialContextFramePipeline(_MultiLabelPipeline):
    """Predicts frame labels from the image alone. A model with `context_classes` must be called directly."""


class SpatialContextPipeline(_MultiLabelPipeline):
    """Predicts which structures are present, given the primary organ and its location.

    It takes the processor's `organ`, `mask`, `box`, `point` and `text` as keyword arguments. For values that differ
    between images, pass each image as a dictionary: `{"image": "frame.png", "organ": "liver", "point": (40, 30)}`.
    """

    _load_processor = True
    _load_image_processor = False

    def _sanitize_parameters(self, **parameters: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        context = {name: parameters.pop(name) for name in _CONTEXT_PARAMETERS if name in parameters}
        postprocess_parameters = {"top_k": parameters.pop("top_k")} if "top_k" in parameters else {}
        if parameters:
            raise TypeError(f"Unexpected argument {min(parameters)!r}. Use top_k or one of {_CONTEXT_PARAMETERS}.")
        return context, {}, postprocess_parameters

    def preprocess(self, inputs: Any, **context: Any) -> Any:
        arguments = context | (inputs if isinstance(inputs, dict) else {"image": inputs})
        model_inputs = self.processor(arguments.pop("image"), **arguments)
        if "primary" not in model_inputs:
            raise ValueError("The model needs its primary organ. Pass `organ` with one of `mask`, `box` and `point`.")
        primary = model_inputs["primary"].item()
        trained_classes = self.model.config.primary_classes
        if trained_classes and primary not in trained_classes:
            names = [self.processor.classes[label] for label in trained_classes]
            raise ValueError(f"organ must be one of {names}, got {self.processor.classes[primary]!r}.")
        model_inputs["pixel_values"] = model_inputs["pixel_values"].to(self.dtype)
        return model_inputs

    def _forward(self, model_inputs: Any) -> dict[str, Any]:
        return {"probabilities": self.model(**model_inputs).probabilities, "primary": model_inputs["primary"]}
