"""The components and events of the Image tab.

Each output is a function of all the controls, and the last change always runs, so outputs never contradict each other.
"""

from collections.abc import Sequence
from typing import Any

import gradio as gr
from gradio.processing_utils import save_bytes_to_cache

from spatialcontext.app.components import (
    EVENT_OPTIONS,
    IMAGE_OPTIONS,
    Example,
    add_download_list,
    add_file_input,
    build_value_update,
)
from spatialcontext.app.frames import build_click, build_frame_view
from spatialcontext.app.markup import format_paragraphs
from spatialcontext.app.models import AppModels, Click, Controls
from spatialcontext.app.overlays import PRIOR_MAP_CAPTION

_PRIOR_MAP_HELP = (
    f"{PRIOR_MAP_CAPTION}. Cyan marks where this structure usually is, relative to the large structures (anchors) that "
    "were found."
)


def _record_click(path: str | None, organ: str, event: gr.SelectData) -> Click | None:
    return build_click(path, organ, *event.index) if path and None not in event.index else None


class ImageTab:
    """`controls` are the components whose values make a `Controls`, and `click` is the state that holds a `Click`."""

    def __init__(self, models: AppModels, examples: Sequence[Example], controls: list[Any], click: Any) -> None:
        self.models = models
        file = add_file_input(examples, "frame")
        with gr.Row():
            with gr.Column(scale=3):
                classes = ["clickable"] if models.presence_classifier else []
                image = gr.Image(elem_id="result", elem_classes=classes, **IMAGE_OPTIONS)
                undo_button = gr.Button("Undo the click", size="md", visible=False)
            with gr.Column(scale=2):
                self.status = gr.HTML(elem_id="status")
                tables = gr.HTML(elem_id="tables")
                self.downloads = add_download_list("frame-files")
        dependents = models.dependent_classes
        with gr.Row(visible=False, elem_id="prior-map") as prior_row:
            with gr.Column(scale=3):
                prior_map = gr.Image(**IMAGE_OPTIONS)
            with gr.Column(scale=2):
                gr.HTML(format_paragraphs([_PRIOR_MAP_HELP]))
                prior_class = gr.Dropdown(dependents, value=next(iter(dependents), None), label="Expected structure")

        if models.presence_classifier:
            organ = controls[-1]
            image.select(_record_click, [file, organ], click, **EVENT_OPTIONS)
            gr.on([undo_button.click, file.change, organ.change], lambda: None, None, click, **EVENT_OPTIONS)
            click.change(lambda value: gr.update(visible=value is not None), click, undo_button, **EVENT_OPTIONS)
        self.inputs = [file, click, prior_class, *controls]
        self.outputs = [image, prior_map, self.status, tables, self.downloads, prior_row]

    def connect_prediction(self, page_load: Any) -> None:
        """Predict on the event `page_load`, and whenever an input changes."""
        triggers = [page_load, *(component.change for component in self.inputs)]
        options = EVENT_OPTIONS | {"show_progress": "minimal", "show_progress_on": self.status}
        gr.on(triggers, self.predict_frame, self.inputs, self.outputs, **options)

    def predict_frame(
        self, path: str | None, click: Click | None, prior_class: str | None, *controls: Any
    ) -> tuple[Any, ...]:
        view = build_frame_view(self.models, path, Controls(*controls), prior_class, click)
        cache_directory = self.downloads.GRADIO_CACHE
        paths = [save_bytes_to_cache(content, name, cache_directory) for name, content in view.downloads.items()]
        return (
            build_value_update(view.image),
            build_value_update(view.prior_map),
            format_paragraphs(view.messages),
            "".join(view.html_tables),
            build_value_update(paths or None),
            gr.update(visible=view.prior_map is not None),
        )
