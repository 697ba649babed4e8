"""Reloading of a run's images from the data that it trained on."""

from collections.abc import Iterator
from typing import Any

from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import Refusal
from spatialcontext.runs.directory import Run
from spatialcontext.runs.pairing import FrameMatcher


def get_data_sources(run: Run) -> tuple[str, ...]:
    """Return the paths of the data of `run` and of the runs that it extends, the latest first."""
    return tuple(filter(None, (run.settings.source, *run.settings.earlier_sources)))


def load_sources(run: Run, data: Any = None) -> Iterator[AnnotatedDataset]:
    """Load `data`, if given, then each of the run's sources that is still readable, the latest first."""
    for source in [*([data] if data is not None else []), *get_data_sources(run)]:
        try:
            dataset = load_annotated_dataset(source, columns=run.settings.columns, keep_prelabels=True)
        except Refusal:
            if source is data:
                raise
            continue
        dataset.frames = [frame for frame in dataset.frames if frame.digest]
        yield dataset


def load_dataset_with_images(run: Run, data: Any = None) -> AnnotatedDataset:
    """Return the ground truth of `run`, with images. `Frame.image` is None if the image is missing or has changed."""
    dataset = run.read_dataset()
    dataset.temporary_directory = []
    matcher = FrameMatcher(run, dataset.frames)
    for source in load_sources(run, data):
        dataset.temporary_directory.append(source.temporary_directory)
        missing = [frame for frame in dataset.frames if frame.image is None]
        for frame, match in matcher.pair_frames(missing, source.frames).items():
            if (frame.width, frame.height) == (match.width, match.height):
                frame.image = match.image
                frame.digest = match.digest
                frame.fingerprint = match.fingerprint
                frame.is_blank = match.is_blank
                frame.split = match.split
        if all(frame.image for frame in dataset.frames):
            break
    return dataset
