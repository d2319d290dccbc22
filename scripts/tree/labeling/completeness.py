"""Estimates of how much of a lung is in the tree, from the other lung's tree and from the CT.

Without them, what remains of a lung is matched as if it were the whole, and its segments take the names of the missing
lobes.
"""

import numpy as np

from .atlas import LEFT, RIGHT
from .carina import Carina
from .features import BranchFeatures

MIN_LUNG_COMPLETENESS = 0.35  # about one lobe
LUNG_LENGTH_FRACTIONS = {RIGHT: 0.565, LEFT: 0.435}  # of the centerline length of both lungs
# Heights are fractions of a lung's volume. A tree is confined to the apex if its terminal branches exceed both limits.
MIN_APICAL_MEDIAN_HEIGHT, MIN_APICAL_LOWEST_HEIGHT = 0.65, 0.45


def estimate_lung_completeness(features: BranchFeatures, carina: Carina) -> dict[int, float]:
    """Return each lung's completeness by side. The lung that is longer for its side is complete."""
    lengths_mm = {
        side: (features.subtree_lengths_mm[carina.root_ids[side]].sum() - features.lengths_mm[main_id])
        / LUNG_LENGTH_FRACTIONS[side]
        for side, main_id in carina.main_ids.items()
    }
    max_length_mm = max(*lengths_mm.values(), 1e-3)
    return {side: max(length_mm / max_length_mm, MIN_LUNG_COMPLETENESS) for side, length_mm in lengths_mm.items()}


def is_confined_to_apex(features: BranchFeatures, carina: Carina, side: int, lung_points: np.ndarray) -> bool:
    """Return whether one side of the tree lies in the apex of its lung, while the aerated base has no airway.

    `lung_points` are (M, 3) uniform samples of both lungs. After a resection the remaining lobes fill the base, so this
    is true only if the bronchi to the base are occluded or missing from the mask.
    """
    lateral_axis, _, superior_axis = carina.compute_lung_axes(side)
    carina_point = features.start_points[carina.main_ids[side]]
    lung_heights_mm = np.sort(lung_points[(lung_points - carina_point) @ lateral_axis > 0] @ superior_axis)
    branch_ids = [branch.id for root_id in carina.root_ids[side] for branch in features.tree.beyond(root_id)]
    terminal_points = features.end_points[branch_ids][features.is_terminal[branch_ids]]
    heights = np.searchsorted(lung_heights_mm, terminal_points @ superior_axis) / max(len(lung_heights_mm), 1)
    return bool(np.median(heights) > MIN_APICAL_MEDIAN_HEIGHT and heights.min() > MIN_APICAL_LOWEST_HEIGHT)
