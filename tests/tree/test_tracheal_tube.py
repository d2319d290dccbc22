"""Tracing of a trachea that the wall of a tracheal tube divides into channels."""

import numpy as np
import pytest

from benchmarks.tube_phantoms import count_edges_outside, create_central_airways, fill_region
from scripts.tree import Tracer
from scripts.tree.extraction.skeleton import Skeleton
from scripts.tree.extraction.trachea import prune_trachea
from scripts.utils.coordinates import lps_to_voxels

PHANTOM = create_central_airways()
BORE_RADIUS_MM, TUBE_RADIUS_MM = 3.5, 5.2


def create_intubated_mask(kind, offset_mm=(0, 0), tip_mm=30, spacing_mm=(1, 1, 1)):
    """Return a mask and its gaps. A `cuffed` tube closes the upper trachea, and a `capped` one has a bridged bore."""
    top, carina = PHANTOM.endpoints[PHANTOM.parents.index(None)]
    mask = PHANTOM.rasterize(spacing_mm)

    def compute_axis(z):
        return [np.interp(z, (carina[2], top[2]), (carina[i], top[i])) + offset_mm[i] for i in (0, 1)]

    def is_wall(x, y, z):
        axis_x, axis_y = compute_axis(z)
        distance_mm = np.hypot(x - axis_x, y - axis_y)
        is_plastic = (distance_mm < TUBE_RADIUS_MM) | ((kind == "cuffed") & (z > 70) & (np.abs(x) < 15))
        return is_plastic & (z > tip_mm) & ((distance_mm > BORE_RADIUS_MM) | ((kind == "capped") & (z < tip_mm + 3)))

    mask = fill_region(mask, False, is_wall)
    if kind != "capped":
        return mask, []
    points = np.array([(*compute_axis(tip_mm), z) for z in np.arange(tip_mm - 1, tip_mm + 5, 0.5)])
    mask.voxels[tuple(np.rint(lps_to_voxels(points, mask.affine)).astype(int).T)] = True
    return mask, [{"points": points}]


@pytest.mark.parametrize(("kind", "offset_mm"), [("open", (0, 2)), ("cuffed", (1, -2)), ("capped", (2, -2))])
def test_intubated_trachea_is_one_open_branch(kind, offset_mm):
    mask, gaps = create_intubated_mask(kind, offset_mm)
    result = Tracer().trace(mask, gaps)
    trachea = result.tree.branches[0]
    assert len(result.tree.branches) == len(PHANTOM.parents) and count_edges_outside(result.tree, mask) == 0
    assert trachea.length_mm == pytest.approx(np.linalg.norm(np.diff(PHANTOM.endpoints[0], axis=0)), rel=0.1)
    assert not trachea.bridged.any() and trachea.widths_mm.min() < 2 * BORE_RADIUS_MM + 0.5
    assert kind == "capped" or any("tracheal tube" in note for note in result.notes)


@pytest.mark.parametrize("origin_index", [100, 103])  # the carina, and 3 mm into a main bronchus
@pytest.mark.parametrize(("end_mm", "is_kept"), [((8, 0, 50), False), ((40, 0, 20), True), ((0, 9, -5), True)])
def test_branch_at_carina_is_removed_only_if_it_rises_within_the_trachea(origin_index, end_mm, is_kept):
    """If a tube reaches the carina, the space around it is a blind channel that originates there."""
    points, parents = [np.array([0.0, 0, 100])], [0]
    for parent, end, count in [
        (0, (0, 0, 0), 100),
        (100, (120, 0, -160), 200),
        (100, (-120, 0, -160), 200),
        (origin_index, end_mm, 20),
    ]:
        parents += [parent, *range(len(points), len(points) + count - 1)]
        points += list(np.linspace(points[parent], end, count + 1)[1:])
    skeleton = Skeleton(np.array(points), np.full(len(points), 7.0), np.array(parents), np.zeros(len(points), bool))
    assert len(prune_trachea(skeleton, 50).parents) == 501 + 20 * is_kept
