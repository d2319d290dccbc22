"""Tree extraction is equivariant to a rotation of the mask's affine."""

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.naming import rotate_affine
from benchmarks.naming_trees import rasterize_tree, transform_tree
from benchmarks.naming_variants import simulate_variant
from scripts.tree import Tracer


def test_rotating_the_affine_only_rotates_the_tree():
    mask = rasterize_tree(simulate_variant("typical", 0, 0), 1.2)
    rotation = Rotation.from_rotvec([6, -6, 5], degrees=True).as_matrix()
    actual_tree, expected_tree = Tracer()(rotate_affine(mask, rotation)), transform_tree(Tracer()(mask), rotation)
    for actual, expected in zip(actual_tree.branches, expected_tree.branches, strict=True):
        np.testing.assert_allclose(actual.points, expected.points, atol=1e-6)
        np.testing.assert_allclose(actual.diameters_mm, expected.diameters_mm, atol=1e-6)
