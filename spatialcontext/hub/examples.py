"""The example images and clips of the app and of a Space."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from spatialcontext.data.media_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, list_files
from spatialcontext.errors import DataError, LimitError, OptionError
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import encode_image, load_rgb
from spatialcontext.video.decoding import VideoSource

MAX_EXAMPLE_COUNT = 24
MAX_SPACE_CLIP_SECONDS = 60

type ExamplePaths = Sequence[Path | str] | Path | str


def is_clip(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def list_examples(examples: ExamplePaths, allow_directories: bool = True) -> list[Path]:
    """Return the images and clips that `examples` names, and those in the directories that it names."""
    paths = []
    for path in map(Path, [examples] if isinstance(examples, Path | str) else examples):
        if path.is_file():
            paths.append(path)
        elif not path.is_dir():
            raise OptionError(f"--examples {path} does not exist.")
        elif not allow_directories:
            raise OptionError(f"--examples {path} is a directory. Name each file that may be uploaded.")
        elif files := list_files(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES):
            paths += files
        else:
            raise OptionError(f"--examples {path} contains no image or video.")
    if len(paths) > MAX_EXAMPLE_COUNT:
        raise LimitError(f"--examples has {len(paths)} files, and the limit is {MAX_EXAMPLE_COUNT}.")
    return paths


def load_first_frame(path: Path) -> Array:
    """Return the (height, width, 3) uint8 pixels of an example image, or of an example clip's first frame."""
    if not is_clip(path):
        try:
            return load_rgb(path)
        except DataError as error:
            raise DataError(f"--examples {path}: {error}") from None
    with closing(VideoSource(path).decode_frames()) as frames:
        for frame in frames:
            return frame.to_rgb()
    raise DataError(f"--examples {path}: no frame can be decoded.")


def _encode_clip(path: Path) -> bytes:
    from spatialcontext.video.encoding import VideoWriter

    first_image = load_first_frame(path)
    source = VideoSource(path)
    header_duration = source.get_duration() or 0.0
    with tempfile.TemporaryDirectory() as directory, closing(source.decode_frames()) as frames:
        output_path = Path(directory, "clip.mp4")
        with closing(VideoWriter(output_path, first_image, source.frame_rate)) as writer:
            for frame in frames:
                if max(frame.time, header_duration) > MAX_SPACE_CLIP_SECONDS:
                    raise LimitError(f"--examples {path} is longer than {MAX_SPACE_CLIP_SECONDS} s, the limit.")
                writer.write(frame.to_rgb(), frame.time)
        return output_path.read_bytes()


def encode_examples(examples: ExamplePaths) -> dict[str, bytes]:
    """Return the content of each example by a numbered name. Only pixels are kept: no metadata, audio or file name."""
    files = {}
    for number, path in enumerate(list_examples(examples, allow_directories=False), 1):
        if is_clip(path):
            files[f"example-{number:02d}.mp4"] = _encode_clip(path)
        else:
            files[f"example-{number:02d}.png"] = encode_image(load_first_frame(path), "PNG")
    return files
