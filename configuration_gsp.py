"""The public name of the detector's configuration."""

from spatialcontext.models.gsp.configuration_gsp import GSPConfig

__all__ = ["GSPConfig"]
