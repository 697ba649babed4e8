"""Ultralytics YOLO as a baseline, trained by its own trainer. Ultralytics is AGPL, and only this file imports it."""

import csv
import math
import os
import tempfile
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from spatialcontext.data.dataset import Frame
from spatialcontext.data.export import write_fold, write_polygon_fold
from spatialcontext.errors import CheckpointError, DataError, Refusal, ResourceError, is_out_of_memory, summarize_error
from spatialcontext.runs.records import FoldSetup
from spatialcontext.structures import masks
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.detection.baselines import require_exhaustive_frames
from spatialcontext.tasks.detection.recipes import DetectorRecipe
from spatialcontext.training.cross_validation import FitResult, Learner
from spatialcontext.training.experiment import Experiment, FoldJob


@cache
def import_yolo() -> Any:
    """Return the `YOLO` class, with all network access disabled except the download of named weights."""
    if find_spec("ultralytics") is None:
        raise ResourceError("YOLO baselines need Ultralytics: install this package with its `yolo` extra.")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", ULTRALYTICS_SAFE_LOAD="1")
    open_image = Image.open
    try:
        import ultralytics.data.utils
        import ultralytics.utils.callbacks
    except Exception as error:  # OpenCV's missing libraries, among others.
        raise ResourceError(f"Ultralytics cannot be imported ({summarize_error(error)}).") from None
    finally:  # Ultralytics patches `Image.open` to import a HEIF plugin when a file is damaged.
        Image.open = open_image

    # Its trainer would download a font for disabled plots, and send frames to any installed experiment tracker.
    ultralytics.data.utils.check_font = ultralytics.utils.callbacks.add_integration_callbacks = lambda *_: None
    return ultralytics.YOLO


class YoloLearner(Learner):
    """YOLO on square inputs. It leaves predictions, but no checkpoint."""

    task = "detector"
    recipe: DetectorRecipe

    def __init__(self, experiment: Experiment, recipe: DetectorRecipe) -> None:
        self.experiment = experiment
        self.recipe = recipe
        self.image_size = 32 * math.ceil(max(recipe.size or [640]) / 32)
        require_exhaustive_frames(experiment.dataset.frames, "YOLO", "leave `yolo` out of --systems")
        yolo = import_yolo()
        try:
            task = yolo(recipe.init).task
        except Exception as error:  # Whatever its downloader, its unpickler or its YAML reader raises.
            raise CheckpointError(
                f"YOLO could not load {recipe.init} ({summarize_error(error)}). "
                "Pass --yolo a downloaded file, or leave `yolo` out of --systems."
            ) from None
        if task not in ("detect", "segment"):
            raise CheckpointError(f"--yolo {recipe.init} has the task {task!r}. Give a detection or a -seg model.")
        self.predicts_masks = task == "segment"
        if self.predicts_masks and not experiment.dataset.has_masks:
            raise DataError(f"--yolo {recipe.init} learns masks, and the data has only boxes. Give a detection model.")

    def prepare_fold(self, job: FoldJob) -> FoldSetup:
        from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES

        name = Path(self.recipe.init).name
        is_new = name.endswith(".yaml")
        is_published = name in GITHUB_ASSETS_NAMES
        init_name = "random weights" if is_new else name
        return FoldSetup(start=init_name, size=(self.image_size, self.image_size), is_held_out=is_new or is_published)

    def estimate_seconds(self, job: FoldJob) -> float:
        """Count three forward passes for a step, because Ultralytics' trainer cannot run for only a few steps."""
        network = import_yolo()(self.recipe.init).model.train().to(job.device)
        batch = torch.rand(2, 3, self.image_size, self.image_size, device=job.device)
        for _ in range(2):
            start_time = time.perf_counter()
            with torch.no_grad():
                network(batch)
        return 3 * (time.perf_counter() - start_time) / 2 * len(job.training_frames) * self.recipe.epochs

    def fit(self, job: FoldJob) -> FitResult:
        thread_count = torch.get_num_threads()
        try:
            with tempfile.TemporaryDirectory(dir=job.temporary_directory) as name:
                results = self._run_trainer(job, Path(name).absolute())
                model = import_yolo()(str(results / "weights" / "last.pt"))
                predictions = [self._predict_frame(model, job, frame) for frame in job.validation_frames]
                return FitResult(self._read_loss_history(job, results), predictions=predictions)
        except Exception as error:
            if isinstance(error, OSError | Refusal) or is_out_of_memory(error):
                raise
            raise ResourceError(f"Ultralytics failed on {job.label} ({summarize_error(error)}).") from error
        finally:
            torch.set_num_threads(thread_count)  # Ultralytics lowers it, which would slow the study's later runs.

    def _run_trainer(self, job: FoldJob, directory: Path) -> Path:
        # Its trainer validates once at the end whatever `val` says, so it gets a few training frames for that.
        write_dataset = write_polygon_fold if self.predicts_masks else write_fold
        data_yaml = write_dataset(
            self.experiment.dataset, job.training_frames, job.training_frames[:2], directory / "data", {}
        )
        data_yaml.write_text(data_yaml.read_text("utf-8").replace("val: images/train", "val: images/test"), "utf-8")
        import_yolo()(self.recipe.init).train(
            data=str(data_yaml),
            epochs=self.recipe.epochs,
            batch=self.recipe.batch_size,
            imgsz=self.image_size,
            seed=job.seed,
            device=job.device,
            project=str(directory),
            name="run",
            val=False,
            plots=False,
            amp=False,
            workers=0 if job.device.type == "cpu" else 4,
        )
        return directory / "run"

    def _read_loss_history(self, job: FoldJob, results: Path) -> list[tuple[int, float]]:
        steps_per_epoch = math.ceil(len(job.training_frames) / self.recipe.batch_size)
        with (results / "results.csv").open() as file:
            epochs = list(csv.DictReader(file))
        losses = [sum(float(value) for key, value in row.items() if "train/" in key) for row in epochs]
        return [(epoch * steps_per_epoch, loss) for epoch, loss in enumerate(losses, 1)]

    def _predict_frame(self, model: Any, job: FoldJob, frame: Frame) -> Findings:
        max_detections = max(100, 2 * max(len(frame.ground_truth) for frame in job.training_frames))
        bgr = load_rgb(frame.image)[..., ::-1].copy()
        (result,) = model.predict(
            bgr,
            imgsz=self.image_size,
            conf=1e-3,
            max_det=max_detections,
            device=job.device,
            retina_masks=True,
            verbose=False,
        )
        boxes = result.boxes.cpu()
        classes = self.experiment.dataset.classes
        findings = Findings(
            classes, boxes.xyxy.numpy(), boxes.cls.long().numpy(), boxes.conf.numpy(), source=MODEL_SOURCE
        )
        if result.masks is not None:
            findings.outlines = [masks.encode(mask) for mask in result.masks.data.cpu().numpy()]
        return findings
