"""Reduction of the trachea's skeleton to one path, where pouches or the wall of a tracheal tube divide its lumen."""

import numpy as np
from scipy.spatial import KDTree

from ...utils.vectors import normalize_vectors
from .skeleton import Skeleton

MAIN_BRANCH_FRACTION = 0.15  # minimum fraction of the total length on each side of the main junction
MIN_TOP_RADIUS_FRACTION = 0.4  # the trachea starts at its first node with this fraction of its path's typical radius
MIN_CALIBER_FRACTION = 0.85  # the trachea's radius is at least this fraction of the largest one on its path
MAX_CHANNEL_DISTANCE_MM = 25.0  # between two channels of one trachea
# The remaining constants are in radii of the trachea.
MIN_BRONCHUS_RADII = 2.0  # a side branch that stays this close to the axis is part of the trachea
MIN_HIGH_BRONCHUS_RADII = 5.0  # a side branch that extends farther is a bronchus at any height
MIN_CHANNEL_RISE_RADII = 2.0  # a side branch that rises less is no channel, and two tops this close are level
MIN_CHANNEL_RADII = 0.15  # a side branch with a smaller mean radius is a fragment
MIN_DIVIDED_LUMEN_RADII = 0.35  # the top is a fragment if all its channels together equal a thinner tube


class _TracheaPath:
    """The path from the root of a skeleton to its main junction.

    Attributes:
        nodes: (T,) the nodes of the path, from the root; none if there is no main junction.
        heights_mm: (N,) path length from the root to the main junction, minus that to each node.
        is_main: (N,) whether a node's subtree has `MAIN_BRANCH_FRACTION` of the length outside channels.
    """

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        subtree_mm = skeleton.sum_subtrees(skeleton.edge_lengths_mm * _leads_away_from_trunk(skeleton))
        from_root_mm = skeleton.accumulate_from_root(skeleton.edge_lengths_mm)
        self.is_main = subtree_mm >= MAIN_BRANCH_FRACTION * subtree_mm[0]
        is_main_junction = np.bincount(skeleton.parents[1:], self.is_main[1:], len(from_root_mm)) > 1
        self.heights_mm = min(from_root_mm[is_main_junction], default=-np.inf) - from_root_mm
        self.nodes = np.flatnonzero(self.is_main & (self.heights_mm >= 0))

    def measure_geometry(self) -> tuple[int, float, np.ndarray, np.ndarray]:
        """Return the top node, the trachea's radius, and each node's (N,) elevation and distance from the axis, in mm.

        The elevation is 0 at the top node. The distance is a lower bound, because a path in a channel is off the axis.
        """
        points, radii_mm = self.skeleton.points, self.skeleton.radii_mm[self.nodes]
        path_radius_mm = np.quantile(radii_mm, 0.75)
        radius_mm = max(path_radius_mm, MIN_CALIBER_FRACTION * radii_mm.max())
        top_node = self._find_top_node(path_radius_mm, radius_mm)
        superior_direction = normalize_vectors(points[top_node] - points[self.nodes[-1]])
        elevations_mm = (points - points[top_node]) @ superior_direction
        # The trachea may continue in a curve above `top_node`, so the distance is reduced by half of `above_top_mm`.
        above_top_mm = elevations_mm.clip(0)
        from_path_mm, indices = KDTree(points[self.nodes]).query(points - above_top_mm[:, None] * superior_direction)
        off_axis_mm = (radius_mm - radii_mm[indices]).clip(0)
        return top_node, radius_mm, elevations_mm, from_path_mm - off_axis_mm - above_top_mm / 2

    def _find_top_node(self, path_radius_mm: float, radius_mm: float) -> int:
        """Return the first node that is not in a thin fragment. A long part that holds enough lumen is a channel."""
        skeleton, radii_mm = self.skeleton, self.skeleton.radii_mm[self.nodes]
        node = self.nodes[np.argmax(radii_mm >= MIN_TOP_RADIUS_FRACTION * path_radius_mm)]
        if (length_mm := self.heights_mm[0] - self.heights_mm[node]) > MIN_CHANNEL_RISE_RADII * radius_mm:
            volumes = skeleton.sum_subtrees(skeleton.radii_mm**2 * skeleton.edge_lengths_mm)
            channel_radius_mm = np.sqrt((volumes[0] - volumes[node]) / length_mm)
            if channel_radius_mm > MIN_DIVIDED_LUMEN_RADII * radius_mm:
                return self.nodes[np.argmax(radii_mm >= MIN_TOP_RADIUS_FRACTION * channel_radius_mm)]
        return node


def _leads_away_from_trunk(skeleton: Skeleton) -> np.ndarray:
    """Return whether each node leads to the farthest node from the root, or away from the path to it.

    The space around a tube does neither, and it thins to a mesh that can be longer than both lungs' branches.
    """
    points = skeleton.points
    is_farthest = np.arange(len(points)) == np.linalg.norm(points - points[0], axis=1).argmax()
    is_trunk = skeleton.sum_subtrees(is_farthest) > 0
    distances_mm = KDTree(points[is_trunk]).query(points, distance_upper_bound=MAX_CHANNEL_DISTANCE_MM)[0]
    return skeleton.sum_subtrees(is_farthest | np.isinf(distances_mm)) > 0


def reroot_in_open_channel(skeleton: Skeleton) -> Skeleton:
    """Move the root to the top of another channel of the trachea, if that is the way in.

    A tracheal tube divides the lumen into its bore and the space around it. An open channel is the way in if it
    reaches higher than the root's, as the bore does above a cuff, or as high while the root's channel is bridged.
    """
    trachea = _TracheaPath(skeleton)
    if not len(trachea.nodes):
        return skeleton
    top_node, radius_mm, elevations_mm, from_axis_mm = trachea.measure_geometry()
    nodes = np.arange(len(elevations_mm))
    is_path = np.isin(nodes, trachea.nodes)
    origins = skeleton.accumulate_from_root(nodes * is_path, np.maximum)  # each node's last ancestor on the path
    is_excluded = ~is_path & (skeleton.bridged | (from_axis_mm > MIN_BRONCHUS_RADII * radius_mm))
    last_bridged_node = max(nodes[is_path & skeleton.bridged & (nodes > top_node)], default=0)
    rises_mm, min_rise_mm = elevations_mm - elevations_mm[origins], MIN_CHANNEL_RISE_RADII * radius_mm
    # As in the search for the root, each rise is weighted by the cubed radius.
    scores = skeleton.accumulate_from_root((elevations_mm - elevations_mm[skeleton.parents]) * skeleton.radii_mm**3)
    is_candidate = (
        ~skeleton.accumulate_from_root(is_excluded, np.logical_or)
        & (origins > last_bridged_node)
        & (rises_mm > min_rise_mm)
        & (elevations_mm > (-min_rise_mm if last_bridged_node else min_rise_mm))
        & (scores - scores[origins] > rises_mm * (MIN_CHANNEL_RADII * radius_mm) ** 3)
    )
    return (
        skeleton.reroot_at(int(nodes[is_candidate][scores[is_candidate].argmax()])) if is_candidate.any() else skeleton
    )


def prune_trachea(skeleton: Skeleton, max_bronchus_height_mm: float) -> Skeleton:
    """Remove laryngeal pouches, channels beside the root's, and thin fragments at the top of the trachea.

    A side branch of the trachea is kept as a bronchus if it extends `MIN_BRONCHUS_RADII` from the axis, or
    `MIN_HIGH_BRONCHUS_RADII` if it originates more than `max_bronchus_height_mm` above the main junction.
    """
    trachea = _TracheaPath(skeleton)
    if not len(trachea.nodes):
        return skeleton
    top_node, radius_mm, elevations_mm, from_axis_mm = trachea.measure_geometry()
    is_high = trachea.heights_mm > max_bronchus_height_mm
    is_path = np.isin(np.arange(len(is_high)), trachea.nodes)
    is_origin = is_path[skeleton.parents] & ~is_path
    required_radii = np.where(is_high, MIN_HIGH_BRONCHUS_RADII, MIN_BRONCHUS_RADII)
    required_radii = skeleton.accumulate_from_root(required_radii * is_origin, np.maximum)
    is_bronchus = skeleton.sum_subtrees(from_axis_mm > required_radii * radius_mm) > 0
    # If a tube ends at the carina, the channel around it originates at or just beyond the main junction, and rises.
    is_at_junction = (trachea.is_main & (trachea.heights_mm >= -radius_mm))[skeleton.parents]
    rises_mm = elevations_mm - elevations_mm[trachea.nodes[-1]]
    is_rising = skeleton.sum_subtrees(rises_mm > MIN_CHANNEL_RISE_RADII * radius_mm) > 0
    is_side_branch = (np.isin(skeleton.parents, trachea.nodes[:-1]) | (is_at_junction & is_rising)) & ~trachea.is_main
    return skeleton.remove_subtrees(is_side_branch & ~is_bronchus, top_node)
