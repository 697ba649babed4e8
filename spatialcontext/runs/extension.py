"""The data of `--extends`: a run's frames, with their current annotations, and the frames of a new round."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spatialcontext.console import logger
from spatialcontext.data.case_ids import normalize_video_id
from spatialcontext.data.dataset import AnnotatedDataset, Frame, normalize_name
from spatialcontext.data.duplicates import mark_duplicates
from spatialcontext.data.issues import raise_for_issues
from spatialcontext.errors import DataError
from spatialcontext.metrics.class_mapping import remap_dataset_classes
from spatialcontext.runs.directory import Run
from spatialcontext.runs.pairing import FrameMatcher, FramePairs, get_frame_key, have_similar_hashes
from spatialcontext.runs.sources import load_dataset_with_images, load_sources

_MERGE_HINT = "Give the old and the new annotations together."


def _is_empty(frame: Frame) -> bool:
    return not (frame.presence == 1).any()


def _get_content_digests(frames: Sequence[Frame]) -> set[str]:
    """Blank images are skipped, since unrelated frames share them."""
    return {frame.digest for frame in frames if frame.digest and not frame.is_blank}


def _restore_video_ids(base: AnnotatedDataset, dataset: AnnotatedDataset, pairs: FramePairs) -> None:
    """Give a video of `dataset` that has a new id, and shares an image with a video of `base`, that video's id."""
    known_ids = set(map(normalize_video_id, base.videos))
    base_ids = {new_frame.video: frame.video for frame, new_frame in pairs.items() if new_frame.fingerprint}
    for frame in dataset.frames:
        if normalize_video_id(frame.video) not in known_ids:
            frame.video = base_ids.get(frame.video, frame.video)


def _validate_boxes_are_current(run: Run, unpaired: Sequence[Frame], added: Sequence[Frame]) -> None:
    """No `added` frame may have the name and the boxes of an `unpaired` frame of `run`, with another image."""
    by_name = {frame.name: frame for frame in unpaired if len(frame.ground_truth)}
    for frame in added:
        base_frame = by_name.get(frame.name)
        if base_frame and np.array_equal(base_frame.ground_truth.boxes, frame.ground_truth.boxes):
            raise DataError(
                f"The image {frame.name} has changed since {run.path} trained on it, and its boxes have not. Restore "
                "the image, or annotate it again. If the boxes fit the new image, give it another name."
            )


def _validate_unique_names(run: Run, kept: Sequence[Frame], added: Sequence[Frame]) -> None:
    """Names must be unique, since results identify frames by name. A similar image with an equal key is ambiguous."""
    names = {frame.name for frame in kept}
    by_key = defaultdict(list)
    for frame in kept:
        by_key[get_frame_key(frame)].append(frame)
    for frame in added:
        if frame.name in names or any(have_similar_hashes(other, frame) for other in by_key[get_frame_key(frame)]):
            raise DataError(
                f"{frame.name} has the name of another image of {run.path}. If it is a new frame, give it another "
                "name. If it is a correction, use the original image."
            )


def _validate_video_ids(run: Run, pairs: FramePairs) -> None:
    """A frame must keep its video id: the rest of its video would otherwise be in another fold."""
    for frame, new_frame in pairs.items():
        if not frame.is_blank and normalize_video_id(frame.video) != normalize_video_id(new_frame.video):
            raise DataError(
                f"{new_frame.name} has the video id {new_frame.video}, and its image has the id {frame.video} in "
                f"{run.path}. Give it the same id."
            )


def _copy_identity(frame: Frame, current: Frame) -> Frame:
    """Return `current` with the name, case and recording of the run's `frame`, which its source may not give."""
    recording_digest = frame.recording_digest or current.recording_digest
    return replace(
        current, name=frame.name, video=frame.video, patient=frame.patient, recording_digest=recording_digest
    )


def _reload_annotations(
    run: Run, base: AnnotatedDataset, kept: Sequence[Frame], addition: AnnotatedDataset, matcher: FrameMatcher
) -> list[AnnotatedDataset]:
    """Read the `kept` frames of `run` from its sources, with any frames annotated there since.

    Returns one dataset for each source. The latest source that has a frame's image supplies its annotations.
    """
    missing = list(kept)
    digests = _get_content_digests(addition.frames)
    datasets = []
    for source in load_sources(run) if missing else ():
        annotated = [frame for frame in source.frames if not frame.ground_truth.source.is_model]
        pairs = matcher.pair_frames(base.frames, annotated, exact=True)
        paired = set(pairs.values())
        unpaired = [frame for frame in annotated if frame not in paired]
        # Empty frames that are not in the run imply --skip-empty. An empty frame then erases no annotation.
        skips_empty = any(map(_is_empty, unpaired))
        reloaded = {
            frame: _copy_identity(frame, current)
            for frame in missing
            if (current := pairs.get(frame)) and not (skips_empty and _is_empty(current) and not _is_empty(frame))
        }
        if not reloaded:
            continue
        raise_for_issues(source.issues, "error")
        new_frames = _find_new_frames(run, base, unpaired, pairs, digests, matcher)
        digests |= _get_content_digests(new_frames)
        datasets.append(replace(source, frames=[*reloaded.values(), *new_frames]))
        missing = [frame for frame in missing if frame not in reloaded]
        if not missing:
            break
    if missing:
        raise DataError(
            f"The data has under half of the frames of {run.path}, and {missing[0].name} is no longer at the path "
            f"that the run recorded, or its image has changed. {_MERGE_HINT}"
        )
    return datasets


def _find_new_frames(
    run: Run,
    base: AnnotatedDataset,
    unpaired: Sequence[Frame],
    pairs: FramePairs,
    digests: set[str],
    matcher: FrameMatcher,
) -> list[Frame]:
    """Select the `unpaired` frames of a source that were annotated after `run`, except those with one of `digests`."""
    copies = set(matcher.pair_frames(base.frames, unpaired).values())
    names = {frame.name for frame in base.frames}
    frames = [
        frame
        for frame in unpaired
        if not _is_empty(frame) and frame not in copies and frame.digest not in digests and frame.name not in names
    ]
    has_same_ids = all(
        normalize_video_id(frame.video) == normalize_video_id(current.video) for frame, current in pairs.items()
    )
    if frames and not (has_same_ids and all(frame.video for frame in frames)):
        raise DataError(
            f"{frames[0].name} was added to the data of {run.path} after that run, and its video id is unknown. "
            f"{_MERGE_HINT}"
        )
    return frames


def _match_class_spellings(names: Sequence[str], base_names: Sequence[str]) -> dict[str, str]:
    """Map each of `names` to its spelling in `base_names`, or to itself."""
    spellings = {normalize_name(name): name for name in base_names}
    return {name: name if name in base_names else spellings.get(normalize_name(name), name) for name in names}


def _merge_datasets(
    base: AnnotatedDataset, reloaded: Sequence[AnnotatedDataset], addition: AnnotatedDataset
) -> AnnotatedDataset:
    """Join the frames of `reloaded` and `addition`, keeping the order of the classes and frames of `base`."""
    datasets = [*reloaded, addition]
    mappings = [_match_class_spellings(dataset.classes, base.classes) for dataset in datasets]
    classes = list(dict.fromkeys([*base.classes, *(name for mapping in mappings for name in mapping.values())]))
    *old_datasets, new_dataset = (
        remap_dataset_classes(dataset, mapping, classes) for dataset, mapping in zip(datasets, mappings, strict=True)
    )
    indices = {frame.name: index for index, frame in enumerate(base.frames)}
    old_frames = [frame for dataset in old_datasets for frame in dataset.frames]
    frames = sorted(old_frames, key=lambda frame: indices.get(frame.name, len(indices))) + new_dataset.frames
    first_frames = {normalize_video_id(frame.video): frame for frame in reversed(frames)}
    for frame_id, frame in enumerate(frames, 1):
        first_frame = first_frames[normalize_video_id(frame.video)]
        frame.id = frame_id
        frame.video = first_frame.video
        frame.patient = frame.patient or first_frame.patient
    mark_duplicates(frames)
    logger.info(f"{len(addition.frames)} frames are added to {len(old_frames)} of the earlier run's data.")
    return replace(
        addition,
        frames=frames,
        classes=classes,
        category_ids=remap_dataset_classes(base, {name: name for name in base.classes}, classes).category_ids,
        has_source_ids=False,
        grouping=f"the earlier run, and {addition.grouping}",
        licence="; ".join(dict.fromkeys(filter(None, (base.licence, addition.licence)))) or None,
        synthetic=base.synthetic and addition.synthetic,
        temporary_directory=[dataset.temporary_directory for dataset in datasets],
    )


def extend_dataset(run: Run, dataset: AnnotatedDataset) -> AnnotatedDataset:
    """Return the data of a run that extends `run` with `dataset`.

    A `dataset` with at least half of the run's frames is all of the data. Any other is an addition, whose frames join
    the run's, or replace those with the same image.
    """
    base = run.read_dataset()
    if not all(frame.digest for frame in base.frames):
        base = load_dataset_with_images(run)
    matcher = FrameMatcher(run, base.frames)
    _restore_video_ids(base, dataset, matcher.pair_frames(base.frames, dataset.frames))
    pairs = matcher.pair_frames(base.frames, dataset.frames)
    unpaired = [frame for frame in base.frames if frame not in pairs]
    paired = set(pairs.values())
    added = [frame for frame in dataset.frames if frame not in paired]
    _validate_boxes_are_current(run, unpaired, added)
    if len(unpaired) <= len(base.frames) / 2:
        if unpaired:
            logger.warning(
                f"{len(unpaired)} of the {len(base.frames)} frames of {run.path} are not in this data, and are dropped."
            )
        return dataset

    _validate_video_ids(run, pairs)
    digests = _get_content_digests(dataset.frames)
    kept = [frame for frame in unpaired if frame.digest not in digests]
    reloaded = _reload_annotations(run, base, kept, dataset, matcher)
    _validate_unique_names(run, [frame for source in reloaded for frame in source.frames], dataset.frames)
    return _merge_datasets(base, reloaded, dataset)
