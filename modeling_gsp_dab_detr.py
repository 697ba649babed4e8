"""The public names of the detector."""

from spatialcontext.models.gsp.image_processing_gsp import GSPImageProcessor
from spatialcontext.models.gsp.modeling_gsp_dab_detr import GSPDabDetrForObjectDetection, GSPOutput

__all__ = ["GSPDabDetrForObjectDetection", "GSPImageProcessor", "GSPOutput"]
