"""Training one fold of GSP-DAB-DETR."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from spatialcontext.console import logger
from spatialcontext.data.dataset import Frame
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import OptionError, is_out_of_memory, summarize_error
from spatialcontext.inference.backends import RuntimeConfig
from spatialcontext.inference.detector import NO_SCORE_SHIFTS, DetectionPredictor
from spatialcontext.options import DetectorOptions
from spatialcontext.pretrained import get_public_name, save_checkpoint
from spatialcontext.runs.records import FoldSetup
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.detection.calibration import save_calibrated_checkpoint
from spatialcontext.tasks.detection.frame_store import FrameStore
from spatialcontext.tasks.detection.geometry import compute_processor_size
from spatialcontext.tasks.detection.init_checkpoint import InitCheckpoint
from spatialcontext.tasks.detection.initialization import InitializedModel, build_processor, initialize_gsp
from spatialcontext.tasks.detection.model_config import ResolvedConfig, resolve_architecture, resolve_config
from spatialcontext.tasks.detection.pseudo_masks import PseudoMaskGenerator, require_pseudo_mask_model
from spatialcontext.tasks.detection.recipes import DetectorRecipe
from spatialcontext.tasks.detection.training_module import DetectionTrainingModule, GspTrainingModule, TrainingData
from spatialcontext.training.cross_validation import FitResult, Learner
from spatialcontext.training.experiment import Experiment, FoldJob
from spatialcontext.training.leakage import check_initialization
from spatialcontext.training.loop import Trainer


class TransformersLearner(Learner):
    """A detector that is a transformers model, and trains in the package's loop."""

    task = "detector"
    recipe: DetectorRecipe

    def __init__(self, experiment: Experiment, recipe: DetectorRecipe) -> None:
        self.experiment = experiment
        self.recipe = recipe
        self.init_checkpoint = InitCheckpoint.fetch(recipe.init, recipe.timm_architecture)

    @abstractmethod
    def build_training_module(self, job: FoldJob, frames: Sequence[Frame], verbose: bool) -> DetectionTrainingModule:
        """Initialize the model of `job`, to train on `frames`. With `verbose`, log a summary of it."""

    def verify_held_out(self, job: FoldJob) -> bool:
        """Return whether the initial weights are known not to have trained on the validation cases of `job`."""
        if self.init_checkpoint.is_published:
            return True
        options = self.experiment.options
        unrelated_init = isinstance(options, DetectorOptions) and options.unrelated_init
        return check_initialization(self.recipe.init, self.init_checkpoint.path, job, unrelated_init)

    def _collect_fingerprints(self, job: FoldJob) -> TrainingFingerprints:
        inherited = TrainingFingerprints()
        if not self.init_checkpoint.is_published:
            inherited = TrainingFingerprints.from_checkpoint(self.init_checkpoint.path)
        return inherited.merge_frames(job.training_frames)

    def load_frames(self, job: FoldJob, frames: Sequence[Frame], size: tuple[int, int]) -> FrameStore:
        """Decode `frames` at `size` into the store that the experiment's folds share."""
        experiment = self.experiment
        mask_model = self.recipe.outliner if self.recipe.use_masks else None
        create_store = partial(FrameStore, size, job.temporary_directory)
        store = experiment.get_or_create(("frames", size, mask_model), create_store)
        masks = {}
        if mask_model:
            masks = PseudoMaskGenerator(mask_model, experiment.cache_directory, job.device).complete_masks(frames)
        store.add(frames, masks)
        return store

    def log_model(
        self, job: FoldJob, initialized: InitializedModel, size: tuple[int, int], notes: Sequence[str] = ()
    ) -> None:
        """Log the training size, and how many parameters are new."""
        counts = {name: parameter.numel() for name, parameter in initialized.model.named_parameters()}
        new_count = sum(count for name, count in counts.items() if name in initialized.new_tensor_names)
        data = f"{len(job.training_frames)} frames at {size[0]}x{size[1]}"
        weights = f"{new_count / 1e6:.1f}M of {sum(counts.values()) / 1e6:.1f}M parameters are new"
        logger.info(" ".join([f"{job.label}: {data}, from {self.recipe.init} ({weights}).", *notes]))

    def estimate_seconds(self, job: FoldJob) -> float:
        module = self.build_training_module(job, job.training_frames[: self.recipe.batch_size], verbose=False)
        return Trainer(module, self.recipe, job).estimate_seconds(len(job.training_frames))

    def fit(self, job: FoldJob) -> FitResult:
        return self.train_module(job, self.build_training_module(job, job.training_frames, verbose=True))

    def train_module(self, job: FoldJob, module: DetectionTrainingModule) -> FitResult:
        """Train `module`, and record the job's training frames in its model's config."""
        history = Trainer(module, self.recipe, job).train()
        module.model.config.lineage = self._collect_fingerprints(job).to_json()
        return FitResult(history, partial(self.save_model, module.model, module.processor, job))

    def save_model(self, model: Any, processor: Any, job: FoldJob, directory: Path) -> None:
        """Write the checkpoint of `job` to `directory`."""
        save_checkpoint(directory, model, processor)


class GspLearner(TransformersLearner):
    """GSP-DAB-DETR, with a config that is derived from each fold's training frames."""

    def __init__(self, experiment: Experiment, recipe: DetectorRecipe) -> None:
        super().__init__(experiment, recipe)
        require_pseudo_mask_model(recipe, experiment.dataset.frames)
        resolve_architecture(recipe, self.init_checkpoint)  # Rejects invalid overrides before anything is written.
        self._configs: dict[FoldJob, ResolvedConfig] = {}

    def get_config(self, job: FoldJob) -> ResolvedConfig:
        """Return the config of `job`, which is resolved on first use."""
        if job not in self._configs:
            self._configs[job] = resolve_config(self.experiment, self.recipe, self.init_checkpoint, job)
        return self._configs[job]

    def prepare_fold(self, job: FoldJob) -> FoldSetup:
        config = self.get_config(job)
        return FoldSetup(
            start=get_public_name(self.recipe.init),
            size=config.size,
            looks=config.describe_passes(),
            prior=config.prior,
            is_held_out=self.verify_held_out(job),
        )

    def _validate_input_size(self, model: Any, size: tuple[int, int]) -> None:
        """Fail before training if the backbone accepts only one input size."""
        try:
            with torch.no_grad():
                model.eval()(torch.zeros(1, 3, *size, device=model.device))
        except (RuntimeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise OptionError(
                f"--init {self.recipe.init} cannot process frames of {size[0]}x{size[1]} ({summarize_error(error)}). "
                "For a backbone with a fixed input size, pass that as --size."
            ) from None

    def build_training_module(self, job: FoldJob, frames: Sequence[Frame], verbose: bool) -> GspTrainingModule:
        config = self.get_config(job)
        torch.manual_seed(job.seed)
        initialized = initialize_gsp(self.init_checkpoint, config.fields)
        model = initialized.model.to(job.device, memory_format=torch.channels_last)
        size = compute_processor_size(config.size, config.roi)
        self._validate_input_size(model, size)
        if verbose:
            self.log_model(job, initialized, config.size, config.notes)
        normalization = self.init_checkpoint.read_normalization()
        processor = build_processor(size, max_detections=model.config.most_detections, **normalization)
        store = self.load_frames(job, frames, size)
        data = TrainingData(frames, store, config.size, config.roi, len(self.experiment.dataset.frames))
        return GspTrainingModule(model, processor, data, self.recipe, self.experiment.cache_directory)

    def save_model(self, model: Any, processor: Any, job: FoldJob, directory: Path) -> None:
        save_calibrated_checkpoint(directory, model, processor, job.training_frames)

    def predict(self, job: FoldJob, checkpoint: Path) -> Iterable[Findings]:
        """Predict the validation frames without score shifts, which are fitted to these predictions."""
        predictor = DetectionPredictor([checkpoint], RuntimeConfig(job.device), NO_SCORE_SHIFTS)
        return predictor.iterate_predictions([frame.image for frame in job.validation_frames], threshold=0)
