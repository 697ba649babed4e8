"""Select the keyframes: the frames on which the model runs, as opposed to a codec's keyframes.

The selection depends only on the frames, so a file has the same keyframes on every machine.
"""

from collections.abc import Iterator
from typing import NamedTuple

from spatialcontext.structures.boxes import Array
from spatialcontext.video.frames import VideoFrame
from spatialcontext.video.optical_flow import OpticalFlow, make_thumbnail

MAX_PROPAGATED_FRAMES = 60  # Between two keyframes. They are all in memory until the second one.
MAX_BATCH_FRAMES = 64  # Of a batch of keyframes, with the frames between them.


class ScheduledFrame(NamedTuple):
    frame: VideoFrame
    thumbnail: Array
    motion: OpticalFlow | None  # From the previous keyframe. None after a cut or a gap.
    is_keyframe: bool


def select_keyframes(frames: Iterator[VideoFrame], keyframe_rate: float, is_live: bool) -> Iterator[ScheduledFrame]:
    """Yield all `frames`, with `keyframe_rate` keyframes per second, and one at each cut and fast motion.

    Unless `is_live`, the last frame of each scene is also a keyframe, so that the others lie between two keyframes.
    """
    keyframe: ScheduledFrame | None = None
    pending: ScheduledFrame | None = None  # The previous frame, until it is known whether it ends its scene.
    propagated_count = 0
    for frame in frames:
        thumbnail = make_thumbnail(frame)
        motion = OpticalFlow(keyframe.thumbnail, thumbnail) if keyframe and not frame.follows_gap else None
        if pending and (motion is None or motion.is_cut):
            keyframe = pending._replace(is_keyframe=True)
            yield keyframe
            motion = motion and OpticalFlow(keyframe.thumbnail, thumbnail)
            propagated_count = 0
        elif pending:
            yield pending
        pending = None
        if keyframe is None or motion is None or motion.is_cut:
            scheduled = ScheduledFrame(frame, thumbnail, None, True)
        else:
            is_due = frame.time - keyframe.frame.time >= 1 / keyframe_rate - frame.duration / 2
            is_keyframe = is_due or motion.is_fast or propagated_count >= MAX_PROPAGATED_FRAMES
            scheduled = ScheduledFrame(frame, thumbnail, motion, is_keyframe)
        propagated_count = 0 if scheduled.is_keyframe else propagated_count + 1
        if scheduled.is_keyframe:
            keyframe = scheduled
        if scheduled.is_keyframe or is_live:
            yield scheduled
        else:
            pending = scheduled
    if pending:
        yield pending._replace(is_keyframe=True)


def batch_keyframes(schedule: Iterator[ScheduledFrame], batch_size: int) -> Iterator[list[ScheduledFrame]]:
    """Divide `schedule` into lists with at most `batch_size` keyframes. A frame is held only behind a keyframe."""
    batch: list[ScheduledFrame] = []
    for scheduled in schedule:
        batch.append(scheduled)
        keyframe_count = sum(item.is_keyframe for item in batch)
        if keyframe_count in (0, batch_size) or len(batch) == MAX_BATCH_FRAMES:
            yield batch
            batch = []
    if batch:
        yield batch
