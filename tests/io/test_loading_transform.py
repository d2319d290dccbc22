"""`scripts.transforms.loading`: reorientation to RAS."""

from itertools import permutations, product

import numpy as np
import pytest
from nibabel.affines import apply_affine

from scripts.io.oriented_scan import orient_scan
from scripts.io.scan import Scan


@pytest.mark.parametrize("signs", list(product((1, -1), repeat=3)))
@pytest.mark.parametrize("slice_count", [4, 5])
@pytest.mark.parametrize("axis_order", list(permutations(range(3))))
def test_reorientation_preserves_voxel_positions(signs, slice_count, axis_order):
    stored_hu = np.arange(6 * slice_count, dtype=np.int16).reshape(2, 3, slice_count)
    affine = np.diag([*np.multiply(signs, (1, 2, 3)), 1.0])[[*axis_order, 3]]
    scan = orient_scan(Scan(stored_hu.copy("F"), affine))
    voxels = np.rint(apply_affine(np.linalg.solve(scan.affine, affine), np.argwhere(stored_hu >= 0))).astype(int)
    assert (np.diag(scan.affine) > 0).all()
    assert np.array_equal(scan.hu[tuple(voxels.T)], stored_hu.ravel())
    assert scan.native_grid.shape == stored_hu.shape and np.array_equal(scan.native_grid.affine, affine)
