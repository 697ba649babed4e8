"""Select the left eye of a stereo video that has a stream for each eye, or both eyes in each frame."""

import re
import struct
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from spatialcontext.errors import DataError
from spatialcontext.structures.boxes import Array

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

MONO, SIDE_BY_SIDE, TOP_BOTTOM, SIDE_BY_SIDE_QUINCUNX, UNSPECIFIED = 0, 1, 2, 5, 8  # FFmpeg's AVStereo3DType values.
INVERTED_FLAG = 1  # AV_STEREO3D_FLAG_INVERT
# An eye whose aspect ratio is outside this range was squeezed to fit both eyes into one standard frame.
MIN_EYE_ASPECT, MAX_EYE_ASPECT = 1, 2.4


class StereoPacking(NamedTuple):
    """How each frame holds both eyes."""

    is_side_by_side: bool  # Otherwise one is above the other.
    is_inverted: bool  # The left eye is the right or the bottom half.

    def get_eye_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the stored (width, height) of one eye in a frame of `width` and `height`."""
        return (width // 2, height) if self.is_side_by_side else (width, height // 2)

    def get_frame_size(self, eye_width: int, eye_height: int) -> tuple[int, int]:
        """The inverse of `get_eye_size`."""
        return (2 * eye_width, eye_height) if self.is_side_by_side else (eye_width, 2 * eye_height)

    def restore_eye_size(self, width: Fraction | int, height: int) -> tuple[Fraction | int, int]:
        """Return the displayed size of an eye of `width` and `height`, which may have half of its resolution."""
        is_squeezed = width / height < MIN_EYE_ASPECT if self.is_side_by_side else width / height > MAX_EYE_ASPECT
        if not is_squeezed:
            return width, height
        return (2 * width, height) if self.is_side_by_side else (width, 2 * height)

    def crop_left_eye(self, image: Array) -> Array:
        width, height = self.get_eye_size(image.shape[1], image.shape[0])
        return image[-height:, -width:] if self.is_inverted else image[:height, :width]


def read_stereo_packing(frame: av.VideoFrame, video_name: str) -> StereoPacking | None:
    """Return the packing that `frame` is tagged with, by its container or its codec. Raises for interleaved eyes."""
    side_data = frame.side_data.get("STEREO3D")
    if side_data is None:
        return None
    packing_type, flags = struct.unpack_from("ii", bytes(side_data))
    if packing_type in (MONO, UNSPECIFIED):
        return None
    if packing_type not in (SIDE_BY_SIDE, SIDE_BY_SIDE_QUINCUNX, TOP_BOTTOM):
        raise DataError(
            f"{video_name} is stereo with the eyes in alternating frames, rows or pixels. Export it in 2D, or side by "
            "side."
        )
    return StereoPacking(packing_type != TOP_BOTTOM, bool(flags & INVERTED_FLAG))


def _get_stream_size(stream: Any) -> tuple[int, int] | None:
    return stream.codec_context and (stream.codec_context.width, stream.codec_context.height)


def _rank_stream(stream: Any) -> tuple[bool, bool]:
    words = re.findall("[a-z]+", " ".join(stream.metadata.values()).casefold())
    return "left" not in words, "right" in words


def list_eye_streams(container: InputContainer) -> list[Any]:
    """Return the main video stream and the others of its size. The left eye is first: by its title, or its index."""
    from av.stream import Disposition

    best_stream = container.streams.best("video")
    if best_stream is None or best_stream.codec_context is None:
        return []
    streams = [
        stream
        for stream in container.streams.video
        if _get_stream_size(stream) == _get_stream_size(best_stream)
        and not stream.disposition & Disposition.attached_pic
    ]
    return sorted(streams, key=_rank_stream)
