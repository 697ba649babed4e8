"""SAM 2 masks for objects that have only a box. They are model-labelled: used for training, never for scoring."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch.nn import functional

from spatialcontext.console import create_progress_bar
from spatialcontext.data.dataset import Frame
from spatialcontext.files import create_directory, read_json, write_json
from spatialcontext.hardware import autocast
from spatialcontext.pretrained import fetch_checkpoint
from spatialcontext.structures import masks
from spatialcontext.structures.images import load_rgb
from spatialcontext.structures.masks import Rle
from spatialcontext.tasks.detection.recipes import DetectorRecipe
from spatialcontext.tasks.detection.unmasked_objects import find_unmasked_objects

PROMPT_BATCH_SIZE = 16
MIN_FILL_FRACTION = 0.1  # A mask that covers less of its box has missed the object.
_FETCH_HINT = (
    "It generates masks for objects that have only a box. Download it and pass --overrides 'outliner=\"DIRECTORY\"', "
    "or train on filled boxes, which is less accurate: --overrides outliner=null."
)


def require_pseudo_mask_model(recipe: DetectorRecipe, frames: Sequence[Frame]) -> None:
    """Raise `CheckpointError` if an object in `frames` needs `recipe.outliner`, and that cannot be fetched."""
    if recipe.outliner and recipe.use_masks and any(map(find_unmasked_objects, frames)):
        fetch_checkpoint(recipe.outliner, _FETCH_HINT)


class PseudoMaskGenerator:
    """Segments each frame once, into a cache that is keyed by the image, the boxes and the checkpoint."""

    def __init__(self, checkpoint: str, cache_directory: Path, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.directory = cache_directory / "outlines"
        self.device = device

    @cached_property
    def _sam(self) -> tuple[Any, Any]:
        from transformers import Sam2Model, Sam2Processor

        directory = fetch_checkpoint(self.checkpoint, _FETCH_HINT)
        model = Sam2Model.from_pretrained(directory, use_kernels=False)
        return model.to(self.device).eval(), Sam2Processor.from_pretrained(directory)

    @torch.no_grad()
    def _segment_boxes(self, frame: Frame, boxes: list[list[float]]) -> list[Rle | None]:
        model, processor = self._sam
        inputs = processor(images=load_rgb(frame.image), input_boxes=[boxes], return_tensors="pt").to(self.device)
        with autocast(self.device):
            embeddings = model.get_image_embeddings(inputs["pixel_values"])
            batches = [
                model(image_embeddings=embeddings, input_boxes=prompts, multimask_output=False).pred_masks[0]
                for prompts in inputs["input_boxes"].split(PROMPT_BATCH_SIZE, 1)
            ]
        rles = []
        for logits, box in zip(torch.cat(batches).float(), boxes, strict=True):
            left, top, right, bottom = map(round, box)
            upsampled = functional.interpolate(logits[None], (frame.height, frame.width), mode="bilinear")[0, 0]
            crop = (upsampled[top:bottom, left:right] > 0).cpu().numpy()
            is_valid = crop.size and crop.mean() >= MIN_FILL_FRACTION
            rles.append(masks.encode_patch(crop, left, top, frame.width, frame.height) if is_valid else None)
        return rles

    def _complete_frame(self, frame: Frame) -> list[Rle | None]:
        indices = find_unmasked_objects(frame)
        boxes = frame.ground_truth.boxes[indices].tolist()
        key = hashlib.sha256(repr((self.checkpoint, frame.digest, boxes)).encode()).hexdigest()[:32]
        path = self.directory / f"{key}.json"
        if not path.exists():
            write_json(path, self._segment_boxes(frame, boxes), indent=None)
        generated = dict(zip(indices, read_json(path), strict=True))
        return [generated.get(index, rle) for index, rle in enumerate(frame.ground_truth.outlines)]

    def complete_masks(self, frames: Sequence[Frame]) -> dict[Frame, list[Rle | None]]:
        """For each frame with missing masks, return a mask for each object: the annotated one, or else SAM's."""
        incomplete_frames = [frame for frame in frames if find_unmasked_objects(frame)]
        if not incomplete_frames:
            return {}
        completed = {}
        create_directory(self.directory)
        with (
            FileLock(self.directory / "lock"),
            create_progress_bar("generating masks", len(incomplete_frames), "frame") as progress_bar,
        ):
            for frame in incomplete_frames:
                completed[frame] = self._complete_frame(frame)
                progress_bar.update()
        return completed
