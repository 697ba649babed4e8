"""The checkpoint that a detector's weights are initialized from: its location, config and license."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from transformers.models.auto import modeling_auto

from spatialcontext.errors import CheckpointError
from spatialcontext.files import read_json
from spatialcontext.models.gsp.configuration_gsp import GSPConfig
from spatialcontext.models.gsp.gsp_backbone import get_size_divisor
from spatialcontext.pretrained import fetch_checkpoint, read_license
from spatialcontext.tasks.detection.recipes import DAB_DETR, DETR

ConfigFields = dict[str, Any]  # Keyword arguments of a transformers config.
DETECTOR_MODEL_TYPES = ("detr", "dab-detr", GSPConfig.model_type)
_DAB_DETR_HINT = f"Download it and pass its directory as --init, or start from DETR with --init {DETR}."


def _expand_backbone_name(config: ConfigFields) -> ConfigFields:
    """Replace a transformers 4 backbone name by a `backbone_config`, which transformers would look up on the Hub."""
    name = config.get("backbone")
    if isinstance(name, str) and not config.get("backbone_config") and config.get("use_timm_backbone", True):
        config["backbone_config"] = {
            "model_type": "timm_backbone",
            "backbone": name,
            "out_indices": (config.get("backbone_kwargs") or {}).get("out_indices", [1, 2, 3, 4]),
            "output_stride": 16 if config.get("dilation") else None,
        }
    replaced_keys = ("backbone", "backbone_kwargs", "use_timm_backbone", "use_pretrained_backbone")
    return {key: value for key, value in config.items() if key not in replaced_keys}


@dataclass(frozen=True)
class InitCheckpoint:
    """A local checkpoint with the content of its `config.json`, or with the backbone config of timm weights."""

    name: str
    path: Path
    config: ConfigFields

    @classmethod
    def fetch(cls, name: str, timm_architecture: str | None = None) -> Self:
        """Locate `name`: a Hub id, a directory, or a file with a timm state dict."""
        path = Path(name)
        if not path.is_file():
            path = fetch_checkpoint(name, _DAB_DETR_HINT) if name == DAB_DETR else fetch_checkpoint(name)
            if not (path / "config.json").is_file():
                raise CheckpointError(f"{path} has no config.json. In a run directory, name fold-K or final.")
            config = read_json(path / "config.json")
            if "architecture" not in config:
                return cls(name, path, _expand_backbone_name(config))
        from spatialcontext.tasks.detection.timm_checkpoint import read_timm_config

        return cls(name, path, read_timm_config(path, timm_architecture))

    @property
    def model_type(self) -> str:
        return self.config.get("model_type", "")

    @property
    def size_divisor(self) -> int:
        """The number of pixels that the input's height and width must be multiples of."""
        return get_size_divisor(self.config.get("backbone_config") or self.config)

    @property
    def is_published(self) -> bool:
        """Whether it is a bare backbone or one of the papers' checkpoints, which trained on no user's annotations."""
        is_detector = bool(re.search("ObjectDetection|Segmentation", str(self.config.get("architectures"))))
        is_detector |= self.model_type in DETECTOR_MODEL_TYPES or "num_queries" in self.config
        return self.name in (DAB_DETR, DETR) or not is_detector

    def read_license(self) -> str | None:
        """Return the license that binds derived models, from the model card or the config, if either states one."""
        if self.model_type == GSPConfig.model_type:
            return self.config.get("init_license")
        return read_license(self.path) or self.config.get("pretrained_cfg", {}).get("license")

    @property
    def segmentation_kind(self) -> Literal["semantic", "universal"] | None:
        """The transformers auto class that segments with this model type. None if it can detect objects instead."""
        if self.model_type in modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES:
            return None
        if self.model_type in modeling_auto.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING_NAMES:
            return "universal"
        return "semantic" if self.model_type in modeling_auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES else None

    @property
    def auto_class(self) -> Any:
        """The transformers auto class that loads this model type as a baseline."""
        return {
            None: modeling_auto.AutoModelForObjectDetection,
            "semantic": modeling_auto.AutoModelForSemanticSegmentation,
            "universal": modeling_auto.AutoModelForUniversalSegmentation,
        }[self.segmentation_kind]

    def read_normalization(self) -> dict[str, list[float]]:
        """Return the `image_mean` and `image_std` of a timm, GSP or segmentation checkpoint. Others use ImageNet's."""
        if "mean" in (metadata := self.config.get("pretrained_cfg", {})):
            return {"image_mean": list(metadata["mean"]), "image_std": list(metadata["std"])}
        processor_path = self.path / "preprocessor_config.json"
        if (self.model_type == GSPConfig.model_type or self.segmentation_kind) and processor_path.is_file():
            processor_config = read_json(processor_path)
            return {key: processor_config[key] for key in ("image_mean", "image_std") if key in processor_config}
        return {}
