"""Checking an airway mask against the CT, so that tissue never passes for open lumen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from ..errors import InputError
from ..io.gap_comments import BridgedGap
from ..io.masks import Mask
from ..io.oriented_scan import OrientedScan
from ..utils.coordinates import round_for_output, voxels_to_lps
from .closures import bridge_closures, find_necks
from .metal import find_metal_artifact
from .sampled_mask import SampledMask
from .tissue import MAX_LUMEN_FRACTION, find_tissue

MAX_TISSUE_FRACTION = 0.5  # of the mask's volume
SAME_GAP_MM = 2.0  # two paths cross the same gap if they are this close at both ends of their overlap


@dataclass(frozen=True, eq=False)
class PatencyResult:
    """The output of `check_patency`."""

    mask: Mask  # without `tissue_voxels`; the input object if there are none
    tissue_voxels: np.ndarray  # (k, 3) in C order; removing them leaves every branch connected
    gaps: list[BridgedGap]  # the given gaps, extended to the whole closure, and then the closures that they lacked
    cautions: list[tuple[str, str]]  # (kind, message)
    keys: np.ndarray  # of the input mask's voxels


def check_patency(
    mask: Mask, scan: OrientedScan, gaps: Sequence[BridgedGap], previous: PatencyResult | None = None
) -> PatencyResult:
    """Find the tissue that a mask covers, and the closures that it crosses.

    Args:
        mask: an airway mask from any source.
        scan: the CT on the same grid, in any axis order.
        gaps: the gaps that the mask is known to bridge.
        previous: an earlier result for this scan. It is returned if it is for the same voxels, and has these `gaps`.

    Raises:
        InputError: if the mask is empty, or most of it lies in tissue.
    """
    lumen = SampledMask(mask, scan)
    if previous and previous.gaps == gaps and np.array_equal(previous.keys, lumen.keys):
        return previous
    if (tissue_fraction := np.mean(lumen.fractions > MAX_LUMEN_FRACTION)) > MAX_TISSUE_FRACTION:
        raise InputError(
            f"{tissue_fraction:.0%} of the mask lies in soft tissue: "
            "it is not an airway mask, or it belongs to another scan"
        )
    is_removed, bridges = bridge_closures(lumen, find_tissue(lumen, find_necks(lumen)))
    known_gaps, new_gaps, tissue_voxels = list(gaps), [], lumen.voxels[is_removed]
    for path in bridges:
        points = voxels_to_lps(lumen.voxels[path], mask.affine)
        if (index := _find_same_gap(known_gaps, points)) is None:
            new_gaps.append(_describe_gap(points))
        else:
            known_gaps[index] = _extend_gap(known_gaps[index], points)
    if len(tissue_voxels):
        mask = Mask(mask.voxels.copy(order="K"), mask.affine)
        mask.voxels[tuple(tissue_voxels.T)] = False
    return PatencyResult(mask, tissue_voxels, known_gaps + new_gaps, find_metal_artifact(lumen), lumen.keys)


def _find_same_gap(gaps: Sequence[BridgedGap], points: np.ndarray) -> int | None:
    """Return the index of the gap that overlaps the path through the (k, 3) `points`, or None."""
    offsets_mm = []
    for gap in gaps:
        distances_mm = cdist(gap["points"], points)
        offsets_mm.append(max(min(distances_mm[end].min(), distances_mm[:, end].min()) for end in (0, -1)))
    return int(np.argmin(offsets_mm)) if min(offsets_mm, default=np.inf) <= SAME_GAP_MM else None


def _extend_gap(gap: BridgedGap, points: np.ndarray) -> BridgedGap:
    """Return `gap` with the overlapping path through `points` in place of the part that they share."""
    gap_points = np.array(gap["points"])
    start, stop = cdist(points[[0, -1]], gap_points).argmin(1)
    if start > stop:
        start, stop, points = stop, start, points[::-1]
    return gap | _describe_gap(np.vstack([gap_points[:start], points, gap_points[stop + 1 :]]))


def _describe_gap(points: np.ndarray) -> BridgedGap:
    points = np.array(round_for_output(points))
    length_mm = np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
    return BridgedGap(length_mm=round_for_output(length_mm), threshold=0.0, points=points.tolist())
