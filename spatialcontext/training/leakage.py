"""Checks that a model is not evaluated on cases that it trained on.

Each check has three results: a `LeakageError` for an overlap, True for positive evidence that there is none, and False
where nothing is known. Finding no overlap is no evidence, because a case can have other frames and another id.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from spatialcontext.data.case_alignment import check_case_status, get_recording_cases
from spatialcontext.data.case_ids import normalize_video_id
from spatialcontext.data.dataset import Frame, get_video_ids
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import CheckpointError, LeakageError
from spatialcontext.runs.directory import Run, get_split_name
from spatialcontext.training.experiment import FoldJob


@dataclass(frozen=True)
class TrainingSplit:
    """The split of the run that contains a checkpoint. Empty if the checkpoint is outside its run.

    Attributes:
        training_frames: The frames that the checkpoint trained on.
        held_out_videos: The normalized ids of the videos that are known to be held out.
        recording_digests: The digests of all known recordings of the training cases.
        unlabelled_videos: For a student, the ids of the cases that it may have seen without labels.
    """

    training_frames: list[Frame] = field(default_factory=list)
    held_out_videos: set[str | None] = field(default_factory=set)
    recording_digests: set[str] = field(default_factory=set)
    unlabelled_videos: set[str] = field(default_factory=set)

    def select_recorded_frames(self, frames: Sequence[Frame]) -> list[Frame]:
        """Return those of `frames` that come from a recording of a training case, whatever their video id."""
        return [frame for frame in frames if frame.recording_digest in self.recording_digests]

    def find_id_overlap(self, frames: Sequence[Frame]) -> str | None:
        """Return the first video or patient id that `frames` share with a training frame, such as "video 7"."""
        videos = _get_normalized_video_ids(self.training_frames) - {None}
        videos |= set(map(normalize_video_id, self.unlabelled_videos))
        patients = {normalize_video_id(frame.patient) for frame in self.training_frames} - {None}
        for frame in frames:
            if normalize_video_id(frame.video) in videos:
                return f"video {frame.video}"
            if normalize_video_id(frame.patient) in patients:
                return f"patient {frame.patient}"
        return None

    def is_held_out(self, frames: Sequence[Frame]) -> bool:
        """Return whether the checkpoint's fold holds out the video of each of `frames`."""
        return _get_normalized_video_ids(frames) <= self.held_out_videos


def _get_normalized_video_ids(frames: Iterable[Frame]) -> set[str | None]:
    return {normalize_video_id(frame.video) for frame in frames}


def read_training_split(checkpoint: Path) -> TrainingSplit:
    """Read the split of the run directory that contains `checkpoint`."""
    checkpoint = checkpoint.resolve()
    run = Run(checkpoint.parent)
    if not run.exists:
        return TrainingSplit()
    dataset = run.read_dataset()
    fold = next((fold for fold in run.folds if get_split_name(fold) == checkpoint.name), None)
    fold_videos = set() if fold is None else set(map(normalize_video_id, run.folds[fold]))
    training_frames = [frame for frame in dataset.frames if normalize_video_id(frame.video) not in fold_videos]
    unlabelled_cases = run.settings.distillation.cases if run.settings.distillation else ()
    unlabelled_videos = {video for video in unlabelled_cases if normalize_video_id(video) not in fold_videos}
    training_videos = get_video_ids(training_frames) | unlabelled_videos
    digests = {digest for digest, case_ids in get_recording_cases(dataset).items() if case_ids & training_videos}
    is_held_out = fold is not None and run.is_finished(fold) and run.read_result(fold).is_held_out
    return TrainingSplit(training_frames, fold_videos if is_held_out else set(), digests, unlabelled_videos)


def check_evaluation(
    checkpoints: Sequence[Path],
    training_fingerprints: Sequence[TrainingFingerprints],
    frames: Sequence[Frame],
    other_cases: bool,
) -> bool:
    """Return whether it is known that none of `checkpoints` trained on the cases of `frames`.

    `other_cases` is the user's statement of that. It overrides equal ids, and never equal content.
    """
    splits = [read_training_split(checkpoint) for checkpoint in checkpoints]
    leaked = {frame for fingerprints in training_fingerprints for frame in fingerprints.find_training_frames(frames)}
    if leaked:
        raise LeakageError(
            f"The model was trained on {len(leaked)} of these frames, such as {min(frame.name for frame in leaked)}, "
            "so its scores would be too high. Evaluate on other videos. For a run's own data, see its report."
        )
    if recorded := [frame for split in splits for frame in split.select_recorded_frames(frames)]:
        raise LeakageError(
            f"The model was trained on the case whose recording {recorded[0].name} comes from, so its scores would be "
            "too high. Evaluate on other videos."
        )
    if other_cases:
        return True
    for split in splits:
        if case := split.find_id_overlap(frames):
            raise LeakageError(
                f"The model was trained on {case}, and this data has the same id. If it is the same case, the scores "
                "would be too high: leave it out. If the model trained on none of these cases, pass --other-cases."
            )
    # Training outside the run makes the fingerprints incomplete, and its folds no longer describe the weights.
    is_complete = all(fingerprints.is_complete for fingerprints in training_fingerprints)
    return is_complete and all(split.is_held_out(frames) for split in splits)


def has_tuned_thresholds(checkpoint: Path, frames: Sequence[Frame], other_cases: bool) -> bool:
    """Return whether the thresholds of `checkpoint` were fitted on a held-out case among those of `frames`.

    That happens while its run has only one finished fold. `other_cases` overrides equal ids, and never equal content.
    """
    run = Run(checkpoint.resolve().parent)
    if not run.exists or len(run.finished_folds) != 1:
        return False
    tuning_videos = set(map(normalize_video_id, run.folds[run.finished_folds[0]]))
    if not other_cases and tuning_videos & _get_normalized_video_ids(frames):
        return True
    tuning_frames = [frame for frame in run.read_dataset().frames if normalize_video_id(frame.video) in tuning_videos]
    return bool(TrainingFingerprints().merge_frames(tuning_frames).find_training_frames(frames))


def check_initialization(name: str, checkpoint: Path, job: FoldJob, unrelated_init: bool) -> bool:
    """Return whether it is known that `checkpoint`, the --init `name`, did not train on the job's validation cases.

    `unrelated_init` is the user's statement that it trained on no case of the data. It overrides equal ids, and never
    equal content.
    """
    fingerprints = TrainingFingerprints.from_checkpoint(checkpoint)
    split = read_training_split(checkpoint)

    def find_overlap(frames: Sequence[Frame]) -> list[Frame]:
        return fingerprints.find_training_frames(frames) or split.select_recorded_frames(frames)

    if leaked := find_overlap(job.validation_frames):
        raise LeakageError(
            f"{name} was trained on video {leaked[0].video}, which {job.label} holds out, so the scores would be too "
            "high. Choose another --init."
        )
    if not job.validation_frames or fingerprints.is_subset_of(job.training_frames):
        return True
    if unrelated_init:
        return not find_overlap(job.training_frames)  # A shared frame or recording disproves the statement.
    if case := split.find_id_overlap(job.validation_frames):
        raise LeakageError(
            f"{name} was trained on {case}, and {job.label} holds out the same id. If it is the same case, the scores "
            "would be too high: choose another --init. If it trained on none of these cases, pass --unrelated-init."
        )
    return fingerprints.is_complete and split.is_held_out(job.validation_frames)


def check_context(run: Run, job: FoldJob) -> bool:
    """Return whether it is known that the job's detector in the --context `run` did not train on its validation cases.

    The job's folds extend those of `run`, so both use the same ids.
    """
    if not run.is_finished(job.split_id):
        raise CheckpointError(f"--context {run.path} has no {get_split_name(job.split_id)} yet. Train that fold first.")
    checkpoint = run.get_checkpoint_path(job.split_id)
    split = read_training_split(checkpoint)
    if leaked := TrainingFingerprints.from_checkpoint(checkpoint).find_training_frames(job.validation_frames):
        raise LeakageError(
            f"The detector of {job.label} was trained on {leaked[0].name}, which is in the held-out video "
            f"{leaked[0].video}. Give the frames the video ids that they had in {run.path}."
        )
    if case := split.find_id_overlap(job.validation_frames):
        raise LeakageError(
            f"The detector of {job.label} was trained on {case}, which {job.label} holds out. Give the frames the "
            f"video and patient ids that they had in {run.path}."
        )
    is_verified = check_case_status([*job.validation_frames, *job.training_frames], run.path)
    return is_verified and run.read_result(job.split_id).is_held_out
