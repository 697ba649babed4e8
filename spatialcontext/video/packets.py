"""Demux and decode a video stream, and detect the data loss that FFmpeg does not report."""

import heapq
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

MAX_HEADER_BYTES = 256  # Matroska's headers between two consecutive packets are shorter than this.
AVI_CHUNK_HEADER_BYTES = 8


class _DemuxedPacket(NamedTuple):
    packet: Any  # An `av.Packet`.
    avi_timestamp: int | None  # In units of the stream's time base. None in other containers.
    follows_loss: bool


class DecodedFrame(NamedTuple):
    timestamp: float | None  # In seconds, from the container's origin.
    av_frame: av.VideoFrame


def _has_transport_gap(previous: av.Packet[Any] | None, packet: av.Packet[Any]) -> bool:
    """Return whether both time and bytes are missing between two packets of an MPEG transport stream."""
    if previous is None or previous.dts is None or previous.pos is None or packet.dts is None or packet.pos is None:
        return False
    is_late = packet.dts - previous.dts > 1.5 * (previous.duration or math.inf)
    return is_late and packet.pos - previous.pos > 1.1 * previous.size + 8 * MAX_HEADER_BYTES


def _demux_packets(container: InputContainer, stream: Any) -> Iterator[_DemuxedPacket]:
    """Yield the packets of `stream`.

    The AVI, Matroska and MPEG-TS demuxers skip corrupt data silently. AVI then continues its timestamps as if nothing
    was skipped, so they are read from its index.
    """
    format_name = container.format.name
    entries = stream.index_entries if format_name == "avi" else ()
    avi_index = {entry.pos + AVI_CHUNK_HEADER_BYTES: (index, entry.timestamp) for index, entry in enumerate(entries)}
    packet_index = -1
    end_position = None
    previous_packet = None
    has_skipped = False
    packet: Any
    for packet in container.demux():
        if format_name.startswith("matroska") and packet.pos is not None:
            has_skipped |= end_position is not None and packet.pos - end_position > MAX_HEADER_BYTES
            end_position = packet.pos + packet.size
        if packet.stream.index != stream.index:
            continue
        if format_name == "mpegts":
            has_skipped |= _has_transport_gap(previous_packet, packet)
            previous_packet = packet
        expected_index = packet_index + 1
        packet_index, timestamp = avi_index.get(packet.pos, (expected_index, packet.dts))
        follows_loss = has_skipped or packet_index > expected_index or packet.is_corrupt
        yield _DemuxedPacket(packet, timestamp if format_name == "avi" else None, follows_loss)
        has_skipped = False


def decode_intact_frames(container: InputContainer, stream: Any) -> Iterator[DecodedFrame | None]:
    """Yield the frames of `stream` in presentation order, and None where frames were lost.

    After a loss, frames are dropped until the next keyframe: they refer to missing frames, and show an earlier scene.
    """
    import av

    codec = stream.codec_context
    avi_timestamps: list[int] = []  # A min-heap: AVI's timestamps are in storage order, which B-frames differ from.
    needs_keyframe = False
    is_recovering = False
    for packet, avi_timestamp, follows_loss in _demux_packets(container, stream):
        if needs_keyframe or follows_loss:
            if not needs_keyframe:
                codec.flush_buffers()
                avi_timestamps.clear()
                yield None
            is_recovering = True
            needs_keyframe = not packet.is_keyframe or packet.is_corrupt
            if needs_keyframe:
                continue
        if avi_timestamp is not None and packet.size:
            heapq.heappush(avi_timestamps, avi_timestamp)
        try:
            av_frames = packet.decode()
        except av.InvalidDataError:
            av_frames = [None]
        for av_frame in av_frames:
            if av_frame is None or av_frame.is_corrupt:
                codec.flush_buffers()
                avi_timestamps.clear()
                needs_keyframe = True
                yield None
                break
            # The decoder silently drops B-frames after a keyframe that refer to a lost frame.
            while is_recovering and len(avi_timestamps) > codec.reorder_depth + 1:
                heapq.heappop(avi_timestamps)
            is_recovering = False
            timestamp = float(heapq.heappop(avi_timestamps) * stream.time_base) if avi_timestamps else av_frame.time
            yield DecodedFrame(timestamp, av_frame)
