"""The vision-language baselines of the SpatialContext paper: zero-shot, and BiomedCoOp (Koleilat et al., CVPR 2025).

BiomedCoOp is single-label, and this is a multi-label form of it. Cross-entropy and distillation use a sigmoid for each
class, and image embeddings are centered on the training mean, so that the mean training frame has a logit of 0.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from spatialcontext.data.dataset import Frame
from spatialcontext.errors import CheckpointError
from spatialcontext.models.classifier.modeling_spatialcontext import compute_conditional_loss
from spatialcontext.tasks.presence.context import compute_positive_weights, select_frames_with_primary
from spatialcontext.tasks.presence.features import FeatureExtractor
from spatialcontext.tasks.presence.learner import FrozenEncoderLearner
from spatialcontext.tasks.presence.prompts import build_prompt_ensemble
from spatialcontext.tasks.presence.recipes import PresenceRecipe
from spatialcontext.training.cross_validation import FitResult
from spatialcontext.training.experiment import Experiment, FoldJob
from spatialcontext.training.loop import Batch, Trainer

INITIAL_CONTEXT = "a photo of a"
MAX_PROMPT_Z_SCORE = 1.5  # A prompt whose score deviates more is excluded from the teacher.
# BiomedCoOp's loss weights for its endoscopy dataset.
CONSISTENCY_WEIGHT = 0.75
DISTILLATION_WEIGHT = 0.75


class _ClipLearner(FrozenEncoderLearner):
    """A baseline that needs contrastively aligned image and text encoders."""

    def __init__(self, experiment: Experiment, recipe: PresenceRecipe) -> None:
        super().__init__(experiment, recipe)
        if not self.features.model.config.aligned:
            raise CheckpointError(
                f"{recipe.name} compares image and text embeddings, so --image-encoder must be a CLIP checkpoint, "
                "not a plain pair of encoders."
            )

    def get_validation_embeddings(self, training_frames: list[Frame], validation_frames: list[Frame]) -> Tensor:
        """Return the (frame_count, embedding_size) embeddings of `validation_frames`, which may be empty."""
        return self.features.get_image_embeddings(training_frames + validation_frames)[len(training_frames) :]


class ZeroShotLearner(_ClipLearner):
    """Scores each class by a softmax over a positive and a negative prompt."""

    def __init__(self, experiment: Experiment, recipe: PresenceRecipe) -> None:
        super().__init__(experiment, recipe.replace_fields(name="zero-shot", epochs=0))

    def fit(self, job: FoldJob) -> FitResult:
        images = self.get_validation_embeddings(*self.encode_fold(job))
        names = [name.replace("_", " ") for name in self.classes]
        positives = self.features.encode_prompts([f"A laparoscopic image showing the {name}" for name in names])
        negatives = self.features.encode_prompts([f"A laparoscopic image without the {name}" for name in names])
        logits = self.features.model.logit_scale.exp().cpu() * images @ (positives - negatives).T
        return FitResult(predictions=self.build_predictions(job, logits.double().sigmoid().numpy()))


class PromptLearner(nn.Module):
    """CoOp's context vectors, which replace the token embeddings before each class name. Only they are trained."""

    def __init__(self, features: FeatureExtractor) -> None:
        super().__init__()
        self.features = features
        prompts = [f"{INITIAL_CONTEXT} {name.replace('_', ' ')}." for name in features.classes]
        self.tokens = features.tokenize_prompts(prompts)
        # The token embedding. Saved training state has `words` as a key.
        self.words = features.model.text_model.get_input_embeddings()
        context_length = len(features.processor.tokenizer(INITIAL_CONTEXT, add_special_tokens=False)["input_ids"])
        context_ids = self.tokens["input_ids"][0, 1 : 1 + context_length]
        self.context = nn.Parameter(self.words.weight[context_ids].clone())

    def _insert_context(self, module: nn.Module, inputs: tuple[Tensor, ...], embeddings: Tensor) -> Tensor:
        context = self.context.expand(len(embeddings), -1, -1)
        return torch.cat((embeddings[:, :1], context, embeddings[:, 1 + len(self.context) :]), 1)

    def forward(self) -> Tensor:
        """Return the (class_count, embedding_size) text embeddings."""
        # CLIP's text encoder takes no `inputs_embeds`, so a hook inserts the context.
        with self.words.register_forward_hook(self._insert_context):
            return self.features.model.encode_text(**self.tokens)


def select_inlier_prompts(scores: Tensor) -> Tensor:
    """Return a (prompt_count,) mask of the `scores` that are not outliers. Equal scores are all inliers."""
    return (scores - scores.mean()).abs() <= MAX_PROMPT_Z_SCORE * scores.std(correction=0) + 1e-6


class CoOpTrainingModule:
    """BiomedCoOp's loss: cross-entropy, consistency with the mean of a prompt ensemble, and distillation from it."""

    is_data_parallel = False

    def __init__(self, features: FeatureExtractor, frames: Sequence[Frame], device: torch.device) -> None:
        features.model.to(device)
        self.model = PromptLearner(features)
        self.logit_scale = features.model.logit_scale.exp()
        self.frame_names: Sequence[str] = [frame.name for frame in frames]
        self.image_embeddings = features.get_image_embeddings(frames).to(device)
        self.mean_embedding = self.image_embeddings.mean(0)
        ensembles = [features.encode_prompts(build_prompt_ensemble(name)) for name in features.classes]
        self.ensemble_embeddings = torch.stack(ensembles, 1).to(device)  # (prompt_count, class_count, embedding_size)
        self.labels = torch.from_numpy(np.stack([frame.presence for frame in frames])).to(device)
        self.primaries = torch.tensor([frame.primary for frame in frames], device=device)
        self.positive_weights = torch.from_numpy(compute_positive_weights(frames)).float().to(device)

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [self.model.context]}]

    def compute_logits(self, images: Tensor, texts: Tensor) -> Tensor:
        """Return the (frame_count, class_count) logits of image embeddings against each class's text embedding."""
        return self.logit_scale * (images - self.mean_embedding) @ texts.T

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        indices = batch.indices
        images = self.image_embeddings[indices]
        texts = model()
        logits = self.compute_logits(images, texts)
        is_inlier = select_inlier_prompts((self.ensemble_embeddings @ images.T).amax(1).mean(1))
        teacher_texts = functional.normalize(self.ensemble_embeddings[is_inlier].mean(0), dim=-1)
        teacher_logits = self.compute_logits(images, teacher_texts)
        targets = teacher_logits.sigmoid()
        cross_entropy = functional.binary_cross_entropy_with_logits
        distillation_loss = cross_entropy(logits, targets) - cross_entropy(teacher_logits, targets)
        consistency_loss = functional.mse_loss(texts, functional.normalize(self.ensemble_embeddings.mean(0), dim=-1))
        loss = compute_conditional_loss(logits, self.labels[indices], self.primaries[indices], self.positive_weights)
        return loss + CONSISTENCY_WEIGHT * consistency_loss + DISTILLATION_WEIGHT * distillation_loss


class CoOpLearner(_ClipLearner):
    """Uses BiomedCoOp's optimizer and learning rate, on all training frames (not few-shot) and without augmentation."""

    def __init__(self, experiment: Experiment, recipe: PresenceRecipe) -> None:
        recipe = recipe.replace_fields(
            name="BiomedCoOp", optimizer="sgd", learning_rate=0.0025, weight_decay=5e-4, warmup=0.01
        )
        super().__init__(experiment, recipe)

    def estimate_seconds(self, job: FoldJob) -> float:
        frames = select_frames_with_primary(job.training_frames)[: self.recipe.batch_size]
        self.features.encode_frames(frames, job.device)
        module = CoOpTrainingModule(self.features, frames, job.device)
        return Trainer(module, self.recipe, job).estimate_seconds(len(job.training_frames))

    def fit(self, job: FoldJob) -> FitResult:
        training_frames, validation_frames = self.encode_fold(job)
        module = CoOpTrainingModule(self.features, training_frames, job.device)
        history = Trainer(module, self.recipe, job).train()
        images = self.get_validation_embeddings(training_frames, validation_frames).to(job.device)
        with torch.no_grad():
            scores = module.compute_logits(images, module.model()).cpu().double().sigmoid().numpy()
        return FitResult(history, predictions=self.build_predictions(job, scores))
