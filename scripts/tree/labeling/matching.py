"""Matching of the branches of a lung or a lobe to the bronchi of its atlas region."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product, repeat

import numpy as np
from scipy.spatial.transform import Rotation

from ...utils.vectors import normalize_vectors
from .assignment import AssignmentScores, LabelAssignmentSolver, Marginals, convert_odds_to_scores, find_regroupings
from .atlas import AtlasBronchus, AtlasRegion, Direction
from .carina import Carina
from .features import BranchFeatures

# The 123 integer points in a ball of radius 3. Multiplied by a step in degrees, they are the poses' rotation vectors.
POSE_GRID = np.array([point for point in product(range(-3, 4), repeat=3) if np.linalg.norm(point) <= 3])
MIN_EXPANDED_SIZE = 0.25  # relative to an average atlas bronchus. The children of smaller branches are not candidates
WHOLE_REGION_FRACTION = 0.9  # a branch that supplies at least this fraction of its region has no trunk cost
MIN_START_Z_SCORE = -2.0  # lower clip for the start of a bronchus that may leave the trachea
MAX_START_Z_SCORE = 3.5  # a branch that starts more distally is subsegmental
DIRECTION_CHORD_MM, TERRITORY_RADIUS_MM = 15.0, 55.0
# A bronchus whose sibling is missing forms one branch with its parent. It is then this distal part of that branch.
BRONCHUS_LENGTH_MM = 13.0
SHORT_BRANCH_MM = 6.0  # a shorter branch between two bifurcations may be part of one trifurcation
MAX_LINK_MM = 10.0  # the order of two forks that are closer may depend on a few voxels of the mask


@dataclass(frozen=True)
class MatchParameters:
    """The weights of the matching score, which `Namer` documents.

    Attributes:
        min_blind_size_z: lower clip for the z-score of the size of a blind-ending branch, which may be a stump.
        reduction: the `LabelAssignmentSolver`'s reduction.
    """

    match_reward: float
    accessory_reward: float
    direction_std_deg: float
    territory_std_deg: float
    log_fraction_std: float
    log_diameter_std: float
    duplicate_cost: float
    undivided_cost: float
    merged_cost: float
    short_branch_cost: float
    regrouping_cost: float
    unassigned_cost: float
    rare_trunk_cost: float
    atypical_trunk_cost: float
    min_blind_size_z: float
    reduction: np.ufunc


class RegionFeatures:
    """Features of the N candidate branches of a region, normalized to the atlas's size. Node 0 is a virtual root.

    Args:
        features: the features of the whole tree.
        root_ids: the branches whose subtrees form the region.
        bronchus_count: the number of bronchi in the atlas region.
        center: (3,) branching center of the region, in LPS mm.
        origin_mm: the path length from the top of the tree at which `starts_mm` is 0.
        carina: gives the scale and the reference diameter.
        completeness: the estimated fraction of the region that is in the tree.
        regroups: whether to add a node for each pair of subtrees that could share a stem.

    Attributes:
        branch_ids: the branch id of each node. A node of `regroupings` has that of its larger member.
        regroupings: the other orders of adjacent forks. Their nodes are the last of the N.
        children: the child nodes of each node.
        region_fractions: (N,) fraction of the region that each node supplies.
        is_whole_region: (N,) whether each node supplies nearly all of the region that is in the tree.
        is_main_bronchus: (N,) whether each node is a main bronchus.
        is_blind_ending: (N,) whether each node ends without dividing.
        length_deficits: (N,) fraction of `SHORT_BRANCH_MM` that each nonterminal node lacks.
        merged_nodes: (M,) the nodes that are long enough to be two consecutive bronchi. The last M rows of the next
            three attributes describe the distal one of each.
        starts_mm: (N + M,) path length from `origin_mm` to each bronchus's start.
        relative_diameters: (N + M,) each bronchus's diameter divided by the reference diameter.
        directions: (N + M, 3) unit vector in which each bronchus leaves its parent.
        territory_vectors: (N, 3) mean direction of each node's territory from `center`, times its region fraction.
    """

    def __init__(
        self,
        features: BranchFeatures,
        root_ids: Sequence[int],
        bronchus_count: int,
        center: np.ndarray,
        origin_mm: float,
        carina: Carina,
        completeness: float = 1.0,
        regroups: bool = False,
    ) -> None:
        total_fraction, scale = features.lung_fractions[list(root_ids)].sum() / completeness, carina.scale
        self.branch_ids = branch_ids = [root_ids[0], *root_ids]
        self.children: list[list[int]] = [list(range(1, len(branch_ids)))]
        while len(self.children) < len(branch_ids):
            parent_id, first_child = branch_ids[len(self.children)], len(branch_ids)
            if features.lung_fractions[parent_id] / total_fraction >= MIN_EXPANDED_SIZE / bronchus_count:
                branch_ids.extend(features.children[parent_id])
            self.children.append(list(range(first_child, len(branch_ids))))
        self.region_fractions = fractions = features.lung_fractions[branch_ids] / total_fraction
        is_link = features.lengths_mm[branch_ids] < MAX_LINK_MM * scale
        is_member = regroups & (fractions >= MIN_EXPANDED_SIZE / bronchus_count)
        self.regroupings = list(find_regroupings(self.children, is_member, is_link))
        members = np.array([item.members for item in self.regroupings], int).reshape(-1, 2)
        pairs = slice(len(branch_ids), len(branch_ids) + len(members))
        branch_ids += [branch_ids[nodes[fractions[nodes].argmax()]] for nodes in members]
        self.children += [[] for _ in members]
        self.region_fractions = np.append(fractions, fractions[members].sum(1))
        self.is_whole_region = self.region_fractions >= WHOLE_REGION_FRACTION * completeness
        length_ratios = features.lengths_mm[branch_ids] / (SHORT_BRANCH_MM * scale)
        self.length_deficits = (1 - length_ratios).clip(0) * ~features.is_terminal[branch_ids]
        self.is_main_bronchus = np.isin(branch_ids, list(carina.main_ids.values()))
        self.is_blind_ending = np.array([features.is_blind_ending(branch_id) for branch_id in branch_ids])
        offsets_mm = (features.lengths_mm - BRONCHUS_LENGTH_MM * scale).clip(0) * ~features.is_terminal
        (self.merged_nodes,) = np.nonzero(offsets_mm[branch_ids[: pairs.start]])
        origin_ids = [*branch_ids, *np.take(branch_ids, self.merged_nodes)]
        offsets_mm = np.append(np.zeros(len(branch_ids)), offsets_mm[origin_ids[len(branch_ids) :]])
        chords, diameters_mm = zip(
            *map(features.measure_origin, origin_ids, offsets_mm, repeat(DIRECTION_CHORD_MM * scale)), strict=True
        )
        self.starts_mm = (features.root_distances_mm[origin_ids] + offsets_mm - origin_mm) / scale
        self.relative_diameters = np.array(diameters_mm) / carina.reference_diameter_mm
        self.directions = normalize_vectors(np.array(chords))
        territory_vectors = features.compute_territory_vectors(center, TERRITORY_RADIUS_MM * scale)
        self.territory_vectors = territory_vectors[branch_ids] / total_fraction

        self.length_deficits[pairs], self.is_blind_ending[pairs] = 0, False
        self.starts_mm[pairs] = self.starts_mm[members].min(1)
        self.relative_diameters[pairs] = np.cbrt((self.relative_diameters[members] ** 3).sum(1))  # Murray's law
        self.directions[pairs] = normalize_vectors((fractions[members, None] * self.directions[members]).sum(1))
        self.territory_vectors[pairs] = self.territory_vectors[members].sum(1)


class RegionMatch:
    """The scores of all assignments of an atlas region's bronchi to a region's candidate branches.

    Args:
        candidates: the features of the candidate branches.
        region: the atlas region.
        axes: (3, 3) rows of the lateral, anterior and superior axes, in LPS.
        poses_deg: (P, 3) rotation vectors under which the atlas is evaluated.
        prior: (S, P) log odds of each set of found bronchi in each pose.
        parameters: the weights of the score.
    """

    def __init__(
        self,
        candidates: RegionFeatures,
        region: AtlasRegion,
        axes: np.ndarray,
        poses_deg: np.ndarray,
        prior: np.ndarray,
        parameters: MatchParameters,
    ) -> None:
        self.candidates, self.region, self.parameters = candidates, region, parameters
        self.axes, self.poses_deg = axes, poses_deg
        bronchus_count, fractions = len(region.bronchi), candidates.region_fractions
        label_sets = [1 << index for index in range(bronchus_count)]
        label_sets += [_encode_label_set(trunk.name) for trunk in region.undivided_trunks]
        territory_scores, origin_costs, bronchus_costs, size_ratios = self._compute_score_terms(
            region.bronchi + region.undivided_trunks + region.accessory
        )
        primary_scores = parameters.match_reward + territory_scores - bronchus_costs
        # The cost grows with size, so that the smaller of two bronchi to one segment is the duplicate.
        duplicate_scores = territory_scores - origin_costs - parameters.duplicate_cost * (1 + (2 * size_ratios) ** 2)
        accessory_scores = (parameters.accessory_reward + territory_scores - bronchus_costs)[:, len(label_sets) :]
        unassigned_scores = np.broadcast_to(
            -parameters.unassigned_cost * bronchus_count * fractions[:, None, None], duplicate_scores[:, :1].shape
        )
        secondary_scores = np.hstack([duplicate_scores[:, :bronchus_count], accessory_scores, unassigned_scores])
        # The bronchi that each primary and secondary class supplies. Each accessory bronchus has its own bit.
        self._class_label_sets = np.array([*label_sets, *(1 << index for index in range(secondary_scores.shape[1]))])

        trunk = np.full(1 << bronchus_count, -parameters.atypical_trunk_cost, float)
        trunk[[*map(_encode_label_set, region.rare_trunks)]] = -parameters.rare_trunk_cost
        trunk[[*map(_encode_label_set, region.common_trunks), *label_sets, -1]] = 0
        trunk = trunk * ~candidates.is_whole_region[:, None]
        scores = AssignmentScores(
            candidates.children,
            np.array(label_sets),
            primary_scores[:, : len(label_sets)],
            secondary_scores,
            trunk,
            prior,
            candidates.regroupings,
        )
        self.solver = LabelAssignmentSolver(scores, parameters.reduction)

    def _compute_score_terms(self, bronchi: Sequence[AtlasBronchus]) -> tuple[np.ndarray, ...]:
        """Compare every candidate with every atlas bronchus.

        Returns:
            Four arrays that broadcast to (candidates, bronchi, poses): the log odds of the territory, the cost of the
            direction and position of the origin, that cost plus the cost of the size, and the observed over the
            expected fraction.
        """
        candidates, parameters = self.candidates, self.parameters
        fractions, is_blind_ending = candidates.region_fractions, candidates.is_blind_ending
        rotations = self.axes.T @ Rotation.from_rotvec(self.poses_deg, degrees=True).as_matrix()

        def compute_dot_products(observed: np.ndarray, expected: list[Direction]) -> np.ndarray:
            return (observed @ rotations @ normalize_vectors(np.array(expected, float)).T).transpose(1, 2, 0)

        # Every assignment counts each terminal branch once; only the bronchus that it is compared with changes.
        territory_std = np.radians(parameters.territory_std_deg)
        territory_directions = [bronchus.territory_direction for bronchus in bronchi]
        alignments = compute_dot_products(candidates.territory_vectors, territory_directions)
        # The log density of a von Mises-Fisher distribution, with one sample per atlas bronchus.
        spreads, weights = np.array([[bronchus.territory_spread] for bronchus in bronchi]), fractions[:, None, None]
        log_densities = (alignments - weights) / (territory_std * spreads) ** 2 + weights * (0.5 - 2 * np.log(spreads))
        territory_scores = len(self.region.bronchi) * log_densities

        mean_mm, std_mm = np.array([bronchus.start_mm for bronchus in bronchi]).T
        min_start_z = [MIN_START_Z_SCORE if bronchus.may_leave_trachea else -np.inf for bronchus in bronchi]
        start_z = np.maximum((candidates.starts_mm[:, None] - mean_mm) / std_mm, min_start_z)
        cosines = compute_dot_products(candidates.directions, [bronchus.direction for bronchus in bronchi])
        squared_direction_z = 2 * (1 - cosines) / np.radians(parameters.direction_std_deg) ** 2
        origin_costs = compute_robust_cost(squared_direction_z) + compute_robust_cost(start_z**2)[..., None]

        size_ratios = fractions[:, None] / [bronchus.region_fraction for bronchus in bronchi]
        diameter_ratios = candidates.relative_diameters[:, None] / [bronchus.relative_diameter for bronchus in bronchi]
        min_size_z = np.where(is_blind_ending, parameters.min_blind_size_z, -np.inf)[:, None]
        size_z = np.maximum(np.log(size_ratios) / parameters.log_fraction_std, min_size_z)
        node_count, merged_nodes = len(fractions), candidates.merged_nodes
        size_z = np.vstack([size_z, size_z[merged_nodes]])
        size_costs = compute_robust_cost(size_z**2 + (np.log(diameter_ratios) / parameters.log_diameter_std) ** 2)
        costs, merged_costs = np.split(origin_costs + size_costs[..., None], [node_count])
        costs[candidates.is_main_bronchus] = np.inf  # only its distal part can be a lobar bronchus
        costs[merged_nodes] = np.minimum(costs[merged_nodes], merged_costs + parameters.merged_cost)
        costs[np.outer(is_blind_ending, [bronchus.divides for bronchus in bronchi])] += parameters.undivided_cost
        costs[np.outer(~is_blind_ending, [bronchus.is_blind_ending for bronchus in bronchi])] = np.inf
        costs += parameters.short_branch_cost * candidates.length_deficits[:, None, None]
        costs[[item.node for item in candidates.regroupings]] += parameters.regrouping_cost
        return territory_scores, origin_costs[:node_count], costs, size_ratios[..., None]

    @cached_property
    def marginals(self) -> Marginals:
        """The marginal odds of the candidates."""
        return self.solver.compute_marginals()

    @property
    def aligned_axes(self) -> np.ndarray:
        """The (3, 3) `axes`, rotated by the posterior mean of the poses."""
        mean_pose_deg = np.average(self.poses_deg, 0, np.exp(self.solver.pose_scores - self.solver.total_score))
        return Rotation.from_rotvec(mean_pose_deg, degrees=True).as_matrix().T @ self.axes

    def compute_margins(self, bronchus_indices: Sequence[int]) -> dict[int, float]:
        """Return, by branch id, the log odds that a candidate supplies only these bronchi and no others.

        `bronchus_indices` index `region.bronchi + region.accessory`.
        """
        role_odds = np.hstack([self.marginals.member, self.marginals.trunk])[1:]
        role_label_sets = np.append(self._class_label_sets, np.arange(self.marginals.trunk.shape[1]))
        is_subset = role_label_sets & ~_encode_label_set(bronchus_indices) == 0
        inside_scores, outside_scores = (
            convert_odds_to_scores(self.parameters.reduction.reduce(role_odds[:, columns], 1))
            for columns in (is_subset, ~is_subset)
        )
        margins = inside_scores - outside_scores
        branch_count = len(margins) - len(self.candidates.regroupings)
        return dict(zip(self.candidates.branch_ids[1 : 1 + branch_count], margins[:branch_count], strict=True))

    def find_segmental_bronchi(self) -> dict[str, int]:
        """Return the branch id of each segmental bronchus that can be named, by name."""
        found_ids = {}
        for index, bronchus in enumerate(self.region.bronchi):
            if branch_id := self.find_bronchus(index):
                mean_mm, std_mm = bronchus.start_mm
                start_mm = self.candidates.starts_mm[self.candidates.branch_ids.index(branch_id)]
                if start_mm < mean_mm + MAX_START_Z_SCORE * std_mm:
                    found_ids[index] = branch_id
        incomplete_pairs = [pair for pair in self.region.ambiguous_pairs if not found_ids.keys() >= set(pair)]
        ambiguous_indices = {index for pair in incomplete_pairs for index in pair}
        return {
            self.region.bronchi[index].name: found_ids[index] for index in found_ids if index not in ambiguous_indices
        }

    def find_lobes(self) -> set[str | None]:
        """Return the lobes of the bronchi that are more likely present than absent."""
        return {bronchus.lobe for index, bronchus in enumerate(self.region.bronchi) if self.find_bronchus(index)}

    def find_bronchus(self, index: int) -> int | None:
        """Return the most likely branch id of `region.bronchi[index]`, or None if it is more likely absent."""
        odds = self.marginals.primary_root[:, index]
        is_present = self.parameters.reduction.reduce(odds) > np.exp(self.solver.total_score) / 2
        return self.candidates.branch_ids[odds.argmax()] if is_present else None


def _encode_label_set(indices: Iterable[int | str]) -> int:
    return sum(1 << int(index) for index in indices)


def compute_robust_cost(squared_z_scores: np.ndarray) -> np.ndarray:
    """Return the negative log-likelihood of Student's t: nearly Gaussian, but one outlier cannot exclude a match."""
    return 6.5 * np.log1p(squared_z_scores / 12)
