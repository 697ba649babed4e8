"""Read the mask files of many frames in parallel."""

from collections.abc import Callable, Sequence

from spatialcontext.console import create_progress_bar
from spatialcontext.data.formats.parsed import ParsedDataset, ParsedFrame
from spatialcontext.data.issues import IssueKind
from spatialcontext.errors import Refusal
from spatialcontext.structures.images import map_in_threads


def read_frame_masks[T](
    parsed: ParsedDataset, jobs: Sequence[tuple[ParsedFrame, T]], add_masks: Callable[[ParsedFrame, T], None]
) -> None:
    """Call `add_masks(frame, mask_files)` for each of `jobs` in a thread pool, and append the frames to `parsed`.

    If a call raises a `Refusal`, its frame is dropped, and an error is added for the frame's `annotation_path`.
    """

    def run_job(job: tuple[ParsedFrame, T]) -> Refusal | None:
        try:
            add_masks(*job)
        except Refusal as error:
            return error
        return None

    with create_progress_bar("reading masks", len(jobs), "frame") as progress_bar:
        for (frame, _), error in zip(jobs, map_in_threads(run_job, jobs), strict=True):
            if error:
                parsed.add_issue("error", frame.annotation_path, str(error), kind=IssueKind.MASK)
            else:
                parsed.frames.append(frame)
            progress_bar.update()
