"""Write and read small videos."""

from fractions import Fraction

import av
import numpy as np
import pydicom
from pydicom.encaps import encapsulate
from pydicom.uid import MPEG4HP41, VideoEndoscopicImageStorage


def grey_frames(count, size=(64, 48)):
    return [np.full((size[1], size[0], 3), 20 * index % 256, np.uint8) for index in range(count)]


def write_video(path, frames, times=None, rotation=0, mirrored=False, aspect=None, bt709=False, options=None):
    """Write RGB `frames` as H.264, at `times` in milliseconds or else at 25 frames per second."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", 25, {"crf": "5", "preset": "ultrafast"})
        codec = stream.codec_context
        codec.height, codec.width = frames[0].shape[:2]
        codec.pix_fmt = "yuv444p" if codec.height % 2 else "yuv420p"
        stream.time_base = codec.time_base = Fraction(1, 1000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if aspect:
            codec.sample_aspect_ratio = aspect
        if bt709:
            codec.colorspace = 1
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(
                format=codec.pix_fmt, dst_colorspace="ITU709" if bt709 else "ITU601"
            )
            frame.pts, frame.time_base = times[index] if times else 40 * index, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_video(path):
    """Return the time in seconds and the RGB image of each frame."""
    with av.open(str(path)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def encode_video(path, frames, codec="libx264", container_format=None, options=None, metadata=None):
    """Write RGB `frames` at 25 frames per second, with the encoder's `options` and the stream's `metadata`."""
    with av.open(str(path), "w", format=container_format) as container:
        stream = container.add_stream(codec, 25, options, width=frames[0].shape[1], height=frames[0].shape[0])
        stream.metadata.update(metadata or {})
        for image in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


def write_dicom(path, content, transfer_syntax=MPEG4HP41, fragment_count=1, frame_count=2, study_uid=None):
    """Encapsulate the bytes `content` as an endoscopic video."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = VideoEndoscopicImageStorage
    dataset.SOPInstanceUID = "2.25.1"
    dataset.StudyInstanceUID = study_uid
    dataset.NumberOfFrames = frame_count
    dataset.add_new("PixelData", "OB", encapsulate([content], fragment_count, has_bot=False))
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.save_as(path, enforce_file_format=True)
    return path
