"""The benchmark's cases. Each has one call for this package and one for its peer."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers as tf
from benchmark_fixtures import (
    CLIP_FRAME_COUNT,
    CLIP_FRAME_RATE,
    DEVICE,
    FRAME_SIZE,
    Fixtures,
    build_dab_detr,
    build_paper_model,
)
from PIL import Image

from spatialcontext import load_predictor
from spatialcontext.data.dataset import Frame
from spatialcontext.hardware import autocast
from spatialcontext.inference.pipelines import DetectionPipeline
from spatialcontext.inference.video.annotate import annotate_video
from spatialcontext.options import PredictOptions
from spatialcontext.structures.boxes import xyxy_to_xywh
from spatialcontext.tasks.detection.frame_store import FrameStore
from spatialcontext.tasks.detection.initialization import build_processor
from spatialcontext.tasks.detection.recipes import PAPER, QUICK, STRONG, STUDENT, DetectorRecipe
from spatialcontext.tasks.detection.training_module import GspTrainingModule, TrainingData
from spatialcontext.training.experiment import FoldJob
from spatialcontext.training.loop import Trainer, create_device_context

IS_GPU = DEVICE.type == "cuda"
YOLO_EXPORT = "as its OpenVINO export"
YOLO_OPTIONS = {"verbose": False} | ({"half": True} if IS_GPU else {})
Call = Callable[[], object]


@dataclass
class BenchmarkCase:
    name: str
    run_package: Call
    run_peer: Call
    peer_variants: dict[str, Call] = field(default_factory=dict)  # The peer under other settings, by description.
    max_score_error: float | None = None  # The largest difference of the package's scores from those in float32.
    round_multiplier: float = 1.0  # Of the benchmark's number of rounds.


def call_with_autocast(function: Callable[..., object], *arguments: Any) -> None:
    with autocast(DEVICE):
        function(*arguments)


def _build_peer_processor(size: tuple[int, int]) -> Any:
    """Return the processor of transformers' DAB-DETR, resizing to the height and width `size`."""
    return tf.ConditionalDetrImageProcessor(size={"height": size[0], "width": size[1]})


def _to_coco_annotations(frame: Frame, image_id: int) -> dict[str, Any]:
    boxes = xyxy_to_xywh(frame.ground_truth.boxes).tolist()
    labels = frame.ground_truth.labels.tolist()
    annotations = [{"bbox": box, "category_id": label, "area": 1} for box, label in zip(boxes, labels, strict=True)]
    return {"image_id": image_id, "annotations": annotations}


def _build_peer_training_step(model: Any, processor: Any, frames: list[Frame]) -> Call:
    """Return a training step of transformers' DAB-DETR, with the same parameters frozen as in `model`."""
    peer = build_dab_detr().to(DEVICE).train()
    for name, parameter in peer.named_parameters():
        parameter.requires_grad_(model.get_parameter(name).requires_grad)
    trainable_parameters = [parameter for parameter in peer.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable_parameters, 1e-5, fused=True)

    def collate_batch(indices: list[int]) -> Any:
        images = [Image.open(str(frames[index].image)) for index in indices]
        annotations = [_to_coco_annotations(frames[index], index) for index in indices]
        return processor(images, annotations=annotations, return_tensors="pt")

    frame_indices: Any = list(range(len(frames))) * 1000
    loader = torch.utils.data.DataLoader(
        frame_indices, PAPER.batch_size, collate_fn=collate_batch, num_workers=8 * IS_GPU, pin_memory=IS_GPU
    )
    batches = iter(loader)

    def run_step() -> None:
        batch = next(batches)
        with autocast(DEVICE):
            loss = peer(batch["pixel_values"].to(DEVICE), labels=[label.to(DEVICE) for label in batch["labels"]]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), PAPER.clip)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return run_step


def build_training_case(fixtures: Fixtures) -> BenchmarkCase:
    size = (480, 864) if IS_GPU else (256, 448)
    frames = fixtures.dataset.frames
    processor = build_processor(size)
    model = build_paper_model().to(memory_format=torch.channels_last)
    store = FrameStore(size, None)
    store.add(frames)
    module = GspTrainingModule(model, processor, TrainingData(frames, store, size), PAPER, fixtures.directory)
    job = FoldJob("benchmark", frames, [], 0, create_device_context())
    trainer = Trainer(module, PAPER.replace_fields(epochs=10**6), job)
    decoding_store = FrameStore(size, None)
    step_counter = itertools.count()

    def run_step() -> None:
        # Training decodes a frame once for all epochs, so that cost is amortized over the steps.
        if next(step_counter) % (PAPER.epochs // PAPER.batch_size) == 0:
            decoding_store.row_indices.clear()
            decoding_store.add(frames[:1])
        trainer.train_step().item()

    run_peer_step = _build_peer_training_step(model, _build_peer_processor(size), frames)
    return BenchmarkCase("a training step, paper", run_step, run_peer_step, round_multiplier=0.4)


def build_paper_frame_case(fixtures: Fixtures) -> BenchmarkCase:
    predictor, max_score_error = fixtures.load_detector(PAPER)
    processor = _build_peer_processor(FRAME_SIZE)
    pipeline = tf.pipeline("object-detection", build_dab_detr().eval(), image_processor=processor, device=DEVICE)
    image = Image.fromarray(fixtures.frame)
    return BenchmarkCase(
        "one frame, paper",
        partial(predictor, image),
        partial(pipeline, image),
        {"under bfloat16 autocast": partial(call_with_autocast, pipeline, image)},
        max_score_error,
    )


def build_yolo_frame_case(fixtures: Fixtures, recipe: DetectorRecipe, yolo_size: str = "m") -> BenchmarkCase:
    predictor, max_score_error = fixtures.load_detector(recipe)
    peer, *exports = (partial(yolo.predict, fixtures.frame, **YOLO_OPTIONS) for yolo in fixtures.load_yolo(yolo_size))
    return BenchmarkCase(
        f"one frame, {recipe.name}, against YOLO26-{yolo_size}-seg",
        partial(predictor, fixtures.frame),
        peer,
        dict(zip([YOLO_EXPORT], exports, strict=False)),
        max_score_error,
    )


def build_video_case(fixtures: Fixtures, recipe: DetectorRecipe) -> BenchmarkCase:
    """Both models run equally often. YOLO writes only those frames, and this package writes all."""
    predictor = fixtures.load_detector(recipe).predictor
    clip = fixtures.write_clip()
    options = PredictOptions()
    stride = round(CLIP_FRAME_RATE / options.looks)

    def run_package() -> None:
        annotate_video(DetectionPipeline(predictor), clip, fixtures.create_directory(), options)

    def run_yolo(yolo: Any) -> None:
        project = str(fixtures.directory / "yolo")
        for _ in yolo.predict(clip, stream=True, save=True, project=project, vid_stride=stride, **YOLO_OPTIONS):
            pass

    peer, *exports = (partial(run_yolo, yolo) for yolo in fixtures.load_yolo("m"))
    return BenchmarkCase(
        f"{CLIP_FRAME_COUNT} frames of 720p video, {recipe.name}, against YOLO26-m-seg with vid_stride {stride}",
        run_package,
        peer,
        dict(zip([YOLO_EXPORT], exports, strict=False)),
        round_multiplier=0.2,
    )


def build_classifier_case(fixtures: Fixtures) -> BenchmarkCase:
    import open_clip

    biomedclip = fixtures.build_biomedclip()
    checkpoint = fixtures.save_classifier(biomedclip)
    predictor: Any = load_predictor(checkpoint)
    image = Image.fromarray(fixtures.frame)
    transform = open_clip.image_transform(224, is_train=False)
    biomedclip.to(DEVICE)

    def predict_probabilities(classifier: Any) -> list[float]:
        return list(classifier(image, "liver", point=(800, 40)).probabilities.values())

    @torch.inference_mode()
    def run_open_clip(padding: str | bool = "max_length") -> None:
        # open_clip's tokenizer pads to BiomedCLIP's context length of 256.
        tokens = predictor.processor.tokenize_prompts(
            ["The liver is in the top-right"], padding=padding, max_length=256
        )
        biomedclip.encode_image(transform(image)[None].to(DEVICE)).cpu()
        biomedclip.encode_text(tokens["input_ids"].to(DEVICE)).cpu()

    float32_probabilities = predict_probabilities(load_predictor(checkpoint, exact=True))
    return BenchmarkCase(
        "SpatialContext, one frame, pooled",
        partial(predict_probabilities, predictor),
        partial(call_with_autocast, run_open_clip),
        {"in float32": run_open_clip, "with the prompt unpadded": partial(call_with_autocast, run_open_clip, False)},
        float(np.abs(np.subtract(predict_probabilities(predictor), float32_probabilities)).max()),
    )


def build_prior_case(fixtures: Fixtures, recipe: DetectorRecipe, round_multiplier: float) -> BenchmarkCase:
    """Return a case whose peer is the same model without the prior."""
    with_prior = fixtures.load_detector(recipe, prior_strength=3).predictor
    without_prior = fixtures.load_detector(recipe, prior_strength=0).predictor
    return BenchmarkCase(
        f"the prior's cost, {recipe.name}",
        partial(with_prior, fixtures.frame),
        partial(without_prior, fixtures.frame),
        round_multiplier=round_multiplier,
    )


CASE_BUILDERS: dict[str, Callable[[Fixtures], BenchmarkCase]] = {
    "paper_frame": build_paper_frame_case,
    "strong_frame": partial(build_yolo_frame_case, recipe=STRONG),
    "quick_frame": partial(build_yolo_frame_case, recipe=QUICK),
    "student_frame": partial(build_yolo_frame_case, recipe=STUDENT),
    "student_frame_small_yolo": partial(build_yolo_frame_case, recipe=STUDENT, yolo_size="s"),
    "student_video": partial(build_video_case, recipe=STUDENT),
    "strong_video": partial(build_video_case, recipe=STRONG),
    "classifier": build_classifier_case,
    "strong_prior": partial(build_prior_case, recipe=STRONG, round_multiplier=2),
    "paper_prior": partial(build_prior_case, recipe=PAPER, round_multiplier=3),
    "training": build_training_case,
}
