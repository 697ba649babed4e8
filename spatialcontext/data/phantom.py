"""A synthetic dataset with two anchors and a small vessel, which only its position distinguishes from decoys.

Lengths are in frame heights, with the origin at the center.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from spatialcontext.files import populate_directory_atomically, write_json
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array

LICENSE = "Synthetic phantom data; no restrictions"
CLASSES = ("ligament", "triangle", "vessel")
MIN_AREA_FRACTION = 0.002  # A smaller mask is not annotated.
_COLORS = np.array([[232, 222, 200], [222, 178, 70], [70, 60, 150]])
_CENTERS = np.array([[-0.2, 0.1], [0.17, 0.14], [0.12, -0.2]])
_VESSEL_RADII = (0.05, 0.09)


class _Anatomy(NamedTuple):
    """What the frames of one video have in common."""

    x_sign: int  # -1 mirrors the scene.
    centers: Array  # (class_count, 2)
    scale: float
    angle: float  # In radians.
    tissue_color: Array


def _sample_anatomy(generator: np.random.Generator, is_mirrored: bool) -> _Anatomy:
    return _Anatomy(
        x_sign=-1 if is_mirrored else 1,
        centers=_CENTERS + generator.normal(0, 0.015, (3, 2)),
        scale=generator.uniform(0.85, 1.15),
        angle=generator.uniform(-0.4, 0.4),
        tissue_color=np.array([170, 80, 80]) + generator.normal(0, 12, 3),
    )


def _sample_texture(generator: np.random.Generator, size: tuple[int, int], row_count: int) -> Array:
    """Return smooth noise of shape (height, width, 1), interpolated from a grid of `row_count` rows."""
    grid = generator.normal(size=(row_count, row_count * 2)).astype(np.float32)
    return np.asarray(Image.fromarray(grid).resize(size, Image.Resampling.BICUBIC))[..., None]


def _rotate_points(points: Array, angle: float) -> Array:
    return points @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]


def _rasterize_ellipse(points: Array, center: Array, radii: tuple[float, float], angle: float) -> Array:
    return ((_rotate_points(points - center, angle) / radii) ** 2).sum(-1) < 1


def _draw_occlusions(generator: np.random.Generator, image: Array, pixel_points: Array, size: tuple[int, int]) -> Array:
    """Add smoke and an instrument to `image` in place, and return the instrument's mask."""
    smoke = generator.uniform(0, 0.6) * (0.6 + 0.3 * _sample_texture(generator, size, 2)).clip(0, 1)
    image += smoke * (200 - image)
    angle = generator.uniform(0, 2 * np.pi)
    tip = generator.uniform(-0.3, 0.3, 2)
    along, across = np.moveaxis(_rotate_points(pixel_points - tip, angle), -1, 0)
    mask = (along > 0) & (np.abs(across) < 0.035 + 0.03 * along)
    image[mask] = (130 - 1200 * np.abs(across[mask]))[:, None].clip(min=40)
    return mask


def _render_frame(
    generator: np.random.Generator, anatomy: _Anatomy, size: tuple[int, int], hard: bool = False
) -> tuple[Array, list[Array]]:
    """Return a uint8 image of shape (height, width, 3), and a boolean (height, width) mask for each class."""
    width, height = size
    pan = generator.uniform(-1, 1, 2) * [0.42, 0.2]
    zoom = generator.uniform(0.9, 1.25)
    pixel_points = np.stack(np.meshgrid(np.arange(width) - width / 2, np.arange(height) - height / 2), -1) / height
    points = (pixel_points - pan) / zoom * [anatomy.x_sign, 1]

    ligament, triangle, vessel = anatomy.centers
    x, y = np.moveaxis(points - triangle, -1, 0)
    # Tissue hides the vessel more often if the scene is high in the frame, so that position predicts presence.
    is_vessel_visible = generator.random() < (0.95 if pan[1] > -0.05 else 0.35)
    class_masks = [
        _rasterize_ellipse(points, ligament, (0.2 * anatomy.scale, 0.1), anatomy.angle),
        (y < 0.13) & (np.abs(x) < 0.6 * (y + 0.15) / anatomy.scale),
        _rasterize_ellipse(points, vessel, _VESSEL_RADII, anatomy.angle) & is_vessel_visible,
    ]
    image = anatomy.tissue_color + 14 * _sample_texture(generator, size, 4) + 6 * _sample_texture(generator, size, 20)

    candidates = (generator.uniform(-1, 1, (40, 2)) * [0.44 * width / height, 0.4] - pan) / zoom * [anatomy.x_sign, 1]
    avoided_points = anatomy.centers if hard else np.array([*anatomy.centers, vessel * [-1, 1]])
    distances = np.linalg.norm(candidates[:, None] - avoided_points, axis=-1).min(1)
    decoy_centers = candidates[distances > 0.22][:4] if hard else candidates[distances > 0.36][:2]
    decoys = [
        (_rasterize_ellipse(points, center, _VESSEL_RADII, generator.uniform(-0.4, 0.4)), _COLORS[2])
        for center in decoy_centers
    ]
    for mask, color in [*decoys, *zip(class_masks, _COLORS, strict=True)]:
        if hard:
            opacity = (generator.uniform(0.3, 0.8) + 0.15 * _sample_texture(generator, size, 8)[mask]).clip(0, 1)
            image[mask] = opacity * color + (1 - opacity) * image[mask]
        else:
            image[mask] = color
    if hard:
        instrument_mask = _draw_occlusions(generator, image, pixel_points, size)
        class_masks = [mask & ~instrument_mask for mask in class_masks]
    ligament_mask, triangle_mask, vessel_mask = class_masks
    visible_masks = [ligament_mask & ~triangle_mask & ~vessel_mask, triangle_mask & ~vessel_mask, vessel_mask]

    illumination = generator.uniform(0.8, 1.1) * (1 - 0.4 * (pixel_points**2).sum(-1))[..., None]
    image = image * illumination + generator.normal(0, 5, image.shape)
    return image.clip(0, 255).astype(np.uint8), visible_masks


def generate_phantom_frames(count: int, size: tuple[int, int] = (280, 168)) -> list[Array]:
    """Return `count` uint8 RGB images of `size`, a width and height, each with a different anatomy."""
    generator = np.random.default_rng(0)
    return [_render_frame(generator, _sample_anatomy(generator, is_mirrored=False), size)[0] for _ in range(count)]


def _encode_coco_shape(mask: Array) -> dict[str, Any]:
    rle = masks.encode(mask)
    left, top, right, bottom = masks.get_box(rle)
    return {"iscrowd": 0, "bbox": [left, top, right - left, bottom - top], "area": int(mask.sum()), "segmentation": rle}


def make_phantom(
    out: Path | str,
    videos: int = 12,
    frames: int = 10,
    size: tuple[int, int] = (280, 168),
    seed: int = 0,
    two_sided: bool = False,
    hard: bool = False,
) -> Path:
    """Write the phantom dataset as images and COCO JSON, with boxes and masks.

    Args:
        out: The output directory.
        videos: The number of videos.
        frames: The number of frames in each video.
        size: The width and height in pixels.
        seed: For everything that is random.
        two_sided: Mirror every second video, like left and right hernias.
        hard: Make the structures faint, put more decoys nearer to the vessel, and add smoke and an instrument.

    Returns:
        The path of the annotation file.
    """
    width, height = size
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    with populate_directory_atomically(Path(out)) as directory:
        (directory / "images").mkdir(parents=True)
        for video in range(1, videos + 1):
            generator = np.random.default_rng((seed, video))
            anatomy = _sample_anatomy(generator, is_mirrored=two_sided and video % 2 == 1)
            for frame_index in range(frames):
                pixels, class_masks = _render_frame(generator, anatomy, size, hard)
                name = f"images/video{video:02d}_{frame_index:03d}.png"
                Image.fromarray(pixels).save(directory / name, compress_level=1)
                image_id = len(images) + 1
                images.append({"id": image_id, "file_name": name, "width": width, "height": height, "video_id": video})
                for category_id, mask in enumerate(class_masks, 1):
                    if mask.mean() > MIN_AREA_FRACTION:
                        ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": category_id}
                        annotations.append(ids | _encode_coco_shape(mask))
        content = {
            "info": {"synthetic": True},
            "licenses": [{"id": 1, "name": LICENSE}],
            "images": images,
            "annotations": annotations,
            "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(CLASSES, 1)],
        }
        write_json(directory / "annotations.json", content, indent=None)
    return Path(out) / "annotations.json"
