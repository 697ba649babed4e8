"""Tiny random models, and small generated datasets."""

import json
import string
from dataclasses import replace

import numpy as np
import torch
import transformers as tf
from PIL import Image

from configuration_gsp import GSPConfig
from modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.structures.findings import MODEL_SOURCE, Findings

PRIOR = {"prior_means": [[0.4, -0.3], [-1, 0]], "prior_stds": [[0.5, 0.3], [0.2, 0.8]], "prior_pairs": [[2, 0], [2, 1]]}
LAYERS = {"encoder_layers": 2, "decoder_layers": 3, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VOCABULARY = "the is in top bottom left right center visible it and a photo of ligament triangle vessel"
SMALL_HEAD = ("model.hidden_size=32", "model.decoder_ffn_dim=32")


def build_resnet_config():
    return tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])


def build_dab_fields(**fields):
    sizes = {
        "backbone_config": build_resnet_config(),
        "hidden_size": 32,
        "num_queries": 12,
        "num_labels": 3,
        "dropout": 0.0,
    }
    return sizes | LAYERS | {"backbone_config": build_resnet_config(), "auxiliary_loss": True} | fields


def perturb_weights(model, seed=0):
    """Fresh models have zeroed heads and clustered anchors, which would hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for value in [*model.parameters(), *(value for name, value in model.named_buffers() if "running_mean" in name)]:
            value += 0.15 * torch.randn(value.shape, generator=generator)
    return model.eval()


def build_gsp(**fields):
    torch.manual_seed(0)
    return perturb_weights(GSPDabDetrForObjectDetection(GSPConfig(**build_dab_fields(**PRIOR | fields))))


def build_batch(counts=(2, 0, 3), seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = [
        {
            "class_labels": torch.randint(3, (n,), generator=generator),
            "boxes": 0.2 + 0.4 * torch.rand(n, 4, generator=generator),
        }
        for n in counts
    ]
    return torch.randn(len(counts), 3, 48, 64, generator=generator), labels


def build_tokenizer():
    words = VOCABULARY.split()
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[MASK]", "[CLS]", "[SEP]", "-", ".", *words, *letters])
    return tf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def save_models(directory):
    """Save a tiny random model for each kind of pretrained checkpoint."""
    torch.manual_seed(0)
    tokenizer = build_tokenizer()
    text = TOWER | {"vocab_size": len(tokenizer), "pad_token_id": 0}
    vision = TOWER | {"image_size": 48, "patch_size": 8}
    clip_text = text | {"bos_token_id": 3, "eos_token_id": 4}
    timm = tf.TimmBackboneConfig(backbone="test_resnet", out_indices=[2])
    dab_config = tf.DabDetrConfig(**build_dab_fields(num_labels=5, dropout=0.1))
    detr_config = tf.DetrConfig(backbone_config=timm, d_model=32, num_queries=12, **LAYERS)
    models = {
        "dino": (tf.Dinov2Model(tf.Dinov2Config(**vision)), tf.BitImageProcessor()),
        "bert": (tf.BertModel(tf.BertConfig(**text)), tokenizer),
        "clip": (
            tf.CLIPModel(tf.CLIPConfig(text_config=clip_text, vision_config=vision, projection_dim=16)),
            tokenizer,
            tf.CLIPImageProcessor(),
        ),
        "dab": (perturb_weights(tf.DabDetrForObjectDetection(dab_config)),),
        "detr": (
            perturb_weights(tf.DetrForObjectDetection(detr_config)),
            tf.DetrImageProcessor(),
        ),
    }
    for name, parts in models.items():
        for part in parts:
            part.save_pretrained(directory / name)
    return {name: str(directory / name) for name in models}


def write_image(path, size=(64, 48), seed=None):
    """Write a noise image that depends on `path`, or on `seed`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(list(str(path.parts[-3:]).encode()) if seed is None else seed)
    Image.fromarray(random.integers(0, 255, (size[1], size[0], 3), np.uint8)).save(path)
    return path


def write_coco(directory, images, categories=None, name="annotations.json"):
    """`images` maps file names to (video, [(category id, xywh), ...])."""
    categories = categories or {1: "liver", 2: "duct"}
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": key, "name": value} for key, value in categories.items()],
    }
    for image_id, (file, (video, boxes)) in enumerate(images.items(), 1):
        if not (directory / file).exists():
            write_image(directory / file)
        content["images"].append({"id": image_id, "file_name": file, "width": 64, "height": 48, "video_id": video})
        for category, box in boxes:
            entry = {"id": len(content["annotations"]) + 1, "image_id": image_id, "category_id": category, "bbox": box}
            content["annotations"].append(entry)
    (directory / name).write_text(json.dumps(content))
    return directory / name


def build_findings(boxes=(), labels=(), scores=(), masks=(), class_count=3):
    names = [f"c{index}" for index in range(class_count)]
    boxes = np.array(boxes, float).reshape(-1, 4)
    findings = Findings(names, boxes, np.array(labels, np.int64), np.array(scores, float), list(masks))
    return replace(findings, source=MODEL_SOURCE) if len(scores) else findings


def build_frame(frame_id, video, boxes=(), labels=(), class_count=3, **fields):
    ground_truth = build_findings(boxes, labels, class_count=class_count)
    presence = np.zeros(class_count, np.int8)
    presence[ground_truth.labels] = 1
    return Frame(frame_id, f"f{frame_id}.png", None, 200, 100, ground_truth, presence, video=str(video), **fields)


def read_json(path):
    return json.loads(path.read_text())


def build_dataset(frames):
    count = len(frames[0].presence)
    return AnnotatedDataset(frames, [f"c{index}" for index in range(count)], list(range(1, count + 1)))


def contains_scores(scores, expected):
    """Return whether every score of `expected` is in `scores`, which may have more.

    Dice is skipped: formats 1 and 2 stored it without thresholds.
    """
    if isinstance(expected, dict):
        return all(contains_scores(scores[key], value) for key, value in expected.items() if "dice" not in key)
    return scores == expected


def write_yolo_architecture(directory):
    """Write a YOLO of three convolutions. Ultralytics needs tens of seconds to build and profile a published one."""
    backbone = [[-1, 1, "Conv", [8, 3, 2]] for _ in range(3)]
    path = directory / "yolo-tiny.yaml"
    path.write_text(json.dumps({"nc": 80, "backbone": backbone, "head": [[[2], 1, "Detect", ["nc"]]]}))
    return str(path)
