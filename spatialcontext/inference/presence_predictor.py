"""The presence predictor: from an image and its primary organ to the probability of each other structure."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import expit
from torch import Tensor, nn
from transformers import AutoTokenizer, CLIPImageProcessor, PreTrainedModel

from spatialcontext.data.dataset import find_class_index, find_frequent_primary_classes
from spatialcontext.errors import OptionError
from spatialcontext.files import read_json
from spatialcontext.inference.backends import Inputs, Outputs, RuntimeConfig, TorchBackend, load_backend
from spatialcontext.inference.predictor import NO_OVERRIDES, BasePredictor, ConfigOverrides
from spatialcontext.inference.preprocessing import Preprocessor
from spatialcontext.models.classifier.configuration_spatialcontext import SpatialContextConfig
from spatialcontext.models.classifier.modeling_spatialcontext import SpatialContextModel
from spatialcontext.models.classifier.processing_spatialcontext import (
    OrganLocation,
    SpatialContextProcessor,
    build_prompt,
)
from spatialcontext.models.gsp.gsp_body import ATTENTION
from spatialcontext.pretrained import load_checkpoint, validate_vocabulary
from spatialcontext.runs.directory import Run
from spatialcontext.structures.boxes import Array, cxcywh_to_xyxy
from spatialcontext.structures.findings import AnnotationSource, Findings
from spatialcontext.structures.images import ImageInput, as_rgb

CLASSIFIER_SOURCE = AnnotationSource(is_model=True, name="SpatialContext")


class PresenceQuery(NamedTuple):
    image: Array  # (height, width, 3) uint8
    primary: int  # The class index of the primary organ.
    location: OrganLocation


def set_fast_attention(vision_model: PreTrainedModel) -> None:
    """Use the detector's attention implementation, which is faster than the fused kernel in bfloat16 on a CPU."""
    vision_model.set_attn_implementation(ATTENTION)


class ClassifierModule(nn.Module):
    """A SpatialContext checkpoint on `runtime.device`, with its image encoder cast to `runtime.dtype`."""

    def __init__(self, directory: Path, runtime: RuntimeConfig) -> None:
        super().__init__()
        self.model = load_checkpoint(SpatialContextModel, directory).to(runtime.device).requires_grad_(False)
        set_fast_attention(self.model.vision_model.to(runtime.dtype))
        self.model.visual_projection.to(runtime.dtype)
        self.output_names = ["logits", "probabilities"]
        if self.model.config.familiar:
            self.output_names.append("frame_features")


class PresenceModule(ClassifierModule):
    """Replaces the text encoder with a table of the few possible prompts' embeddings, filled on first use."""

    prompt_embeddings: Tensor  # (prompt_count, text_feature_count)

    def __init__(self, directory: Path, runtime: RuntimeConfig, processor: SpatialContextProcessor) -> None:
        super().__init__(directory, runtime)
        self.processor = processor
        self.prompts = processor.list_prompts()
        self.unencoded_indices = set(range(len(self.prompts)))
        shape = (len(self.prompts), len(self.model.head.text_norm.mean))
        self.register_buffer("prompt_embeddings", torch.zeros(shape, device=runtime.device))

    @torch.no_grad()
    def encode_prompts(self, indices: Iterable[int]) -> None:
        for index in self.unencoded_indices.intersection(indices):
            tokens = self.processor.tokenize_prompts([self.prompts[index]])
            inputs = {name: tensor.to(self.prompt_embeddings.device) for name, tensor in tokens.items()}
            self.prompt_embeddings[index] = self.model.encode_text(**inputs)[0]
            self.unencoded_indices.discard(index)

    def forward(
        self, pixel_values: Tensor, prompt: Tensor, primary: Tensor, primary_boxes: Tensor
    ) -> dict[str, Tensor]:
        if self.unencoded_indices:
            self.encode_prompts(prompt.tolist())
        pixel_values = pixel_values.to(self.model.vision_model.dtype)
        output = self.model.classify_presence(pixel_values, self.prompt_embeddings[prompt], primary, primary_boxes)
        return {name: output[name] for name in self.output_names}


def _infer_primary_classes(config: SpatialContextConfig, directory: Path) -> list[int]:
    """Return the primary classes, most frequent first. If `config` lacks them, its run or its prior may have them."""
    if config.primary_classes:
        return config.primary_classes
    run = Run(directory.resolve().parent)
    if run.exists and run.settings.task == "classifier":
        return find_frequent_primary_classes(run.read_dataset().frames)
    return list(dict.fromkeys(primary for _, primary in config.prior_pairs or ()))


class PresencePredictor(BasePredictor):
    """Predicts which structures are present, given the primary organ's location. Call it with an image.

    Args:
        directories: One checkpoint or export, or the members of an ensemble.
        runtime: The device and precision.
        config_overrides: Unused, since this model contains no detector.
    """

    task: ClassVar[Literal["classifier"]] = "classifier"
    configs: list[SpatialContextConfig]

    def __init__(
        self, directories: Sequence[Path], runtime: RuntimeConfig, config_overrides: ConfigOverrides = NO_OVERRIDES
    ) -> None:
        self.configs = [SpatialContextConfig.from_pretrained(directory) for directory in directories]
        self.config = self.configs[0]
        validate_vocabulary(directories[0])
        text_config = self.config.text_config
        tokenizer = AutoTokenizer.from_pretrained(directories[0], config=text_config, trust_remote_code=False)
        settings = read_json(directories[0] / "processor_config.json")
        components = {"image_processor": CLIPImageProcessor(), "tokenizer": tokenizer}
        self.processor = SpatialContextProcessor(**settings | components)
        self.prompts = {prompt: index for index, prompt in enumerate(self.processor.list_prompts())}

        self.classes = self.processor.classes
        primary_classes = _infer_primary_classes(self.config, directories[0])
        self.primaries = [self.classes[index] for index in primary_classes] or self.classes
        self.thresholds = np.mean([config.thresholds or [0.5] * len(self.classes) for config in self.configs], 0)
        self.backends = [load_backend(directory, runtime, self._load_torch_backend) for directory in directories]
        self.preprocess = Preprocessor(settings["image_processor"], "bicubic", self.device)

    @overload
    def __call__(
        self,
        image: ImageInput,
        organ: str,
        mask: ImageInput | None = None,
        box: ArrayLike | None = None,
        point: ArrayLike | None = None,
        threshold: float | None = None,
    ) -> Findings: ...
    @overload
    def __call__(
        self,
        image: list[ImageInput],
        organ: str | Sequence[str],
        mask: Sequence[ImageInput] | None = None,
        box: Sequence[ArrayLike] | None = None,
        point: Sequence[ArrayLike] | None = None,
        threshold: float | None = None,
    ) -> list[Findings]: ...
    def __call__(
        self,
        image: Any,
        organ: Any,
        mask: Any = None,
        box: Any = None,
        point: Any = None,
        threshold: float | None = None,
    ) -> Findings | list[Findings]:
        """Classify `image`, given exactly one of `mask`, `box` and `point`. A list of images takes a list of those.

        Args:
            image: A path, a PIL image or an RGB array, or a list of them.
            organ: The class name of the primary organ.
            mask: Its (height, width) mask.
            box: Its left, top, right and bottom, in pixels.
            point: The x and y of a point on it, in pixels.
            threshold: The minimum probability for `present`. Default: the checkpoint's threshold for each class.

        Returns:
            `Findings` with the primary organ's box, the `prompt`, and the other classes' `probabilities`.
        """
        if not isinstance(image, list | tuple):
            return self.predict_frames([self.build_query(image, organ, mask, box, point)], threshold)[0]
        count = len(image)
        organs = [organ] * count if isinstance(organ, str) else organ
        locations = [[None] * count if values is None else values for values in (mask, box, point)]
        if any(len(values) != count for values in (organs, *locations)):
            raise OptionError(f"organ, mask, box and point must have one item for each of the {count} images.")
        batches = self.load_batches(lambda row: self.build_query(*row), zip(image, organs, *locations, strict=True))
        return [findings for batch in batches for findings in self.predict_frames(batch, threshold)]

    def build_query(
        self,
        image: ImageInput,
        organ: str,
        mask: ImageInput | None = None,
        box: ArrayLike | None = None,
        point: ArrayLike | None = None,
    ) -> PresenceQuery:
        """Decode `image`, and validate the organ and its location. The arguments are those of a call."""
        pixels = as_rgb(image)
        height, width = pixels.shape[:2]
        primary = self.classes.index(self.resolve_primary(organ))
        try:
            return PresenceQuery(pixels, primary, self.processor.locate_organ(primary, width, height, mask, box, point))
        except ValueError as error:
            raise OptionError(str(error)) from None

    def resolve_primary(self, organ: str) -> str:
        """Return the class name that `organ` denotes. Raises `OptionError` unless it is one of `primaries`."""
        name = self.classes[find_class_index(organ, self.classes)]
        if name not in self.primaries:
            raise OptionError(
                f"{name} was hardly ever the primary organ in training, so predictions would be unreliable. Use "
                f"{' or '.join(self.primaries)}, or train with --primary."
            )
        return name

    def predict_frames(self, queries: Sequence[PresenceQuery], threshold: float | None = None) -> list[Findings]:
        """Classify one batch of `queries`."""
        pairs = zip(queries, self.run_members(list(map(self._build_inputs, queries))), strict=True)
        return [self._decode_outputs(query, member_outputs, threshold) for query, member_outputs in pairs]

    def _decode_outputs(
        self, query: PresenceQuery, member_outputs: Sequence[Outputs], threshold: float | None
    ) -> Findings:
        image, primary, location = query
        if self.is_out_of_distribution(member_outputs):
            return Findings(self.classes, source=CLASSIFIER_SOURCE, foreign=True, image=image)
        probabilities = np.mean([outputs["probabilities"][0] for outputs in member_outputs], 0)
        is_present = probabilities >= self.get_thresholds(threshold)
        other_indices = [index for index in range(len(self.classes)) if index != primary]
        height, width = image.shape[:2]
        return Findings(
            self.classes,
            boxes=cxcywh_to_xyxy(np.array([location.box])).clip(0, 1) * [width, height, width, height],
            labels=np.array([primary]),
            frame_labels={self.classes[index]: round(float(probabilities[index]), 6) for index in other_indices},
            present=[self.classes[index] for index in other_indices if is_present[index]],
            prompt=self._build_prompt(primary, location),
            source=CLASSIFIER_SOURCE,
            image=image,
        )

    def compute_raw_scores(self, queries: Sequence[PresenceQuery]) -> list[Array | None]:
        """Return each query's (class_count,) scores that calibration is fitted to; None if out of distribution."""
        return [
            None if self.is_out_of_distribution(outputs) else expit(outputs[0]["logits"][0].astype(float))
            for outputs in self.run_members(list(map(self._build_inputs, queries)))
        ]

    def _build_prompt(self, primary: int, location: OrganLocation) -> str:
        return build_prompt(self.classes[primary], location, self.processor.fine_prompts)

    def _build_inputs(self, query: PresenceQuery) -> Inputs:
        image, primary, location = query
        return {
            "pixel_values": self.preprocess(image),
            "prompt": torch.tensor([self.prompts[self._build_prompt(primary, location)]]),
            "primary": torch.tensor([primary]),
            "primary_boxes": torch.tensor([location.box]),
        }

    def _load_torch_backend(self, directory: Path, runtime: RuntimeConfig) -> TorchBackend:
        return TorchBackend(PresenceModule(directory, runtime, self.processor), runtime)

    def load_export_backend(self, directory: Path, runtime: RuntimeConfig) -> TorchBackend:
        module = PresenceModule(directory, runtime, self.processor)
        module.encode_prompts(self.prompts.values())
        return TorchBackend(module, runtime)

    def build_sample_inputs(self, images: Sequence[Array]) -> list[Inputs]:
        generator = np.random.default_rng(0)
        samples = []
        for image in images:
            primary = int(generator.integers(len(self.classes)))
            location = self.processor.locate_organ(primary, 1, 1, point=generator.uniform(0, 1, 2))
            samples.append(self._build_inputs(PresenceQuery(image, primary, location)))
        return samples

    def get_export_metadata(self) -> dict[str, list[str]]:
        return {"prompts": list(self.prompts)}
