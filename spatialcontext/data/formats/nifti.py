"""Read the NIfTI masks of single frames, as ITK-SNAP, 3D Slicer and nnU-Net write them."""

import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from spatialcontext.errors import DataError, LimitError
from spatialcontext.limits import MAX_PIXELS
from spatialcontext.structures.boxes import Array

NIFTI_SUFFIXES = (".nii", ".nii.gz")


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(NIFTI_SUFFIXES)


def get_stem(path: Path) -> str:
    """Return the name of `path` without its suffix, which is `.nii.gz` for a compressed NIfTI file."""
    return Path(path.stem).stem if path.name.lower().endswith(".nii.gz") else path.stem


def load_nifti(path: Path) -> Array:
    """Return the (height, width) values of the only slice.

    ITK stores an image's columns on the first axis and its rows on the second, whatever the affine is.
    """
    import nibabel
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    try:
        volume: Any = nibabel.load(path)
        shape = [size for size in volume.shape if size != 1]
        if len(shape) != 2:
            raise DataError(
                f"The NIfTI mask has the shape {volume.shape}. Save one slice for each frame, under the frame's name."
            )
        if math.prod(shape) > MAX_PIXELS:
            raise LimitError(f"The mask has more than {MAX_PIXELS:,} pixels, which is the limit.")
        values = np.asarray(volume.dataobj)
    except (ImageFileError, HeaderDataError, OSError, EOFError, zlib.error) as error:
        raise DataError(f"The NIfTI file cannot be decoded ({error}). Export it again.") from None
    if values.dtype.kind not in "iuf":
        raise DataError("The NIfTI mask has colors or complex values. Save it as a label map of class ids.")
    return values.reshape(shape).T
