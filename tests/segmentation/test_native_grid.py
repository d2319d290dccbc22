"""Resampling the tree to the scan's stored grid."""

from itertools import permutations

import nibabel as nib
import numpy as np
import pytest
from bundle import count_components
from phantom import draw_capsule
from scipy.spatial import KDTree

from scripts.segmentation.native_grid import find_cavities, resample_tree


def test_enclosed_cavity_is_filled_and_wall_polyp_is_not():
    expected = draw_capsule((20, 20, 130), (20, 20, 20), 10, (50, 40, 120))
    expected[8:22, 20, 50] = expected[20:23, 18:23, 48:53] = False  # the polyp's stalk and head
    mask = expected.copy()
    mask[18:20, 21, 90:93] = False
    assert find_cavities(np.argwhere(mask)).tolist() == np.argwhere(expected & ~mask).tolist()


@pytest.mark.parametrize("seed", range(24))
def test_random_tree_is_face_connected_on_random_grid(seed):
    rng = np.random.default_rng(seed)
    probability, nodes = np.zeros((60, 60, 60), np.float32), [np.full(3, 30.0)]
    for _ in range(12):
        start, end = nodes[rng.integers(len(nodes))], rng.uniform(3, 56, 3)
        probability[draw_capsule(start, end, rng.uniform(0.9, 2.5), probability.shape)] = 0.8
        nodes.append(end)
    scale = 0.7 / rng.choice([0.35, 0.6, 0.7, 1.25, 3, 5], 3)
    axis_order, is_flipped = list(permutations(range(3)))[seed % 6], rng.random(3) < 0.5
    shape = np.rint(59 * scale).astype(int) + 1
    matrix = np.zeros((3, 3))
    matrix[range(3), axis_order] = np.where(is_flipped, -scale, scale)
    transform = nib.affines.from_matvec(matrix, is_flipped * (shape - 1))

    voxels = resample_tree(np.argwhere(probability), probability, transform, shape, 0.5)

    mask = np.zeros(shape, bool)
    mask[tuple(voxels.T)] = True
    assert count_components(mask) == 1
    # Every output voxel is within one voxel, of the coarser grid, of the input tree.
    tree_points, tolerance = nib.affines.apply_affine(transform, np.argwhere(probability)), np.maximum(scale, 1)
    assert KDTree(tree_points / tolerance).query(voxels / tolerance, p=np.inf)[0].max() <= 1.001
    # Every voxel whose eight interpolation neighbors are foreground is in the output.
    centers = ((np.argwhere(np.ones(shape)) - transform[:3, 3]) @ np.linalg.inv(matrix).T).clip(0, 59)
    neighbor_values = [
        probability[tuple(np.where(is_upper, np.ceil(centers), np.floor(centers)).astype(int).T)]
        for is_upper in np.ndindex(2, 2, 2)
    ]
    assert mask.ravel()[np.min(neighbor_values, 0) > 0].all()


def test_component_is_connected_along_its_bridge_not_to_closer_branch():
    probability = np.zeros((30, 12, 3), np.float32)
    probability[1, 2:9, 1] = probability[1:8, 2, 1] = probability[12:25, 2, 1] = probability[1:25, 8, 1] = 1
    probability[24, 4:9, 1], probability[24, 3, 1] = 1, 0.3  # another branch ends one voxel from the component
    bridge_voxels = np.array([(x, 2, 1) for x in range(7, 13)])
    tree_voxels = np.vstack([np.argwhere(probability > 0.5), bridge_voxels])
    transform = nib.affines.from_matvec(np.eye(3), (0, 0.2, 0))
    voxels = resample_tree(tree_voxels, probability, transform, np.array(probability.shape), 0.5, bridge_voxels)
    assert [24, 3, 1] not in voxels.tolist()
    assert {x for x, y, _ in voxels.tolist() if y in (2, 3)} >= set(range(7, 13))
