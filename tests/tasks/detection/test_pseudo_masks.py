"""SAM masks for data that has only boxes."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers as tf

from spatialcontext import train_detector
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import CheckpointError
from spatialcontext.structures import masks
from spatialcontext.tasks.detection.pseudo_masks import PseudoMaskGenerator


@pytest.fixture(scope="module")
def sam(tmp_path_factory):
    """Its masks are positive everywhere, so each one fills its box."""
    directory = tmp_path_factory.mktemp("sam")
    stages = {"embed_dim_per_stage": [4, 8, 16, 32], "blocks_per_stage": [1, 1, 1, 1], "global_attention_blocks": []}
    backbone = tf.Sam2HieraDetConfig(hidden_size=4, **stages)
    vision = {"backbone_config": backbone, "backbone_channel_list": [32, 16, 8, 4], "fpn_hidden_size": 32}
    decoder = {"hidden_size": 32, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 8}
    model = tf.Sam2Model(
        tf.Sam2Config(vision_config=vision, prompt_encoder_config={"hidden_size": 32}, mask_decoder_config=decoder)
    )
    with torch.no_grad():
        model.mask_decoder.upscale_conv2.bias.fill_(5)
        for head in model.mask_decoder.output_hypernetworks_mlps:
            head.proj_out.bias.fill_(5)
    model.save_pretrained(directory)
    tf.Sam2Processor(tf.Sam2ImageProcessor()).save_pretrained(directory)
    return str(directory)


@pytest.fixture
def box_dataset(tmp_path):
    rows = ["file,video,class,x,y,w,h"]
    for video in range(2):
        tiny.write_image(tmp_path / "data" / f"{video}.png", (256, 192))
        rows += [f"{video}.png,{video},liver,4,6,30,20", f"{video}.png,{video},duct,40,30,8,8"]
    (tmp_path / "data" / "boxes.csv").write_text("\n".join(rows))
    return tmp_path / "data"


@pytest.mark.slow
def test_pseudo_masks_are_cached(tmp_path, sam, box_dataset):
    frames = load_annotated_dataset(box_dataset).frames[:1]
    large, small = PseudoMaskGenerator(sam, tmp_path, torch.device("cpu")).complete_masks(frames)[frames[0]]
    assert masks.get_box(large) == (4, 6, 34, 26)
    assert small is None
    assert frames[0].ground_truth.outlines == [None, None]
    repeated = PseudoMaskGenerator(sam, tmp_path, torch.device("cpu"))
    assert repeated.complete_masks(frames)[frames[0]] == [large, None]
    assert "_sam" not in vars(repeated)


def test_annotated_masks_are_kept(tmp_path, sam, box_dataset):
    frames = load_annotated_dataset(box_dataset).frames[:1]
    frames[0].ground_truth.outlines[0] = masks.encode(np.eye(192, 256))
    assert PseudoMaskGenerator(sam, tmp_path, torch.device("cpu")).complete_masks(frames) == {}


@pytest.mark.slow
def test_pseudo_masks_are_not_scored(tmp_path, sam, box_dataset, detector_options):
    overrides = (*tiny.SMALL_HEAD, f"outliner={json.dumps(sam)}")
    metrics = train_detector(box_dataset, tmp_path / "run", fold=0, **detector_options | {"overrides": overrides})
    assert len(list((tmp_path / "run" / "cache" / "outlines").glob("*.json"))) == 1
    assert "dice" not in metrics
    assert "map_50" in metrics


@pytest.mark.parametrize("override", [(), ('outliner="missing/directory/sam"',)])
def test_unavailable_outliner_is_refused(tmp_path, box_dataset, detector_options, monkeypatch, override):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(CheckpointError, match="outliner=null"):
        train_detector(box_dataset, tmp_path / "run", **detector_options | {"overrides": (*tiny.SMALL_HEAD, *override)})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_null_outliner_trains(tmp_path, box_dataset, detector_options):
    overrides = (*tiny.SMALL_HEAD, "outliner=null")
    train_detector(box_dataset, tmp_path / "run", fold=0, **detector_options | {"overrides": overrides})
    assert tiny.read_json(tmp_path / "run" / "settings.json")["recipe"]["outliner"] is None
