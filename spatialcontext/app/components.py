"""The Gradio components and event options that both tabs use."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from spatialcontext.hub.examples import load_first_frame
from spatialcontext.structures.boxes import Array
from spatialcontext.visualization.drawing import resize_with_findings

THUMBNAIL_SIZE = 240
IMAGE_OPTIONS = {"interactive": False, "show_label": False, "buttons": [], "format": "jpeg", "visible": False}
# Gradio's progress indicator covers the outputs, and takes their clicks.
EVENT_OPTIONS = {"trigger_mode": "always_last", "api_visibility": "private", "show_progress": "hidden"}


class Example(NamedTuple):
    path: Path  # In the temporary directory, since Gradio refuses to serve most other paths.
    thumbnail: Array


def copy_examples(paths: Sequence[Path], directory: Path) -> list[Example]:
    """Decode the first frame of each of `paths`, and copy the files into `directory`."""
    examples = []
    for index, path in enumerate(paths):
        thumbnail, _ = resize_with_findings(load_first_frame(path), THUMBNAIL_SIZE)
        subdirectory = directory / str(index)  # Two examples may have the same name.
        subdirectory.mkdir(parents=True)
        examples.append(Example(Path(shutil.copyfile(path, subdirectory / path.name)), thumbnail))
    return examples


def build_value_update(value: Any) -> Any:
    """Return an update of a component, which hides it if `value` is None."""
    return gr.update(value=value, visible=value is not None)


def add_download_list(element_id: str) -> Any:
    """Add a list of files to download, which is hidden until it has a value, and return it."""
    return gr.File(
        label="Downloads",
        file_count="multiple",
        interactive=False,
        visible=False,
        elem_id=element_id,
        elem_classes="downloads",
    )


def add_file_input(examples: Sequence[Example], element_id: str) -> Any:
    """Add an upload field that holds the first of `examples`, and their thumbnails to click. Return the field.

    `gr.Image` cannot display a TIFF, and fails on a corrupt file before any handler runs. `gr.Video` needs ffmpeg.
    """
    gallery = None
    if examples:
        gr.HTML("<p>Click an example. To upload your own file, first clear the one below.</p>")
        gallery = gr.Gallery(
            [example.thumbnail for example in examples],
            show_label=False,
            container=False,
            format="jpeg",
            allow_preview=False,
            interactive=False,
            buttons=[],
            elem_id=f"{element_id}-examples",
            elem_classes="examples",
        )
    first_path = str(examples[0].path) if examples else None
    file = gr.File(first_path, show_label=False, interactive=True, elem_id=element_id, elem_classes="upload")

    def select_example(event: gr.SelectData) -> str:
        return str(examples[event.index].path)

    if gallery is not None:
        gallery.select(select_example, None, file, **EVENT_OPTIONS)
    return file
