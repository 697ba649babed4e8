"""The benchmark's inputs: synthetic frames, a clip, and models with random weights."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as tf
from PIL import Image
from torch import Tensor

from configuration_gsp import GSPConfig
from modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext import load_predictor, make_phantom
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.phantom import generate_phantom_frames
from spatialcontext.hardware import select_device
from spatialcontext.inference.openvino_runtime import IS_SUPPORTED
from spatialcontext.models.classifier.modeling_spatialcontext import FusionHead
from spatialcontext.models.classifier.processing_spatialcontext import SpatialContextProcessor
from spatialcontext.models.gsp.gsp_boxes import compute_cell_centers
from spatialcontext.pretrained import save_checkpoint
from spatialcontext.tasks.detection.calibration import save_calibrated_checkpoint
from spatialcontext.tasks.detection.geometry import (
    TWO_PASS_PIXEL_FRACTION,
    Roi,
    compute_input_size,
    compute_processor_size,
)
from spatialcontext.tasks.detection.init_checkpoint import InitCheckpoint
from spatialcontext.tasks.detection.initialization import build_processor, initialize_gsp
from spatialcontext.tasks.detection.model_config import MASK_BOX_WEIGHT, MASK_SCORE_WEIGHT
from spatialcontext.tasks.detection.recipes import PAPER, DetectorRecipe
from spatialcontext.tasks.detection.yolo import import_yolo
from spatialcontext.tasks.presence.encoders import convert_open_clip
from spatialcontext.tasks.presence.recipes import POOLED
from spatialcontext.video.encoding import VideoWriter

DEVICE = select_device()
FRAME_SIZE = (480, 854)  # Height and width.
YOLO_INPUT_SIZE = (384, 640)  # What its default width of 640 makes of a 16:9 frame. An export would pad to a square.
CLASS_COUNT = 5
DAB_FIELDS = {"num_labels": CLASS_COUNT, "dropout": 0.0, "auxiliary_loss": True}
PRIOR_FIELDS = {"prior_means": [[0.3, 0.1 * index] for index in range(4)], "prior_stds": [[0.2, 0.2]] * 4}
ROI = Roi(0.55, [0, 1, 2, 3])
# Normalized cxcywh. Their ellipses cover 1% to 3% of the frame, like small anatomy, and 18%, like a gallbladder.
TYPICAL_BOXES = torch.tensor(
    [
        [0.6, 0.4, 0.15, 0.25],
        [0.6, 0.6, 0.1, 0.15],
        [0.5, 0.7, 0.1, 0.2],
        [0.4, 0.7, 0.12, 0.25],
        [0.4, 0.35, 0.4, 0.57],
    ]
)
BACKBONE_HIDDEN_SIZES = {"facebook/dinov2-small": 384, "facebook/dinov2-base": 768}
CLIP_FRAME_COUNT = 100
CLIP_FRAME_RATE = 25


class LoadedDetector(NamedTuple):
    predictor: Any
    max_score_error: float  # The largest difference of its ten best scores from those in float32.


def _enable_residual_branches(model: Any) -> Any:
    """Undo timm's zero initialization of residual branches, which would hide rounding errors and zero gradients."""
    for name, buffer in model.named_buffers():
        if name.endswith("bn3.weight"):
            buffer.fill_(0.2)
    return model


def _substitute_typical_masks(module: Any, inputs: Any, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replace the masks by the ellipses in `TYPICAL_BOXES`. Random weights predict noise over the whole frame."""
    mask_logits = outputs["pred_masks"]
    boxes = TYPICAL_BOXES.to(mask_logits.device)
    centers = compute_cell_centers((mask_logits.shape[2], mask_logits.shape[3]), mask_logits.device)
    distances = ((centers - boxes[:, None, :2]) / boxes[:, None, 2:]).square().sum(2)
    ellipses = (4 - 16 * distances).clamp(min=-4).view_as(mask_logits[0])
    return outputs | {
        "pred_masks": ellipses.expand_as(mask_logits),
        "pred_boxes": boxes.expand_as(outputs["pred_boxes"]),
    }


def build_paper_model(**fields: Any) -> Any:
    """Return the `paper` recipe's detector. `fields` override its config."""
    return _enable_residual_branches(GSPDabDetrForObjectDetection(GSPConfig(**DAB_FIELDS | PRIOR_FIELDS | fields)))


def build_dab_detr() -> Any:
    """Return transformers' DAB-DETR, of the same size."""
    return _enable_residual_branches(tf.DabDetrForObjectDetection(tf.DabDetrConfig(**DAB_FIELDS)))


class Fixtures:
    """A phantom `dataset` and one `frame`, with builders that write their files under `directory`."""

    def __init__(self, directory: Path) -> None:
        torch.manual_seed(0)
        self.directory = directory
        self.yolo_models: dict[str, list[Any]] = {}
        self.frame = generate_phantom_frames(1, FRAME_SIZE[::-1])[0]
        annotations = make_phantom(directory / "phantom", videos=4, frames=8, size=FRAME_SIZE[::-1])
        self.dataset = load_annotated_dataset(annotations)
        # Surgical frames are usually JPEG, which decodes faster than the phantom's PNG.
        for frame in self.dataset.frames:
            path = Path(str(frame.image)).with_suffix(".jpg")
            Image.open(str(frame.image)).save(path, quality=92)
            frame.image = path
            frame.presence = np.pad(frame.presence, (0, CLASS_COUNT - len(frame.presence)))

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))

    def _build_mask_model(self, recipe: DetectorRecipe, **fields: Any) -> tuple[Any, tuple[int, int]]:
        """Return the model that `recipe` builds for four small structures beside a large one, and its input size."""
        backbone = self.directory / Path(recipe.init).name
        if not backbone.exists():
            hidden_size = BACKBONE_HIDDEN_SIZES[recipe.init]
            config = tf.Dinov2Config(hidden_size=hidden_size, num_attention_heads=hidden_size // 64, image_size=518)
            tf.Dinov2Model(config).save_pretrained(backbone)
        roi = ROI if recipe.close_up else None
        pass_size = compute_input_size(
            self.dataset.frames, recipe.pixels[0] * (TWO_PASS_PIXEL_FRACTION if roi else 1), 14
        )
        data_fields: dict[str, Any] = {
            "proposals_per_class": 5,
            "prior_pairs": [[label, CLASS_COUNT - 1] for label in ROI.classes],
            "lone_classes": list(range(CLASS_COUNT)),
            "max_instances": [1] * CLASS_COUNT,
            "mask_box_weights": [MASK_BOX_WEIGHT] * CLASS_COUNT,
            "mask_score_weights": [MASK_SCORE_WEIGHT] * CLASS_COUNT,
        }
        if roi:
            data_fields |= {"look_size": list(pass_size), "close_up": roi.scale, "close_up_classes": roi.classes}
        config_fields = DAB_FIELDS | PRIOR_FIELDS | recipe.architecture | data_fields | fields
        initialized = initialize_gsp(InitCheckpoint.fetch(str(backbone)), config_fields)
        return initialized.model, compute_processor_size(pass_size, roi)

    def load_detector(self, recipe: DetectorRecipe, **fields: Any) -> LoadedDetector:
        """Save the detector of `recipe` as training does, and load it as users do. `fields` override its config."""
        if recipe is PAPER:
            model, input_size = build_paper_model(**fields), FRAME_SIZE
        else:
            model, input_size = self._build_mask_model(recipe, **fields)
        checkpoint = self.create_directory()
        save_calibrated_checkpoint(checkpoint, model, build_processor(input_size), self.dataset.frames[:4])
        predictor: Any = load_predictor(checkpoint, screen=False)
        float32_predictor: Any = load_predictor(checkpoint, exact=True, screen=False)
        scores = predictor(self.frame, 0).scores[:10]
        float32_scores = float32_predictor(self.frame, 0).scores[:10]
        # A few detections in a frame, as from a trained model. With masks, there is one of each class.
        predictor.thresholds[:] = scores[CLASS_COUNT - 1] / (2 if predictor.config.outlines else 1)
        if predictor.config.outlines:
            predictor.backends[0].module.register_forward_hook(_substitute_typical_masks)
        return LoadedDetector(predictor, float(np.abs(scores - float32_scores).max()))

    def load_yolo(self, size: str) -> list[Any]:
        """Return YOLO26-seg of `size`, followed on a CPU by its own OpenVINO export for frames of `FRAME_SIZE`."""
        if size not in self.yolo_models:
            yolo = import_yolo()
            models = self.yolo_models[size] = [yolo(f"yolo26{size}-seg.yaml")]
            if DEVICE.type == "cpu" and IS_SUPPORTED:
                with contextlib.chdir(self.directory):
                    exported = Path(yolo(f"yolo26{size}-seg.yaml").export(format="openvino", imgsz=YOLO_INPUT_SIZE))
                    models.append(yolo(exported.absolute(), task="segment"))
        return self.yolo_models[size]

    def write_clip(self) -> Path:
        """Write a slow 720p pan over a finely textured scene, since texture dominates decoding and encoding time."""
        scene = np.asarray(Image.fromarray(self.frame).resize((1280 + 2 * CLIP_FRAME_COUNT, 720 + CLIP_FRAME_COUNT)))
        path = self.directory / "clip.mp4"
        writer = VideoWriter(path, scene[:720, :1280], CLIP_FRAME_RATE)
        for index in range(CLIP_FRAME_COUNT):
            writer.write(scene[index : index + 720, 2 * index : 2 * index + 1280].copy(), index / CLIP_FRAME_RATE)
        writer.close()
        return path

    def build_biomedclip(self) -> Any:
        """Return an open_clip model with BiomedCLIP's architecture."""
        import open_clip

        tf.BertConfig().save_pretrained(self.directory / "bert")
        vision = {"timm_model_name": "vit_base_patch16_224", "timm_pool": "", "timm_proj": "linear", "image_size": 224}
        text = {
            "hf_model_name": str(self.directory / "bert"),
            "hf_model_pretrained": False,
            "hf_proj_type": "mlp",
            "hf_pooler_type": "cls_last_hidden_state_pooler",
        }
        return open_clip.model.CustomTextCLIP(512, vision, text).eval()

    def save_classifier(self, biomedclip: Any) -> Path:
        """Save a classifier of the `pooled` recipe on the encoders of `biomedclip`, and return its directory."""
        classes = ["liver", "spleen", "colon"]
        model = convert_open_clip(biomedclip.state_dict())
        model.config.update({"id2label": dict(enumerate(classes)), "patch_hidden": POOLED.patch_hidden})
        model.head = FusionHead(model.config)
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "is", "in", "top", "-", "right", *classes]
        tokenizer = tf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
        image_processor = tf.CLIPImageProcessor(size={"height": 224, "width": 224}, do_center_crop=False)
        checkpoint = self.create_directory()
        save_checkpoint(checkpoint, model, SpatialContextProcessor(image_processor, tokenizer, classes))
        return checkpoint
