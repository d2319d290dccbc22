"""Geodesic distances, cross-sections and labels of sparse masks, against general graph and image algorithms."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

from scripts.segmentation.body_scale import label_enclosed_regions
from scripts.segmentation.sections import Sections
from scripts.utils.geodesics import GeodesicSearch
from scripts.utils.sparse_voxels import coarsen_keys, encode_voxels


@pytest.mark.parametrize("seed", range(12))
def test_geodesic_search_agrees_with_dijkstra(seed):
    rng = np.random.default_rng(seed)
    voxels = np.argwhere(rng.random((9, 8, 10)) < rng.choice([0.08, 0.2, 0.7])) - 4
    spacing, sources = rng.uniform(0.4, 2.5, 3), rng.choice(len(voxels), 3, replace=False)
    lengths = cdist(voxels * spacing, voxels * spacing) * (cdist(voxels, voxels, "chebyshev") == 1)
    expected = dijkstra(lengths, indices=sources, min_only=True)

    search = GeodesicSearch(encode_voxels(voxels), spacing, sources)

    assert np.allclose(search.distances, expected)
    predecessors = search.find_predecessors(np.arange(len(voxels)))
    has_predecessor = (expected > 0) & np.isfinite(expected)
    assert np.array_equal(predecessors >= 0, has_predecessor)
    rows = np.flatnonzero(has_predecessor)
    assert np.allclose(expected[predecessors[rows]] + lengths[predecessors[rows], rows], expected[rows])


@pytest.mark.parametrize("seed", range(4))
def test_subtree_sizes_and_heights_follow_from_parents(seed):
    rng = np.random.default_rng(seed)
    sections = Sections(np.argwhere(rng.random((25, 25, 25)) < 0.11), rng.uniform(0.5, 2, 3), np.zeros((1, 3)))
    is_marked = rng.random(len(sections.parents)) < 0.1
    sizes, heights, follows_mark = np.zeros((3, len(is_marked)), int)
    for section in range(len(sizes)):
        ancestor, step_count = section, 1
        while ancestor >= 0:
            sizes[ancestor] += 1
            heights[ancestor] = max(heights[ancestor], step_count)
            follows_mark[section] |= is_marked[ancestor]
            ancestor, step_count = sections.parents[ancestor], step_count + 1

    assert heights.max() > 5
    assert np.array_equal(sections.subtree_sizes, sizes) and np.array_equal(sections.heights, heights)
    assert np.array_equal(sections.mark_descendants(is_marked), follows_mark)


@pytest.mark.parametrize("cell_size", [1, 2, 4, 8])
def test_coarsened_keys_round_negative_indices_down(cell_size):
    voxels = np.random.default_rng(0).integers(-3000, 3000, (200, 3))
    assert np.array_equal(coarsen_keys(encode_voxels(voxels), cell_size), encode_voxels(voxels // cell_size))


@pytest.mark.parametrize("slice_count", [1, 2, 7])
def test_enclosed_regions_have_distinct_labels_across_slices(slice_count):
    mask = np.random.default_rng(slice_count).random((20, 17, slice_count)) < 0.4
    expected, label_count = np.zeros(mask.shape, int), 0
    for index in range(slice_count):
        labels, count = ndimage.label(mask[..., index])
        is_enclosed = ~np.isin(labels, [0, *labels[[0, -1]].flat, *labels[:, [0, -1]].flat])
        expected[..., index], label_count = (labels + label_count) * is_enclosed, label_count + count
    assert np.array_equal(label_enclosed_regions(mask), expected)
