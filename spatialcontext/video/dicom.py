"""Read the MPEG stream that a DICOM file encapsulates, without loading it into memory."""

import io
import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from spatialcontext.errors import DataError

_PREAMBLE_BYTES = 128
_PIXEL_DATA_HEADER_BYTES = 12  # Tag, explicit VR, two reserved bytes and length.
_ITEM_HEADER = struct.Struct("<4xL")  # Tag and length.


class DicomHeader(NamedTuple):
    encoding: str  # The name of the transfer syntax.
    is_mpeg: bool  # MPEG-2, H.264 or HEVC.
    frame_count: int
    study_uid: str | None
    pixel_data_offset: int


class _Fragment(NamedTuple):
    offset: int
    length: int


class FragmentReader(io.RawIOBase):
    """A seekable concatenation of `fragments` of `path`. It holds no file handle, since PyAV would not close it."""

    def __init__(self, path: Path, fragments: list[_Fragment]) -> None:
        self._path = path
        self._fragments = fragments
        self._starts = list(accumulate((fragment.length for fragment in fragments), initial=0))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._starts[-1]}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        index = bisect_right(self._starts, self._position) - 1
        if index == len(self._fragments):
            return 0
        with self._path.open("rb") as file:
            file.seek(self._fragments[index].offset + self._position - self._starts[index])
            byte_count = file.readinto(memoryview(buffer)[: self._starts[index + 1] - self._position])
        self._position += byte_count
        return byte_count


def is_dicom(path: Path) -> bool:
    """Return whether the file at `path` has DICOM's signature. False if it is unreadable."""
    if not path.is_file():  # Reading from a pipe or a device would consume its data.
        return False
    try:
        with path.open("rb") as file:
            return file.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] == b"DICM"
    except OSError:
        return False


@contextmanager
def _open_dicom(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except Exception as error:  # pydicom's parse errors have no common base class.
        raise DataError(f"{path} is a damaged DICOM file. Export it from the archive again.") from error


def read_dicom_header(path: Path) -> DicomHeader:
    import pydicom

    with _open_dicom(path) as file:
        dataset = pydicom.dcmread(file, stop_before_pixels=True)
        syntax = dataset.file_meta.TransferSyntaxUID
        return DicomHeader(
            encoding=syntax.name,
            is_mpeg=syntax in pydicom.uid.MPEGTransferSyntaxes,
            frame_count=int(dataset.get("NumberOfFrames") or 1),
            study_uid=dataset.get("StudyInstanceUID") or None,
            pixel_data_offset=file.tell(),
        )


def read_study_uid(path: Path | None) -> str | None:
    """Return the Study Instance UID, which the recordings of one procedure share. None unless `path` is valid DICOM."""
    try:
        return read_dicom_header(path).study_uid if path and is_dicom(path) else None
    except DataError:
        return None


def open_mpeg_stream(path: Path) -> FragmentReader:
    """Return the encapsulated stream of the DICOM file at `path`. Other transfer syntaxes raise `DataError`."""
    from pydicom.encaps import parse_basic_offsets, parse_fragments

    header = read_dicom_header(path)
    if not header.is_mpeg:
        raise DataError(
            f"{path} is a DICOM file in {header.encoding}, and only MPEG-2, H.264 and HEVC are read. "
            "Export it as MP4 or as images with a DICOM viewer."
        )
    fragments = []
    with _open_dicom(path) as file:
        file.seek(header.pixel_data_offset + _PIXEL_DATA_HEADER_BYTES)
        parse_basic_offsets(file)  # Advances to the first fragment.
        _, item_offsets = parse_fragments(file)
        for offset in item_offsets:
            file.seek(offset)
            (length,) = _ITEM_HEADER.unpack(file.read(_ITEM_HEADER.size))
            fragments.append(_Fragment(file.tell(), length))
    return FragmentReader(path.absolute(), fragments)
