"""The components and events of the Clip tab. Only another clip, or another finished run, replaces a result."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from spatialcontext.app.clips import ClipJob, ClipResult, ClipView
from spatialcontext.app.components import (
    EVENT_OPTIONS,
    IMAGE_OPTIONS,
    Example,
    add_download_list,
    add_file_input,
    build_value_update,
)
from spatialcontext.app.markup import format_paragraphs
from spatialcontext.app.models import AppModels, Click, Controls

_HELP = "Choose a clip, and press Annotate. A change of the threshold applies the next time that you press it."

type Updates = dict[Any, Any]  # By component.


class ClipTab:
    """`controls` and `click` are those of `ImageTab`. Results are written under `temporary_directory`."""

    def __init__(
        self, models: AppModels, examples: Sequence[Example], controls: list[Any], click: Any, temporary_directory: Path
    ) -> None:
        self.models = models
        self.temporary_directory = temporary_directory
        self.jobs: dict[str | None, ClipJob] = {}  # By browser session.
        with gr.Row():
            with gr.Column(scale=2):
                gr.HTML(format_paragraphs([_HELP]))
                clip = add_file_input(examples, "clip")
                with gr.Row():
                    start_button = gr.Button("Annotate", variant="primary", min_width=100)
                    self.cancel_button = gr.Button("Cancel", interactive=False, min_width=100)
                self.status = gr.HTML(elem_id="clip-status")
                self.downloads = add_download_list("downloads")
            with gr.Column(scale=3):
                self.video = gr.Video(show_label=False, interactive=False, visible=False, elem_id="annotated")
                self.summary = gr.HTML(visible=False, elem_id="clip-summary")
                self.timeline = gr.Image(elem_id="timeline", **IMAGE_OPTIONS)
        self.gallery = gr.Gallery(
            show_label=False, columns=4, height="auto", object_fit="contain", visible=False, elem_id="gallery"
        )
        self.result_components = [self.summary, self.video, self.timeline, self.gallery, self.downloads]
        outputs = [self.status, self.cancel_button, *self.result_components]
        options = {"outputs": outputs, "concurrency_limit": None, **EVENT_OPTIONS}
        start_button.click(self.annotate_clip, [clip, click, *controls], **options | {"trigger_mode": "multiple"})
        self.cancel_button.click(self.cancel_clip, **options)
        clip.change(self.clear_clip, **options)

    def _show_result(self, result: ClipResult) -> Updates:
        return {
            self.summary: build_value_update(format_paragraphs(result.summary)),
            self.video: build_value_update(result.video),
            self.timeline: build_value_update(result.timeline),
            self.gallery: build_value_update(result.gallery or None),
            self.downloads: build_value_update(result.downloads),
        }

    def _show_view(self, view: ClipView) -> Updates:
        updates = {
            self.status: format_paragraphs([view.status]),
            self.cancel_button: gr.update(interactive=view.is_running),
        }
        return updates | (self._show_result(view.result) if view.result else {})

    def _stop_job(self, request: gr.Request) -> bool:
        """Stop the job of the browser session, and return whether it was still running."""
        job = self.jobs.pop(request.session_hash, None)
        if job is None or job.stopped.is_set():
            return False
        job.stopped.set()
        return True

    def annotate_clip(
        self, request: gr.Request, path: str | None, click: Click | None, *controls: Any
    ) -> Iterator[Any]:
        self._stop_job(request)
        job = self.jobs[request.session_hash] = ClipJob()
        for view in job.annotate_clip(self.models, path, Controls(*controls), click, self.temporary_directory):
            yield self._show_view(view)
        yield gr.skip()  # Gradio would otherwise send the last view again.

    def cancel_clip(self, request: gr.Request) -> Any:
        return self._show_view(ClipView("Canceled.")) if self._stop_job(request) else gr.skip()

    def clear_clip(self, request: gr.Request) -> Updates:
        status = "Canceled, because the clip changed." if self._stop_job(request) else ""
        cleared = {component: build_value_update(None) for component in self.result_components}
        return self._show_view(ClipView(status)) | cleared

    def close_session(self, request: gr.Request) -> None:
        self._stop_job(request)

    def stop_all_jobs(self) -> None:
        for job in list(self.jobs.values()):
            job.stopped.set()
