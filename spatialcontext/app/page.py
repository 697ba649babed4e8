"""A Gradio page for trying models on an image or a clip."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spatialcontext.errors import ResourceError

try:
    import gradio as gr
except ImportError:
    raise ResourceError("The app needs Gradio: install this package with its `app` extra.") from None

from spatialcontext.app.clip_tab import ClipTab
from spatialcontext.app.components import EVENT_OPTIONS, Example, copy_examples
from spatialcontext.app.image_tab import ImageTab
from spatialcontext.app.markup import format_introduction
from spatialcontext.app.models import AppModels
from spatialcontext.hardware import log_device, select_device
from spatialcontext.hub.examples import ExamplePaths, is_clip, list_examples
from spatialcontext.signals import defer_stop_signals

_CSS = """
.html-container { padding: 0 !important; } .pending { opacity: 1 !important; } .html-container p { margin: 0 0 .4rem; }
#introduction p:first-child { font-size: 17px; font-weight: 600; }
.predictions { width: 100%; border-collapse: collapse; margin-bottom: .6rem; font-size: 15px; word-break: normal; }
.predictions, .predictions tr, .predictions th, .predictions td { border: none !important; }
.predictions th, .predictions td, .predictions caption { padding: .15rem .25rem !important; text-align: left; }
.predictions th { border-bottom: 1px solid !important; white-space: nowrap; }
#tables { overflow-x: auto; } .clickable img { cursor: crosshair; } .downloads .label-clear-button { display: none; }
.upload button { min-height: 0 !important; } .upload .icon-wrap, .upload .or { display: none; }
.upload .wrap { min-height: 0 !important; padding: .5rem !important; flex-direction: row; gap: .5em; }
.examples .grid-wrap { min-height: 0 !important; padding: 0 !important; overflow-y: auto; }
.examples .grid-container { display: flex !important; flex-wrap: wrap; gap: .4rem; }
.examples .gallery-item { width: 96px !important; height: 58px !important; }
.examples .thumbnail-item { aspect-ratio: auto !important; }
@media (max-width: 480px) { .predictions { font-size: 12px; } #introduction p:first-child { font-size: 14px; } }
"""


def _add_controls(models: AppModels) -> list[Any]:
    """Return the components whose values make a `Controls`."""
    organs = models.primary_organs
    with gr.Row(equal_height=True):
        checkbox = gr.Checkbox(
            True, label="Use the model's own thresholds", info="A score from 0 to 1 counts if it reaches its threshold."
        )
        with gr.Column(visible=False) as slider_column:
            slider = gr.Slider(0, 1, 0.5, step=0.01, label="Threshold")
        organ = gr.Radio(
            organs,
            value=next(iter(organs), None),
            label="Primary organ",
            info="The classifier is told where this one is.",
            visible=bool(organs),
        )
    # Gradio raises on an empty or out-of-range value before any handler runs, so `Controls` validates it instead.
    # An update would rebuild the slider without this, which is why its column is hidden, and not the slider.
    slider.preprocess = lambda payload: payload
    checkbox.change(lambda checked: gr.update(visible=not checked), checkbox, slider_column, **EVENT_OPTIONS)
    return [checkbox, slider, organ]


class Page:
    """The Gradio `blocks`. Results are written under `temporary_directory`."""

    def __init__(
        self, models: AppModels, examples: Sequence[Example], temporary_directory: Path, is_space: bool
    ) -> None:
        images = [example for example in examples if not is_clip(example.path)]
        clips = [example for example in examples if is_clip(example.path)]
        with gr.Blocks(title="spatialcontext", analytics_enabled=False, delete_cache=(600, 3600)) as self.blocks:
            gr.HTML(format_introduction(models, is_space), elem_id="introduction")
            click = gr.State(None)
            controls = _add_controls(models)
            with gr.Tab("Image"):
                ImageTab(models, images, controls, click).connect_prediction(self.blocks.load)
            with gr.Tab("Clip"):
                self.clip_tab = ClipTab(models, clips, controls, click, temporary_directory)
            self.blocks.unload(self.clip_tab.close_session)


@contextmanager
def _create_temporary_directory() -> Iterator[Path]:
    """Yield a directory that also holds Gradio's files, so that uploads, which are patient data, are deleted too."""
    with tempfile.TemporaryDirectory(prefix="spatialcontext-", ignore_cleanup_errors=True) as directory:
        previous_value = os.environ.get("GRADIO_TEMP_DIR")
        os.environ["GRADIO_TEMP_DIR"] = str(Path(directory, "served"))
        try:
            yield Path(directory)
        finally:
            del os.environ["GRADIO_TEMP_DIR"]
            if previous_value is not None:
                os.environ["GRADIO_TEMP_DIR"] = previous_value


def _build_theme() -> Any:
    """Return a high-contrast theme with system fonts, so that the page sends no request to another host."""
    return gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"], primary_hue="blue").set(
        body_text_color_subdued="*body_text_color",
        block_title_text_color="*body_text_color",
        block_label_text_color="*body_text_color",
        button_primary_background_fill="*primary_700",
    )


def launch_app(
    models: Sequence[Path | str],
    host: str | None = "127.0.0.1",
    port: int | None = None,
    device: str | None = None,
    examples: ExamplePaths = (),
    is_space: bool = False,
) -> None:
    """Serve the demo page until Ctrl-C.

    Args:
        models: Runs, checkpoints or Hub ids: a detector, a classifier, a frame-label model, or one of each.
        host: The address to listen on. With None, Gradio reads `GRADIO_SERVER_NAME`.
        port: The port. By default, the first free one from 7860.
        device: A torch device, such as "cpu" or "cuda". By default, the fastest available.
        examples: Images, clips or directories of them, for visitors to click. The first image opens with the page.
        is_space: State on the page that uploads go to Hugging Face's servers.
    """
    example_paths = list_examples(examples)
    app_models = AppModels(models, device)
    log_device(select_device(device), device, app_models.predictors[0].precision)
    with _create_temporary_directory() as temporary_directory, defer_stop_signals() as stop:
        copied_examples = copy_examples(example_paths, temporary_directory / "examples")
        page = Page(app_models, copied_examples, temporary_directory, is_space)
        page.blocks.launch(
            server_name=host,
            server_port=port,
            share=False,
            prevent_thread_lock=True,
            theme=_build_theme(),
            css=_CSS,
            ssr_mode=False,
            footer_links=[],
        )
        try:
            while not stop.wait(0.5):
                pass
        finally:
            page.clip_tab.stop_all_jobs()
            page.blocks.close(verbose=False)
