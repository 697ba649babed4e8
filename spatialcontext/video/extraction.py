"""Save the annotated frames of a video as images."""

from pathlib import Path
from typing import NamedTuple

from PIL import Image

from spatialcontext.errors import DataError
from spatialcontext.video.decoding import VideoSource
from spatialcontext.video.frames import VideoFrame


class ExtractedFrames(NamedTuple):
    paths: dict[int, Path]  # By frame index.
    decode_error: str = ""  # The video's, up to the last of these frames.
    stereo_description: str | None = None  # Which part of a stereo video the images show.
    has_both_eyes: bool = False


def _fits_left_eye(frame: VideoFrame, annotated_extent: tuple[float, float]) -> bool:
    """Return whether coordinates up to `annotated_extent` refer to the same pixels after cropping to the left eye."""
    packing = frame.stereo_packing
    if packing is None or not any(annotated_extent):
        return True
    width, height = packing.get_eye_size(frame.av_frame.width, frame.av_frame.height)
    is_at_origin = not packing.is_inverted and frame.av_frame.side_data.get("DISPLAYMATRIX") is None
    return is_at_origin and annotated_extent[0] <= width and annotated_extent[1] <= height


def extract_frames(
    video_path: Path, frame_indices: set[int], output_directory: Path, annotated_extent: tuple[float, float] = (0, 0)
) -> ExtractedFrames:
    """Save the frames at `frame_indices` as JPEGs in a new `output_directory`, in one pass.

    Stereo frames are cropped to the left eye if it contains `annotated_extent`, the greatest x and y in stored pixels
    that the annotations refer to.
    """
    source = VideoSource(video_path)
    paths = {}
    has_both_eyes = False
    last_index = max(frame_indices)
    output_directory.mkdir()
    for frame in source.decode_frames():
        if source.decode_error and not source.clock.has_constant_rate:  # The number of lost frames is unknown.
            break
        if frame.frame_index in frame_indices:
            paths[frame.frame_index] = output_directory / f"{frame.frame_index}.jpg"
            has_both_eyes = not _fits_left_eye(frame, annotated_extent)
            pixels = frame.to_rgb(square_pixels=False) if has_both_eyes else frame.to_stored_left_eye()
            Image.fromarray(pixels).save(paths[frame.frame_index], quality=97, subsampling=0)
        if frame.frame_index >= last_index:
            break
    if missing := frame_indices - set(paths):
        raise DataError(f"Frame {min(missing)} is annotated, but {source.decode_error or 'the video ends before it'}.")
    return ExtractedFrames(paths, source.decode_error, source.describe_stereo(), has_both_eyes)
