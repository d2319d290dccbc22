"""Anatomical naming of the bronchi: the carina, then the lobes of each lung, their segments, and their subsegments."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import compress

import numpy as np

from ...errors import InputError, check_number
from ..anatomy import LOBE_FULL_NAMES
from ..tree import Tree
from .atlas import (
    HILUM_DISTANCES_MM,
    LOBE_REGIONS,
    LUNG_REGIONS,
    MAX_LOBE_CENTER_DISTANCES_MM,
    MAX_SEGMENT_CENTER_DISTANCE_MM,
    RESECTION_ROTATIONS_DEG,
    SEGMENT_REGIONS,
    AtlasRegion,
)
from .carina import Carina, find_carina_candidates
from .completeness import estimate_lung_completeness, is_confined_to_apex
from .features import BranchFeatures
from .labels import MAIN_BRONCHUS_NAMES, BranchLabels
from .matching import POSE_GRID, MatchParameters, RegionFeatures, RegionMatch, compute_robust_cost
from .splitting import split_right_main_bronchus

LUNG_POSE_STEP_DEG, LOBE_POSE_STEP_DEG, DISPLACED_POSE_STEP_DEG = 15.0, 9.0, 18.0
# A stump is smaller than its bronchus would be. Its diameter still identifies a segment, but must not suggest a lobe.
MIN_LOBAR_STUMP_SIZE_Z, MIN_SEGMENTAL_STUMP_SIZE_Z = -2.0, -0.5
MAX_LOG_ODDS = 100  # bounds the rewards and costs, so that the solver's odds stay within the range of float64
ONE_LOBE_COMPLETENESS_RANGE = (0.45, 0.65)  # a right lung with only its upper lobe: typical and maximum
UPPER_LOBES = ("RUL", "LUL")
# The basal segments differ too little in direction to be named without the order of their forks.
REGROUPED_LOBES = ("RUL", "RML", "LUL")
MAX_ROOT_OFFSET_MM = 12.0  # a root that starts this far proximal to the lobar bronchus is ignored for the lobe's center
# (sign of the left-right axis, whether anterior and posterior are swapped). `FLIPS[0]` is the identity.
FLIPS = ((1, False), (-1, False), (1, True), (-1, True))


@dataclass(frozen=True)
class _TreeMatch:
    carina: Carina
    lungs: dict[int, RegionMatch]  # by side; only the lungs that score high enough to be labeled
    flipped_lung_count: int = 0  # if a flip matches better, the number of lungs that exceed `min_lung_score` in it

    @property
    def is_flipped(self) -> bool:
        return self.flipped_lung_count > 0


@dataclass(frozen=True)
class Namer:
    """Assign each branch its anatomical name, lobe, segment and subsegment, where they are unambiguous.

    All assignments of a lung's subtrees to lobes, and of a lobe's subtrees to segments, are scored against an atlas.
    Rewards, costs and margins are log odds. docs/names.md describes the method.

    Args:
        lobe_margin: a branch gets a lobe if the best assignment with that lobe exceeds all others by this much.
        segment_margin: a branch gets a segment if the summed odds for it exceed those against it by this much.
        subsegment_margin: the same for a subsegment.
        lobe_reward: reward for a bronchus of a lung that matches the atlas exactly.
        segment_reward: reward for a segmental bronchus that matches the atlas exactly. A higher value more often
            assigns a missing segment's name to a branch of an adjacent segment.
        subsegment_reward: the same for a subsegmental bronchus.
        accessory_reward: reward for a lobar stump, or a tracheal or cardiac bronchus, that matches the atlas exactly.
        subsuperior_reward: reward for a subsuperior bronchus that matches the atlas exactly.
        direction_std_deg: standard deviation of the direction in which a bronchus leaves its parent.
        territory_std_deg: standard deviation of the direction of a bronchus's territory.
        log_fraction_std: standard deviation of the log fraction of the lung or lobe that a bronchus supplies.
        log_diameter_std: standard deviation of a bronchus's log diameter, relative to the central airways.
        duplicate_cost: cost of a second bronchus to one lobe or segment.
        undivided_cost: cost of an upper division, a lingula or a basal trunk that ends without dividing.
        merged_cost: cost of a bronchus that forms one branch with its parent, because its sibling is missing.
        missing_lobe_cost: cost of a lung that lacks its upper or lower lobe, in addition to the lost reward.
        short_branch_cost: cost of a segmental bronchus that divides at its start, as a part of a trifurcation does.
        regrouping_cost: cost of a segmental bronchus that the tree has only in another order of two adjacent forks.
        unassigned_cost: cost of not labeling a branch of a lung that is as large as an average lobe.
        unassigned_segment_cost: cost of not labeling a branch of a lobe that is as large as an average segment.
        rare_trunk_cost: cost of a shared trunk that is a known but rare variant.
        atypical_trunk_cost: cost of a shared trunk that the atlas does not list.
        rotation_std_deg: standard deviation of the rotation of a whole lung or lobe.
        displaced_rotation_std_deg: replaces `rotation_std_deg` in a lung that lacks a lobe.
        min_lung_score: minimum score per lung. A tree that scores lower is unlike human airways, and gets no lobes.
        flipped_cost: cost of matching the tree with left and right, or anterior and posterior, swapped.
        apical_cost: cost of each bronchus of a middle or lower lobe, if the CT shows that the lung's whole tree lies
            in the apex while the base has no airway.

    Raises:
        InputError: if a parameter is not a number, a reward or cost exceeds `MAX_LOG_ODDS`, or a standard
            deviation is not positive.
    """

    lobe_margin: float = 1.0
    segment_margin: float = 0.75
    subsegment_margin: float = 2.0
    lobe_reward: float = 4.5
    segment_reward: float = 4.5
    subsegment_reward: float = 1.5
    accessory_reward: float = 1.0
    subsuperior_reward: float = 2.7
    direction_std_deg: float = 17.0
    territory_std_deg: float = 17.0
    log_fraction_std: float = 0.45
    log_diameter_std: float = 0.3
    duplicate_cost: float = 1.5
    undivided_cost: float = 1.0
    merged_cost: float = 2.0
    missing_lobe_cost: float = 1.0
    short_branch_cost: float = 5.0
    regrouping_cost: float = 2.0
    unassigned_cost: float = 11.0
    unassigned_segment_cost: float = 25.0
    rare_trunk_cost: float = 2.5
    atypical_trunk_cost: float = 5.0
    rotation_std_deg: float = 9.0
    displaced_rotation_std_deg: float = 15.0
    min_lung_score: float = -0.5
    flipped_cost: float = 3.5
    apical_cost: float = 6.0

    def __post_init__(self) -> None:
        for field in fields(self):
            limit = MAX_LOG_ODDS if field.name.endswith(("_reward", "_cost")) else math.inf
            check_number(field.name, getattr(self, field.name), -limit, limit)
        for name in (
            "direction_std_deg",
            "territory_std_deg",
            "log_fraction_std",
            "log_diameter_std",
            "rotation_std_deg",
            "displaced_rotation_std_deg",
        ):
            if getattr(self, name) <= 0:
                raise InputError(f"{name}: must be a standard deviation above 0, not {getattr(self, name)!r}")

    def __call__(self, tree: Tree, lung_points: np.ndarray | None = None) -> Tree:
        """Return a copy of `tree` in which each branch has its `name`, `lobe`, `segment` and `subsegment`, or None.

        If `RMB` and `RUL` form one branch, the copy has two branches for them, which shifts the later ids.

        Args:
            tree: the tree to label.
            lung_points: (M, 3) LPS points that sample the aerated lungs uniformly, if there is a CT.
        """
        features = BranchFeatures(tree)
        labels = BranchLabels(features)
        if match := self._match_tree(features, lung_points):
            labels.names[0] = "trachea"
            if not match.is_flipped:
                labels.assign_main_bronchi(match.carina)
            for side, lung in match.lungs.items():
                labels.assign_lobes(side, lung, match.carina, self.lobe_margin)
            for lung in match.lungs.values():
                self._label_segments(labels, lung, match.carina)
                self._label_subsegments(labels, lung, match.carina)
        rows = zip(tree.branches, labels.names, labels.lobes, labels.segments, labels.subsegments, strict=True)
        branches = (
            replace(branch, name=name, lobe=lobe, segment=segment, subsegment=subsegment)
            for branch, name, lobe, segment, subsegment in rows
        )
        return split_right_main_bronchus(replace(tree, branches=tuple(branches)))

    def find_cautions(self, tree: Tree) -> list[tuple[str, str]]:
        """Return the (kind, message) of each caution about an already labeled `tree`."""
        main_ids = [branch.id for branch in tree.branches if branch.name in MAIN_BRONCHUS_NAMES.values()]
        if any(branch.lobe for branch in tree.branches):
            return [*_find_missing_lobes(tree), *_find_tracheal_bronchi(tree, main_ids)]
        # Only a tree without a named main bronchus needs to be matched again, to find the reason.
        match = None if main_ids else self._match_tree(BranchFeatures(tree))
        if not main_ids and not match:
            return [("no_carina", "no trachea with main bronchi was recognised, so no bronchus is named.")]
        if match and match.is_flipped:
            finding = "the tree fits better with left and right, or front and back, swapped"
            return [("mirror_image", f"{finding} (situs inversus, or a wrong header), so only the trachea is named.")]
        return [("lobes_unclear", "the tree is too short, or too unlike human airways, for any lobe to be named.")]

    def _build_lung_parameters(self) -> MatchParameters:
        return MatchParameters(
            match_reward=self.lobe_reward,
            accessory_reward=self.accessory_reward,
            direction_std_deg=self.direction_std_deg,
            territory_std_deg=self.territory_std_deg,
            log_fraction_std=self.log_fraction_std,
            log_diameter_std=self.log_diameter_std,
            duplicate_cost=self.duplicate_cost,
            undivided_cost=self.undivided_cost,
            merged_cost=self.merged_cost,
            short_branch_cost=0,
            regrouping_cost=self.regrouping_cost,
            unassigned_cost=self.unassigned_cost,
            rare_trunk_cost=self.rare_trunk_cost,
            atypical_trunk_cost=self.atypical_trunk_cost,
            min_blind_size_z=MIN_LOBAR_STUMP_SIZE_Z,
            reduction=np.maximum,
        )

    def _build_lobe_parameters(self) -> MatchParameters:
        return replace(
            self._build_lung_parameters(),
            match_reward=self.segment_reward,
            accessory_reward=self.subsuperior_reward,
            short_branch_cost=self.short_branch_cost,
            unassigned_cost=self.unassigned_segment_cost,
            min_blind_size_z=MIN_SEGMENTAL_STUMP_SIZE_Z,
            # Many assignments differ only in a small branch or the pose, so their sum is more stable than the maximum.
            reduction=np.add,
        )

    def _match_tree(self, features: BranchFeatures, lung_points: np.ndarray | None = None) -> _TreeMatch | None:
        """Return the match for the first carina whose lungs fit in any flip, else for the first typical carina.

        An atypical candidate needs both lungs, flipped or not: a few branches of one lobe often fit one flipped lung.
        """
        fallback = None
        for carina, is_typical in find_carina_candidates(features):
            match = self._match_lungs(features, carina, lung_points)
            if max(len(match.lungs), match.flipped_lung_count) >= (1 if is_typical else 2):
                return match
            fallback = fallback or (match if is_typical else None)
        return fallback

    def _match_lungs(
        self, features: BranchFeatures, carina: Carina, lung_points: np.ndarray | None = None
    ) -> _TreeMatch:
        """Match both lungs under each of `FLIPS`, and keep the unflipped matches that score high enough."""
        main_ids = {side: main_id for side, main_id in carina.main_ids.items() if not features.is_blind_ending(main_id)}
        carina_mm, candidates = carina.root_distance_mm, {}
        completeness = estimate_lung_completeness(features, carina)
        for side, main_id in main_ids.items():
            for atlas_side, hilum_mm in HILUM_DISTANCES_MM.items():
                distance_mm = carina_mm + hilum_mm * carina.scale - features.root_distances_mm[main_id]
                center = features.compute_distal_point(main_id, distance_mm)
                bronchus_count = len(LUNG_REGIONS[atlas_side].bronchi)
                candidates[side, atlas_side] = RegionFeatures(
                    features, carina.root_ids[side], bronchus_count, center, carina_mm, carina, completeness[side]
                )
        is_apical = {
            side: lung_points is not None and is_confined_to_apex(features, carina, side, lung_points)
            for side in main_ids
        }
        poses_deg, matches_by_flip = LUNG_POSE_STEP_DEG * POSE_GRID, []
        parameters = self._build_lung_parameters()
        for side_sign, flip_anterior_posterior in FLIPS:
            lungs = {}
            for side in main_ids:
                axes, atlas_side = carina.compute_lung_axes(side, flip_anterior_posterior), side * side_sign
                region = LUNG_REGIONS[atlas_side]
                prior = self._compute_lung_prior(region, poses_deg, completeness[side], is_apical[side])
                lungs[side] = RegionMatch(candidates[side, atlas_side], region, axes, poses_deg, prior, parameters)
            matches_by_flip.append(lungs)
        scores = np.array(
            [[lung.solver.total_score - self.min_lung_score for lung in lungs.values()] for lungs in matches_by_flip]
        )
        total_score, *flipped_scores = scores.sum(1)
        # A flip needs at least the score at which the unflipped lungs would be accepted.
        if max(flipped_scores) > max(total_score + self.flipped_cost - self.lobe_margin, self.lobe_margin):
            return _TreeMatch(carina, {}, int((scores[1 + np.argmax(flipped_scores)] > 0).sum()))
        # The lungs are accepted jointly. If the joint score is too low, a lung must outscore its own flips.
        exceeds_flips = scores[0] > scores[1:].max(0).clip(0) + self.flipped_cost
        is_accepted = (total_score > self.lobe_margin) | exceeds_flips
        return _TreeMatch(carina, dict(compress(matches_by_flip[0].items(), is_accepted)))

    def _compute_lung_prior(
        self, region: AtlasRegion, poses_deg: np.ndarray, completeness: float, is_apical: bool
    ) -> np.ndarray:
        """Return the (label sets, poses) log prior of a lung. `is_apical` is the result of `is_confined_to_apex`.

        If a label set lacks a lobe, the remaining lobes may have rotated into the vacated space.
        """
        lobes, rows = [bronchus.lobe or "" for bronchus in region.bronchi], []
        for label_set in range(1 << len(lobes)):
            found_lobes = [lobe for index, lobe in enumerate(lobes) if label_set >> index & 1]  # one per bronchus
            missing_lobes = set(lobes) - set(found_lobes)
            # A missing lobe is one event, so it costs one reward regardless of its bronchus count in the atlas. The
            # two lobes beyond `BI` are often missing together, which leaves a short tree.
            event_count = float(len(missing_lobes))
            if missing_lobes == {"RML", "RLL"}:
                event_count -= float(np.interp(completeness, ONE_LOBE_COMPLETENESS_RANGE, (0.5, 0)))
            is_displaced = bool(missing_lobes - {"RML"})
            offset = self.lobe_reward * (sum(map(lobes.count, missing_lobes)) - event_count)
            offset -= self.missing_lobe_cost * is_displaced
            offset -= self.apical_cost * is_apical * sum(lobe not in UPPER_LOBES for lobe in found_lobes)
            rotations_deg = np.array([(0, 0, 0), *map(RESECTION_ROTATIONS_DEG.__getitem__, missing_lobes)])
            rows.append(offset + self._compute_pose_prior(poses_deg - rotations_deg[:, None], is_displaced).max(0))
        return np.array(rows)

    def _compute_pose_prior(self, poses_deg: np.ndarray, is_displaced: bool) -> np.ndarray:
        """Return the log prior of (..., 3) rotation vectors: Gaussian, or heavy-tailed in a displaced lung."""
        if is_displaced:
            return -compute_robust_cost((poses_deg**2).sum(-1) / self.displaced_rotation_std_deg**2)
        return -0.5 * (poses_deg**2).sum(-1) / self.rotation_std_deg**2

    def _label_segments(self, labels: BranchLabels, lung: RegionMatch, carina: Carina) -> None:
        """Match each lobe of `lung` to its atlas region, and write its segments to `labels`."""
        features, lobes = labels.features, {bronchus.lobe for bronchus in lung.region.bronchi}
        is_displaced = bool(lobes - lung.find_lobes() - {"RML"})
        poses_deg = (DISPLACED_POSE_STEP_DEG if is_displaced else LOBE_POSE_STEP_DEG) * POSE_GRID
        parameters = self._build_lobe_parameters()
        for lobe, region in LOBE_REGIONS.items():
            if lobe not in lobes or not (root_ids := labels.find_lobe_roots(lobe)):
                continue
            start_mm = features.root_distances_mm[features.find_largest_branch(root_ids)]
            min_start_mm = start_mm - MAX_ROOT_OFFSET_MM * carina.scale
            center, center_mm = features.compute_branching_center(
                [root_id for root_id in root_ids if features.root_distances_mm[root_id] > min_start_mm]
            )
            center_mm = min(center_mm, start_mm + MAX_LOBE_CENTER_DISTANCES_MM[lobe] * carina.scale)
            candidates = RegionFeatures(
                features, root_ids, len(region.bronchi), center, center_mm, carina, regroups=lobe in REGROUPED_LOBES
            )
            prior = np.tile(self._compute_pose_prior(poses_deg, is_displaced), (1 << len(region.bronchi), 1))
            match = RegionMatch(candidates, region, lung.aligned_axes, poses_deg, prior, parameters)
            labels.assign_segments(lobe, root_ids, match, self.segment_margin)

    def _label_subsegments(self, labels: BranchLabels, lung: RegionMatch, carina: Carina) -> None:
        """Match each named segment of `lung` to its atlas region, and write its subsegments to `labels`."""
        features, axes, poses_deg = labels.features, lung.aligned_axes, LOBE_POSE_STEP_DEG * POSE_GRID
        # A mask often lacks a subsegment, so the other one's merged bronchus has no cost.
        parameters = replace(self._build_lobe_parameters(), match_reward=self.subsegment_reward, merged_cost=0)
        pose_prior = self._compute_pose_prior(poses_deg, is_displaced=False)
        lobes, max_length_mm = lung.find_lobes(), MAX_SEGMENT_CENTER_DISTANCE_MM * carina.scale
        for segmental_id, segment in enumerate(labels.names):
            if segment in SEGMENT_REGIONS and labels.lobes[segmental_id] in lobes:
                region, root_ids = SEGMENT_REGIONS[segment], labels.find_segment_roots(segment)
                center, center_mm = features.compute_branching_center(root_ids)
                if center_mm > (max_center_mm := features.root_distances_mm[segmental_id] + max_length_mm):
                    center, center_mm = features.compute_distal_point(segmental_id, max_length_mm), max_center_mm
                candidates = RegionFeatures(features, root_ids, len(region.bronchi), center, center_mm, carina)
                prior = np.tile(pose_prior, (1 << len(region.bronchi), 1))
                match = RegionMatch(candidates, region, axes, poses_deg, prior, parameters)
                labels.assign_subsegments(match, self.subsegment_margin)


def _find_missing_lobes(tree: Tree) -> Iterator[tuple[str, str]]:
    for lobe, title in LOBE_FULL_NAMES.items():
        branch_count = sum(branch.lobe == lobe for branch in tree.branches)
        if not branch_count:
            yield "lobe_not_found", f"no bronchus of the {title} was found: it is resected, blocked, missed or unclear."
        elif branch_count == 1:
            yield (
                "lobe_ends_blind",
                f"the bronchus of the {title} does not divide: it is a stump, blocked or cut short.",
            )


def _find_tracheal_bronchi(tree: Tree, main_ids: list[int]) -> Iterator[tuple[str, str]]:
    trachea_ids = {branch.id for branch in min(map(tree.path_to, main_ids), key=len, default=[])[:-1]}
    for branch in tree.branches:
        if branch.lobe and branch.parent in trachea_ids and branch.id not in main_ids:
            yield (
                "tracheal_bronchus",
                f"branch {branch.id}, to the {LOBE_FULL_NAMES[branch.lobe]}, leaves the trachea itself.",
            )
