"""Resampling a sheared scan onto an orthogonal grid."""

from pathlib import Path

import numpy as np
import pytest
from nibabel.affines import apply_affine

from scripts.io.grid import orthogonalize_scan


def sample_sinusoid(affine, shape):
    x, y, _ = np.moveaxis(apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)), -1, 0)
    return 500 * np.sin(x / 2) * np.cos(y / 2)


@pytest.mark.parametrize("shear", [(0, 0, 0.3), (0, 0.17, -0.26), (0.1, 0, 0.3)])
def test_orthogonalization_preserves_values_at_patient_positions(shear):
    affine = np.eye(4)
    affine[0, 1], affine[0, 2], affine[1, 2] = shear
    sheared_hu = sample_sinusoid(affine, (40, 40, 9)).round().astype(np.int16)
    hu, orthogonal_affine, _ = orthogonalize_scan(sheared_hu, affine, Path())
    assert np.abs(hu - sample_sinusoid(orthogonal_affine, hu.shape))[14:-14, 14:-14].max() < 3
