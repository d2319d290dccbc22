"""The sparse routines match the dense SciPy and scikit-image routines of the ATM'22 code, including in ties."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.measure import euler_number
from skimage.morphology import skeletonize

from scripts.metrics.atm import TIE_BREAK_OFFSET, parse_tree
from scripts.utils.components import encode_mask, extract_largest_component
from scripts.utils.skeletonization import skeletonize_lee, skeletonize_preserving_tubes
from scripts.utils.sparse_voxels import decode_voxels

FULL_CONNECTIVITY = np.ones((3, 3, 3))


@pytest.fixture(params=range(12))
def random_mask(request):
    """A thresholded random field, which has many components, loops and equidistant voxels."""
    rng = np.random.default_rng(request.param)
    field = ndimage.gaussian_filter(rng.normal(size=rng.integers(12, 28, 3)), rng.uniform(0.3, 2))
    return field > np.quantile(field, rng.uniform(0.15, 0.75))


def test_largest_component_matches_scipy(random_mask):
    labels = ndimage.label(random_mask)[0]
    expected = ndimage.binary_fill_holes(labels == np.bincount(labels[random_mask]).argmax())
    np.testing.assert_array_equal(
        decode_voxels(extract_largest_component(encode_mask(np.asfortranarray(random_mask)))), np.argwhere(expected)
    )


def test_lee_skeleton_matches_scikit_image(random_mask):
    np.testing.assert_array_equal(skeletonize_lee(np.argwhere(random_mask)), np.argwhere(skeletonize(random_mask)))


def test_tube_preserving_skeleton_preserves_topology(random_mask):
    skeleton = np.zeros_like(random_mask)
    skeleton[tuple(skeletonize_preserving_tubes(np.argwhere(random_mask)).T)] = True
    assert ndimage.label(skeleton, FULL_CONNECTIVITY)[1] == ndimage.label(random_mask, FULL_CONNECTIVITY)[1]
    assert euler_number(skeleton, 3) == euler_number(random_mask, 3) and skeleton.sum() < random_mask.sum()


def test_nearest_voxel_ties_match_scipy_distance_transform(random_mask):
    seeds = np.argwhere(skeleton := skeletonize(random_mask))
    expected = ndimage.distance_transform_edt(~skeleton, return_distances=False, return_indices=True)[:, random_mask].T
    np.testing.assert_array_equal(seeds[KDTree(seeds).query(np.argwhere(random_mask) - TIE_BREAK_OFFSET)[1]], expected)


def test_every_atm_branch_has_skeleton_voxels(random_mask):
    assert np.bincount(
        parse_tree(extract_largest_component(encode_mask(random_mask)), random_mask.shape).branch_ids
    ).all()
