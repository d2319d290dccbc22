"""`Tracer` on thin tubes with flat or round ends."""

import numpy as np
import pytest

from benchmarks.tube_phantoms import TubePhantom, compute_errors, count_edges_outside, fill_region
from scripts.tree import Tracer
from scripts.utils.vectors import normalize_vectors


def create_symmetric_phantom(generations=3):
    """Return a symmetric tree in which each bifurcation's plane is perpendicular to the previous one."""
    branches, angle = [(None, np.array([0, 0, -40.0]), 5.0)], np.radians(40)
    frames = [(np.array([0, 0, -1.0]), np.array([1.0, 0, 0]), 0)]
    for parent, (direction, normal, generation) in enumerate(frames):
        for sign in (-1, 1) if generation < generations else ():
            child_direction = np.cos(angle) * direction + sign * np.sin(angle) * normal
            branches.append(
                (parent, branches[parent][1] + 26 * 0.7**generation * child_direction, 0.7 * branches[parent][2])
            )
            frames.append((child_direction, np.cross(direction, normal), generation + 1))
    return TubePhantom.from_branches((0, 0, 0), *branches)


def remove_end_cap(mask, end, direction, radius_mm):
    """Return the mask without the hemisphere beyond `end`, which leaves a flat end."""

    def is_in_cap(*coordinates):
        offsets = [coordinate - origin for coordinate, origin in zip(coordinates, end, strict=True)]
        is_distal = sum(offset * component for offset, component in zip(offsets, direction, strict=True)) > 0
        return is_distal & (sum(offset**2 for offset in offsets) <= radius_mm**2 + 1e-6)

    return fill_region(mask, False, is_in_cap)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    ("spacing_mm", "rotation_deg"), [((0.8, 0.8, 0.8), (0, 0, 0)), ((0.7, 0.7, 1.25), (12, -20, 15))]
)
def test_thin_branch_ends_at_flat_end_or_cap_center(spacing_mm, rotation_deg, is_flat):
    phantom = create_symmetric_phantom().rotate(rotation_deg)
    mask = phantom.rasterize(spacing_mm)
    for terminal_index in set(range(len(phantom.parents))) - set(phantom.parents) if is_flat else ():
        start, end = phantom.endpoints[terminal_index]
        mask = remove_end_cap(mask, end, normalize_vectors(end - start), phantom.radii_mm[terminal_index, 1])
    tree = Tracer()(mask)
    length_errors, diameter_errors_mm = compute_errors(phantom, tree)
    assert np.abs(length_errors).max() <= 0.05
    assert np.abs(diameter_errors_mm).max() <= 0.3
    assert count_edges_outside(tree, mask) == 0


def test_voxelization_causes_no_false_narrowing_in_uniform_tube():
    phantom = TubePhantom.from_branches((0, 0, 60), (None, (0, 0, 0), 7), (0, (-25, 6, -30), 2), (0, (30, -8, -22), 2))
    for branch in Tracer()(phantom.rasterize((1.25, 1.25, 1.25))).branches[1:]:
        assert branch.diameters_mm[branch.narrowest_index] == pytest.approx(4, abs=0.3)
