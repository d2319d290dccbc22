"""The affine and spacing of a MONAI `MetaTensor`."""

import numpy as np
import torch


def get_affine(volume: torch.Tensor) -> np.ndarray:
    """Return the (4, 4) voxel-to-RAS affine of a `MetaTensor`, or of a batch of one."""
    return np.asarray(volume.meta["affine"], dtype=np.float64).reshape(4, 4)  # type: ignore[attr-defined]


def get_spacing(volume: torch.Tensor) -> np.ndarray:
    """Return the (3,) voxel spacing in millimeters of a `MetaTensor`, or of a batch of one."""
    return np.linalg.norm(get_affine(volume)[:3, :3], axis=0)
