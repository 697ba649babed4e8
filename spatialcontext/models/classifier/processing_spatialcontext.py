"""The processor, which converts frames and their primary organs to pixels and prompts. Copied into checkpoints."""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import BatchFeature, ProcessorMixin
from transformers.image_utils import get_image_size, load_image, to_numpy_array

CELLS = ("top-left", "top", "top-right", "left", "center", "right", "bottom-left", "bottom", "bottom-right")
SIZES = ("small", "medium", "large")
SIZE_BOUNDARIES = (0.1, 0.3)  # Of the box's area, as a fraction of the frame's.
SHAPES = ("tall", "compact", "wide")
SHAPE_BOUNDARIES = (2 / 3, 3 / 2)  # Of the normalized box's width over its height.
IGNORE_VALUE = 255  # In a mask that also has another nonzero value, as in Endoscapes.
_PROMPT_PATTERN = re.compile(rf"the (.+) is in the ({'|'.join(CELLS)})(\..*)?")


class OrganLocation(NamedTuple):
    """An organ's location, in coordinates normalized to the frame."""

    centroid: tuple[float, float]  # xy
    box: tuple[float, float, float, float]  # cxcywh


def box_to_location(xyxy: Sequence[float], width: int, height: int) -> OrganLocation:
    """Convert a box in pixels, after clipping it to a frame of `width` by `height`."""
    left, top, right, bottom = np.divide(xyxy, [width, height] * 2).clip(0, 1).tolist()
    if not (left < right and top < bottom):
        raise ValueError(
            f"The box {list(xyxy)} covers nothing of a {width}x{height} frame. Give left, top, right, bottom in pixels."
        )
    center = ((left + right) / 2, (top + bottom) / 2)
    return OrganLocation(center, (*center, right - left, bottom - top))


def _binarize_mask(mask: Any) -> np.ndarray:
    mask = np.asarray(mask)
    if mask.ndim == 3:
        mask = mask[..., :3].max(-1)
    if mask.dtype == bool:
        return mask
    nonzero_values = set(np.unique(mask).tolist()) - {0}
    values = nonzero_values - {IGNORE_VALUE} or nonzero_values
    if len(values) > 1:
        raise ValueError(f"The mask has {len(values)} values. Give only the primary organ's, as in `mask == value`.")
    return np.isin(mask, list(values))


def mask_to_location(mask: Any) -> OrganLocation:
    """Convert one organ's mask: (height, width) or RGB, and boolean or with one nonzero value."""
    mask = _binarize_mask(mask)
    if not mask.any():
        raise ValueError("The mask is empty.")
    height, width = mask.shape
    column_sums = mask.sum(0)
    row_sums = mask.sum(1)
    left, right = np.flatnonzero(column_sums)[[0, -1]]
    top, bottom = np.flatnonzero(row_sums)[[0, -1]]
    x = float(np.average(np.arange(width) + 0.5, weights=column_sums) / width)
    y = float(np.average(np.arange(height) + 0.5, weights=row_sums) / height)
    return OrganLocation((x, y), box_to_location((left, top, right + 1, bottom + 1), width, height).box)


def _format_prompt(organ: str, cell: str | None = None, size_and_shape: tuple[str, str] | None = None) -> str:
    prompt = f"The {organ.replace('_', ' ')} is {f'in the {cell}' if cell else 'visible'}"
    return f"{prompt}. It is {' and '.join(size_and_shape)}" if size_and_shape else prompt


def build_prompt(organ: str, location: OrganLocation | None, fine: bool = False) -> str:
    """Return a prompt such as "The liver is in the top-right", which names the centroid's cell on a 3x3 grid.

    With `fine`, it also states the box's size and shape. Without a `location`, it is "The liver is visible".
    """
    if location is None:
        return _format_prompt(organ)
    column, row = (min(int(coordinate * 3), 2) for coordinate in location.centroid)
    width, height = location.box[2:]
    size = SIZES[np.searchsorted(SIZE_BOUNDARIES, width * height)]
    shape = SHAPES[np.searchsorted(SHAPE_BOUNDARIES, width / height)]
    return _format_prompt(organ, CELLS[3 * row + column], (size, shape) if fine else None)


def _normalize_name(name: str) -> str:
    return name.casefold().replace("_", " ")


def _broadcast_argument(name: str, value: Any, image_count: int) -> list[Any]:
    """Return the processor's argument `name` for each image. `value` is a list of them, or one for all images."""
    if value is None or isinstance(value, str):
        is_list = False
    elif name == "mask":
        is_stacked = getattr(value, "ndim", 2) > 2 and len(value) == image_count  # Not the rows of an RGB mask.
        is_list = isinstance(value, list | tuple) or is_stacked
    else:
        is_list = name in ("organ", "text") or any(item is None or np.ndim(item) for item in value)
    if not is_list:
        return [value] * image_count
    if len(value) != image_count:
        raise ValueError(f"`{name}` has {len(value)} entries for {image_count} images.")
    return list(value)


class SpatialContextProcessor(ProcessorMixin):
    """Prepares the presence model's inputs. Frames are resized and never cropped, since labels describe all of them.

    Args:
        image_processor: Resizes and normalizes frames.
        tokenizer: The text encoder's tokenizer.
        classes: The model's class names, in order.
        typical_sizes: Each class's median normalized box width and height, used when only a point is given.
        fine_prompts: Prompts also state the organ's size and shape.
    """

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        classes: Sequence[str] = (),
        typical_sizes: Sequence[Sequence[float]] = (),
        fine_prompts: bool = False,
        **kwargs: Any,
    ) -> None:
        self.classes = list(classes)
        self.typical_sizes = typical_sizes
        self.fine_prompts = fine_prompts
        super().__init__(image_processor, tokenizer)

    def get_class_index(self, organ: str) -> int:
        """Return the index of the class `organ`. Unless it matches exactly, case and underscores are ignored."""
        if organ in self.classes:
            return self.classes.index(organ)
        names = [_normalize_name(name) for name in self.classes]
        if _normalize_name(organ) not in names:
            raise ValueError(f"There is no class {organ!r}. The classes are: {', '.join(self.classes)}.")
        return names.index(_normalize_name(organ))

    def locate_organ(
        self, primary: int, width: int, height: int, mask: Any = None, box: Any = None, point: Any = None
    ) -> OrganLocation:
        """Convert exactly one of `mask`, `box` and `point`, of the class `primary`, in a `width` by `height` frame."""
        if sum(value is not None for value in (mask, box, point)) != 1:
            raise ValueError("Give the primary organ's location as exactly one of `mask`, `box` and `point`.")
        if mask is not None:
            if np.shape(mask)[:2] != (height, width):
                raise ValueError(f"The mask has the shape {np.shape(mask)}, and the frame {(height, width)}.")
            return mask_to_location(mask)
        if box is not None:
            return box_to_location(box, width, height)
        x = float(point[0]) / width
        y = float(point[1]) / height
        if not (0 <= x <= 1 and 0 <= y <= 1):
            raise ValueError(f"The point {list(point)} is outside the {width}x{height} frame. Give x, y in pixels.")
        box_width, box_height = self.typical_sizes[primary] if self.typical_sizes else (1 / 3, 1 / 3)
        return OrganLocation((x, y), (x, y, box_width, box_height))

    def list_prompts(self) -> list[str]:
        """Return every prompt that `build_prompt` can give for a class with a location."""
        sizes_and_shapes: list[Any] = list(product(SIZES, SHAPES)) if self.fine_prompts else [None]
        return [_format_prompt(*arguments) for arguments in product(self.classes, CELLS, sizes_and_shapes)]

    def tokenize_prompts(self, prompts: Sequence[str], **tokenizer_kwargs: Any) -> dict[str, torch.Tensor]:
        """Return `input_ids` and `attention_mask`, each of shape (len(prompts), token_count)."""
        options = {"padding": True, "truncation": True, "max_length": 77} | tokenizer_kwargs
        tokens = self.tokenizer(list(prompts), return_tensors="pt", **options)
        return {key: tokens[key] for key in ("input_ids", "attention_mask")}

    def _parse_prompt(self, prompt: str) -> tuple[int, OrganLocation] | None:
        """Return the class that `prompt` names, at the center of its cell, or None if it has another form."""
        match = _PROMPT_PATTERN.fullmatch(_normalize_name(prompt).strip())
        if not match or match[1] not in map(_normalize_name, self.classes):
            return None
        primary = self.get_class_index(match[1])
        row, column = divmod(CELLS.index(match[2]), 3)
        return primary, self.locate_organ(primary, 3, 3, point=(column + 0.5, row + 0.5))

    def _resolve_context(
        self, image: Any, organ: str | None, text: str | None, mask: Any, box: Any, point: Any
    ) -> tuple[int, OrganLocation] | None:
        """Return one image's primary class and its location, or None if the arguments name no organ."""
        has_location = any(value is not None for value in (mask, box, point))
        parsed = self._parse_prompt(text) if text else None
        if organ is None and parsed is None:
            if has_location:
                raise ValueError("`mask`, `box` and `point` need `organ`, the name of the primary organ.")
            return None
        primary = parsed[0] if parsed else self.get_class_index(organ or "")
        if organ is not None and self.get_class_index(organ) != primary:
            raise ValueError(f"`organ` is {organ!r}, but `text` is {text!r}.")
        if parsed and not has_location:
            return parsed
        height, width = get_image_size(to_numpy_array(image))
        return primary, self.locate_organ(primary, width, height, mask, box, point)

    def __call__(
        self,
        images: Any = None,
        organ: str | Sequence[str] | None = None,
        mask: Any = None,
        box: Any = None,
        point: Any = None,
        return_tensors: str = "pt",
        text: str | Sequence[str] | None = None,
        **tokenizer_kwargs: Any,
    ) -> BatchFeature:
        """Prepare a batch. With a list of `images`, each other input is one value for all, or a list as long.

        Args:
            images: A path, a PIL image or an array, or a list of them.
            organ: The name of the primary organ. It needs one of `mask`, `box` and `point`.
            mask: The organ's mask, of the image's size.
            box: Its left, top, right and bottom, in pixels.
            point: The x and y of its center, in pixels.
            return_tensors: "pt" or "np".
            text: The prompt, in place of the one built from the location. One of the form "The liver is in the
                top-right" also supplies `organ`, and the center of its cell as the default `point`.
            tokenizer_kwargs: Options of the tokenizer, such as `padding`.

        Returns:
            `pixel_values` for `images`; `input_ids` and `attention_mask` for the prompts; and `primary` and
            `primary_boxes`, which `forward` needs, if every image has an organ.
        """
        if images is None:
            if text is None:
                raise ValueError("Give `images`, `text`, or both.")
            tokens = self.tokenize_prompts([text] if isinstance(text, str) else text, **tokenizer_kwargs)
            return BatchFeature(tokens, tensor_type=return_tensors)
        if not isinstance(images, list | tuple):
            images = [images]
            mask = [mask]  # A nested list is then one mask.
        images = [image if isinstance(image, np.ndarray | torch.Tensor) else load_image(image) for image in images]
        arguments = {"organ": organ, "text": text, "mask": mask, "box": box, "point": point}
        columns = {name: _broadcast_argument(name, value, len(images)) for name, value in arguments.items()}
        contexts = [context for context in map(self._resolve_context, images, *columns.values()) if context]

        data = {"pixel_values": self.image_processor(images, return_tensors="pt")["pixel_values"]}
        prompts = columns["text"] if text is not None else []
        if len(contexts) == len(images):
            data["primary"] = torch.tensor([primary for primary, _ in contexts])
            data["primary_boxes"] = torch.tensor([location.box for _, location in contexts])
            prompts = prompts or [
                build_prompt(self.classes[primary], location, self.fine_prompts) for primary, location in contexts
            ]
        if prompts:
            data |= self.tokenize_prompts(prompts, **tokenizer_kwargs)
        return BatchFeature(data, tensor_type=return_tensors)


SpatialContextProcessor.register_for_auto_class()

__all__ = ["SpatialContextProcessor"]
