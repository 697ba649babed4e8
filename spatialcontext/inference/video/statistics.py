"""Summary statistics of the predictions for one recording."""

from dataclasses import dataclass, field

from spatialcontext.inference.class_scores import ClassScore, format_best_scores
from spatialcontext.inference.video.verdicts import ALL_LABELS


@dataclass
class VideoStatistics:
    """The field names are the keys of `summary.json` and of the dictionary that `predict` returns."""

    frames: int = 0  # The number of frames with a result.
    looks: int = 0  # The number of keyframes.
    dropped: int = 0  # The number of stale frames of a live source that were skipped.
    damage: str | None = None  # The decoding error of a truncated or damaged file.
    seconds: float = 0.0  # From the first frame to the end of the last.
    foreign_seconds: float = 0.0  # The duration of the out-of-distribution frames.
    visible_seconds: dict[str, float] = field(default_factory=dict)  # By class name.
    first_seen: dict[str, float] = field(default_factory=dict)  # By class name, in seconds.
    seen_in_training: bool = False  # A frame matches a training frame. False does not prove the opposite.
    best_scores: dict[str, float] = field(default_factory=dict)  # By class name, over the keyframes, before smoothing.
    thresholds: dict[str, float] = field(default_factory=dict)  # For each of `best_scores`.
    reached: dict[str, float | None] = field(default_factory=dict)  # By frame label: when it first held, if ever.

    def format_summary(self) -> str:
        durations = [f"{name} {seconds:.1f} s" for name, seconds in self.visible_seconds.items() if seconds]
        summary = f"Visible in {self.seconds:.1f} s of video: {', '.join(durations) or 'nothing'}."
        if self.best_scores and not durations:
            scores = [ClassScore(name, score, self.thresholds[name]) for name, score in self.best_scores.items()]
            summary += f" {format_best_scores(scores)}"
            if any(score.margin >= 0 for score in scores):
                summary += " No score stayed above its threshold for long enough."
        if ALL_LABELS in self.reached:
            time = self.reached[ALL_LABELS]
            summary += f" All labels together: {'not reached' if time is None else f'reached at {time:.1f} s'}."
        if self.foreign_seconds:
            summary += f" {self.foreign_seconds:.1f} s are out of distribution, and are blurred."
        return summary
