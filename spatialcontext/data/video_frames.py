"""Replace the annotations' references into videos with image files."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from spatialcontext.console import logger
from spatialcontext.data.formats.parsed import ParsedDataset, ParsedFrame
from spatialcontext.errors import Refusal
from spatialcontext.video.extraction import ExtractedFrames, extract_frames


def _get_annotated_extent(frames: Sequence[ParsedFrame]) -> tuple[float, float]:
    """Return the greatest x and y that `frames` refer to. A stated size or a normalized box refers to every pixel."""
    if any(frame.size or (frame.is_normalized and frame.boxes) for frame in frames):
        return math.inf, math.inf
    corners = [box.xyxy for frame in frames for box in frame.boxes]
    return max((xyxy[2] for xyxy in corners), default=0), max((xyxy[3] for xyxy in corners), default=0)


def _report_extraction(parsed: ParsedDataset, video_path: Path, extracted: ExtractedFrames) -> None:
    if error := extracted.decode_error:
        message = f"The video is damaged: {error}. Later frames are numbered as in the whole recording."
        parsed.add_issue("warning", video_path, message, "Check on the contact sheet that their labels fit.")
    if extracted.has_both_eyes:
        message = "The video is stereo. Its annotations refer to the frame with both eyes, so that is what trains."
        hint = "`predict` uses only the left eye. Annotate the frames that `pick` writes, which show that eye."
        parsed.add_issue("warning", video_path, message, hint)
    elif extracted.stereo_description:
        logger.info(extracted.stereo_description)


def extract_video_frames(parsed: ParsedDataset) -> tempfile.TemporaryDirectory[str] | None:
    """Set the `image` of each frame of a video to a new file. Return the directory of these files, if there are any."""
    frames_by_video = defaultdict(list)
    for frame in parsed.frames:
        if frame.frame_index is not None and isinstance(frame.image, Path):
            frames_by_video[frame.image].append(frame)
    if not frames_by_video:
        return None
    directory = tempfile.TemporaryDirectory(prefix="spatialcontext-")
    for video_index, (video_path, frames) in enumerate(frames_by_video.items()):
        frame_indices = {frame.frame_index or 0 for frame in frames}
        output_directory = Path(directory.name, str(video_index))
        try:
            extracted = extract_frames(video_path, frame_indices, output_directory, _get_annotated_extent(frames))
        except Refusal as error:
            hint = "Use the video that was annotated. Frames count from 0."
            parsed.add_issue("training", video_path, str(error), hint)
            extracted = ExtractedFrames({})
        _report_extraction(parsed, video_path, extracted)
        for frame in frames:
            frame.image = extracted.paths.get(frame.frame_index or 0)
    return directory
