"""transformers enables Hub kernels on load by default, and downloads them when a model on CUDA changes mode."""

import pytest
import tiny
import transformers as tf

from spatialcontext.models.classifier.configuration_spatialcontext import SpatialContextConfig
from spatialcontext.models.classifier.modeling_spatialcontext import SpatialContextModel
from spatialcontext.pretrained import load_checkpoint
from spatialcontext.tasks.detection.init_checkpoint import InitCheckpoint
from spatialcontext.tasks.detection.initialization import initialize_baseline

# HF_HUB_OFFLINE is set, so a kernel download raises.
TRAIN_ON_CUDA = """
import sys, transformers
from transformers.integrations import hub_kernels
hub_kernels.get_device_type = lambda *_: "cuda"
model = transformers.AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
print(model.train().eval().use_kernels)
"""


@pytest.fixture
def classifier_checkpoint(tmp_path):
    encoders = {"vision_config": tf.CLIPVisionConfig(**tiny.TOWER), "text_config": tf.BertConfig(**tiny.TOWER)}
    SpatialContextModel(SpatialContextConfig(**encoders)).save_pretrained(tmp_path / "classifier")
    return tmp_path / "classifier"


@pytest.mark.slow
def test_classifier_trains_offline_on_cuda_without_package(python, classifier_checkpoint):
    assert python(TRAIN_ON_CUDA, classifier_checkpoint).strip() == "False"


def test_classifier_accepts_explicit_use_kernels(classifier_checkpoint):
    assert SpatialContextModel.from_pretrained(classifier_checkpoint, use_kernels=True).use_kernels


def test_baseline_checkpoint_loads_without_hub_kernels(models):
    assert not load_checkpoint(tf.AutoModelForObjectDetection, models["detr"]).use_kernels


@pytest.mark.slow
def test_detector_trains_offline_on_cuda_without_package(tmp_path, python):
    backbone_config = tf.Dinov2Config(**tiny.TOWER, image_size=48, patch_size=8, out_indices=[2])
    tiny.build_gsp(backbone_config=backbone_config).save_pretrained(tmp_path / "detector")
    assert python(TRAIN_ON_CUDA, tmp_path / "detector").strip() == "False"


def test_baseline_trains_without_hub_kernels(models):
    assert not initialize_baseline(InitCheckpoint.fetch(models["detr"]), {}).model.use_kernels
