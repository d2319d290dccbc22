"""Carina detection, and the coordinate frame and scale that the central airways define for a tree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...utils.vectors import normalize_vectors
from ..tree import compute_angle_deg, compute_arc_lengths, interpolate_path
from .atlas import (
    CENTRAL_DIAMETER_MM,
    DIAMETER_COEFFICIENT,
    HILUM_DISTANCES_MM,
    LEFT,
    MAIN_BRONCHUS_DIRECTION,
    RIGHT,
    TRACHEA_DIRECTION,
)
from .features import BranchFeatures

SUPERIOR_AXIS, LEFT_AXIS = np.array([0.0, 0.0, 1.0]), np.array([1.0, 0.0, 0.0])
MAX_TILT_DEG = 60  # maximum angle between the trachea and the superior axis
MAX_LATERAL_ANGLE_DEG = 80  # maximum angle between a main bronchus and the continuation of the trachea
MIN_SUBCARINAL_ANGLE_DEG = 35  # minimum angle between the main bronchi
MIN_MAIN_DIAMETER_RATIO = 0.25  # diameter of a main bronchus or its stump, divided by the trachea's
TYPICAL_LUNG_FRACTION = 0.68  # minimum lung fraction at a typical carina; allows for a tracheal bronchus
MIN_LUNG_FRACTION = 0.4  # minimum lung fraction at any carina; allows for a leak above the carina
MAX_LOG_SCALE_DEVIATION = 0.12  # of each estimate of the tree's scale from their median
MAX_CANDIDATES = 3  # bifurcations to try as the carina
# The next three constants are in tracheal diameters.
MIN_MAIN_LENGTH = 1.0  # from the carina to the branching center of the longer main bronchus
TYPICAL_MAIN_LENGTHS = {RIGHT: 1.6, LEFT: 3.0}
CHORD_LENGTH = 2.0  # length of the chords that define directions


@dataclass(frozen=True)
class Carina:
    """A carina candidate, with the frame and scale that it implies. The dicts are keyed by `RIGHT` and `LEFT`.

    Attributes:
        main_ids: the first branch of each side. After a pneumonectomy it may be the last branch of the trachea.
        root_ids: all branches that leave the trachea toward each side.
        root_distance_mm: path length from the top of the tree to the carina.
        axes: (3, 3) rows of the tree's own left, posterior and superior axes, in LPS.
        reference_diameter_mm: the diameter to which the atlas's `relative_diameter` values refer.
        scale: size of the tree relative to the atlas.
        unclipped_scale: the alternative to `scale` for a tree in which no estimate of the size is reliable.
    """

    main_ids: dict[int, int]
    root_ids: dict[int, list[int]]
    root_distance_mm: float
    axes: np.ndarray
    reference_diameter_mm: float
    scale: float
    unclipped_scale: float

    def compute_lung_axes(self, side: int, flip_anterior_posterior: bool = False) -> np.ndarray:
        """Return the (3, 3) rows of a lung's lateral, anterior and superior axes, in LPS.

        `flip_anterior_posterior` reflects them in the plane of the central airways.
        """
        normal = normalize_vectors(np.cross(TRACHEA_DIRECTION, LEFT_AXIS))
        return (np.eye(3) - 2 * flip_anterior_posterior * np.outer(normal, normal)) @ self.axes * [[side], [-1], [1]]


def find_carina_candidates(features: BranchFeatures) -> Iterator[tuple[Carina, bool]]:
    """Yield carina candidates, the most likely first, each with whether its central airways have a typical shape.

    A bent trachea or a displaced lung makes the true carina atypical. The caller must confirm such a candidate by
    matching the lungs below it. The last candidate, also atypical, repeats a typical carina with its unclipped scale.
    """
    path = [
        branch_id for branch_id in features.find_main_path(0) if features.lung_fractions[branch_id] >= MIN_LUNG_FRACTION
    ]
    bifurcations = [bifurcation for branch_id in path if (bifurcation := _find_main_bronchi(features, branch_id))]
    bifurcations.sort(key=lambda bifurcation: (not bifurcation.is_typical, -bifurcation.size))
    has_typical = any(bifurcation.is_typical for bifurcation in bifurcations)
    if not has_typical and (carina := _find_single_lung_carina(features, path)):
        yield carina, True
    for bifurcation in bifurcations[:MAX_CANDIDATES]:
        yield bifurcation.build_carina(features), bifurcation.is_typical
    if has_typical:
        carina = bifurcations[0].build_carina(features)
        yield replace(carina, scale=carina.unclipped_scale), False


class _TracheaPath:
    """The centerline from the top of the tree to the end of a branch, treated as the trachea."""

    def __init__(self, features: BranchFeatures, last_id: int) -> None:
        self.branch_ids = [branch.id for branch in features.tree.path_to(last_id)]
        self.points = np.vstack([features.tree.branches[branch_id].points for branch_id in self.branch_ids])
        self.arc_lengths_mm = compute_arc_lengths(self.points)
        self.length_mm = float(self.arc_lengths_mm[-1])
        weights = features.lengths_mm[self.branch_ids] + 1e-3
        self.diameter_mm = float(np.average(features.diameters_mm[self.branch_ids], weights=weights))
        # The last 30% may already be a main bronchus. A path shorter than its diameter has no reliable direction.
        self.superior_axis = (
            normalize_vectors(self.points[0] - self.interpolate_point(0.7 * self.length_mm))
            if self.length_mm > self.diameter_mm
            else SUPERIOR_AXIS
        )
        self.left_axis = normalize_vectors(LEFT_AXIS - (LEFT_AXIS @ self.superior_axis) * self.superior_axis)

    @property
    def tilt_deg(self) -> float:
        """The angle to the patient's superior axis."""
        return float(compute_angle_deg(self.superior_axis, SUPERIOR_AXIS))

    def interpolate_point(self, root_distance_mm: float) -> np.ndarray:
        return interpolate_path(self.points, self.arc_lengths_mm, root_distance_mm)

    def compute_lateral_angle_deg(self, direction: np.ndarray) -> float:
        """Return the signed angle from the continuation of the path to `direction`, positive toward the left."""
        return float(np.degrees(np.arctan2(direction @ self.left_axis, -direction @ self.superior_axis)))


@dataclass(frozen=True)
class _Bifurcation:
    trachea: _TracheaPath
    main_ids: dict[int, int]
    size: float  # lung fraction times diameter, of the smaller child
    is_typical: bool  # the children descend to opposite sides and are as long as main bronchi

    def build_carina(self, features: BranchFeatures) -> Carina:
        return _build_carina(features, self.trachea, self.trachea.length_mm, self.main_ids)


def _find_main_bronchi(features: BranchFeatures, parent_id: int) -> _Bifurcation | None:
    """Return the two children of `parent_id` that could be the main bronchi, or None."""
    trachea, fractions = _TracheaPath(features, parent_id), features.lung_fractions
    angles_deg = {
        child: trachea.compute_lateral_angle_deg(
            features.compute_distal_point(child, CHORD_LENGTH * trachea.diameter_mm) - features.end_points[parent_id]
        )
        for child in features.children[parent_id]
        if features.diameters_mm[child] >= MIN_MAIN_DIAMETER_RATIO * trachea.diameter_mm
    }
    if len(angles_deg) < 2 or trachea.tilt_deg > MAX_TILT_DEG:
        return None
    ranked_ids = sorted(
        angles_deg, key=lambda child: (abs(angles_deg[child]) <= MAX_LATERAL_ANGLE_DEG, fractions[child])
    )
    pair_ids = ranked_ids[-2:]
    right_id, left_id = sorted(pair_ids, key=angles_deg.__getitem__)
    is_typical = (
        -MAX_LATERAL_ANGLE_DEG <= angles_deg[right_id] <= 0 <= angles_deg[left_id] <= MAX_LATERAL_ANGLE_DEG
        and angles_deg[left_id] - angles_deg[right_id] >= MIN_SUBCARINAL_ANGLE_DEG
        and max(features.compute_branching_center([child])[1] for child in pair_ids) - trachea.length_mm
        >= MIN_MAIN_LENGTH * trachea.diameter_mm
        and fractions[parent_id] >= TYPICAL_LUNG_FRACTION
    )
    size = min(fractions[pair_ids] * features.diameters_mm[pair_ids])
    return _Bifurcation(trachea, {RIGHT: right_id, LEFT: left_id}, size, is_typical)


def _find_single_lung_carina(features: BranchFeatures, main_path: list[int]) -> Carina | None:
    """Locate the carina at the bend of the airway, for a tree with one lung and no stump of the other main bronchus."""
    last_id = [branch_id for branch_id in main_path if features.lung_fractions[branch_id] >= 0.8][-1]
    path = _TracheaPath(features, last_id)
    if path.tilt_deg > MAX_TILT_DEG or features.is_terminal[last_id]:
        return None
    is_distal = path.arc_lengths_mm >= path.length_mm - 6 * path.diameter_mm
    points = path.points[is_distal]
    coronal_normal = np.cross(path.superior_axis, path.left_axis)
    chord_offsets_mm = np.cross(points - points[0], normalize_vectors(points[-1] - points[0])) @ coronal_normal
    side = LEFT if features.compute_territory_vectors(path.points[-1], 0)[last_id] @ LEFT_AXIS > 0 else RIGHT
    bend_mm = float(path.arc_lengths_mm[is_distal][abs(chord_offsets_mm).argmax()])
    main_length = (path.length_mm - bend_mm) / path.diameter_mm
    if not MIN_MAIN_LENGTH <= main_length <= TYPICAL_MAIN_LENGTHS[LEFT] + 0.5:  # no distinct bend
        bend_mm = path.length_mm - TYPICAL_MAIN_LENGTHS[side] * path.diameter_mm
    bend_mm = max(bend_mm, 0)
    max_start_mm = bend_mm + path.diameter_mm / 2
    main_id = [branch_id for branch_id in path.branch_ids if features.root_distances_mm[branch_id] <= max_start_mm][-1]
    return _build_carina(features, path, bend_mm, {side: main_id})


def _build_carina(
    features: BranchFeatures, trachea: _TracheaPath, root_distance_mm: float, main_ids: dict[int, int]
) -> Carina:
    hilum_distances_mm = {
        side: features.compute_branching_center([main_id])[1] - root_distance_mm
        for side, main_id in main_ids.items()
        if not features.is_terminal[main_id]
    }
    main_diameters_mm = [
        0.7 * trachea.diameter_mm if main_id in trachea.branch_ids else features.diameters_mm[main_id]
        for main_id in main_ids.values()
    ]
    central_diameter_mm = float(trachea.diameter_mm + 2 * np.mean(main_diameters_mm)) / 3
    diameter_ratio = _estimate_diameter_ratio(features, central_diameter_mm, len(hilum_distances_mm))
    scale, unclipped_scale = _estimate_scales(central_diameter_mm, hilum_distances_mm)
    return Carina(
        main_ids=main_ids,
        root_ids=_find_lung_roots(features, trachea, main_ids),
        root_distance_mm=root_distance_mm,
        axes=_estimate_axes(features, trachea, root_distance_mm, main_ids),
        reference_diameter_mm=central_diameter_mm * diameter_ratio,
        scale=scale,
        unclipped_scale=unclipped_scale,
    )


def _find_lung_roots(features: BranchFeatures, trachea: _TracheaPath, main_ids: dict[int, int]) -> dict[int, list[int]]:
    """Return, for each side, its main bronchus and then the other branches that leave the trachea toward it."""
    root_ids = {side: [main_id] for side, main_id in main_ids.items()}
    trachea_ids = {branch.id for main_id in main_ids.values() for branch in features.tree.path_to(main_id)[:-1]}
    child_ids = {child for branch_id in trachea_ids for child in features.children[branch_id]}
    for branch_id in sorted(child_ids - trachea_ids - set(main_ids.values())):
        distal_point = features.compute_distal_point(branch_id, CHORD_LENGTH * trachea.diameter_mm)
        side = LEFT if (distal_point - features.start_points[branch_id]) @ trachea.left_axis > 0 else RIGHT
        root_ids.get(side, []).append(branch_id)
    return root_ids


def _estimate_axes(
    features: BranchFeatures, trachea: _TracheaPath, root_distance_mm: float, main_ids: dict[int, int]
) -> np.ndarray:
    """Return the (3, 3) rotation that aligns the chords of the trachea and the main bronchi with the atlas's."""
    carina_point, chord_mm = trachea.interpolate_point(root_distance_mm), CHORD_LENGTH * trachea.diameter_mm
    observed_chords = [trachea.interpolate_point(root_distance_mm - 1.5 * chord_mm) - carina_point]
    atlas_directions = [TRACHEA_DIRECTION]
    for side, main_id in main_ids.items():
        distance_mm = root_distance_mm + chord_mm - features.root_distances_mm[main_id]
        observed_chords.append(features.compute_distal_point(main_id, distance_mm) - carina_point)
        atlas_directions.append(MAIN_BRONCHUS_DIRECTION * (side, 1, 1))
    # Kabsch algorithm, weighted by chord length. The identity term regularizes what the chords leave undetermined.
    weights = np.linalg.norm(observed_chords, axis=1, keepdims=True) / chord_mm**2
    regularization = 1e-3 if len(main_ids) == 2 else 1.0
    covariance = (weights * normalize_vectors(np.array(atlas_directions))).T @ np.array(observed_chords)
    u, _, vt = np.linalg.svd(covariance + regularization * np.eye(3))
    return u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt


def _estimate_scales(central_diameter_mm: float, hilum_distances_mm: dict[int, float]) -> tuple[float, float]:
    """Return the tree's size relative to the atlas: the clipped and unclipped geometric means of three estimates.

    They come from the diameter and the hilum distances. A missing lobe moves its lung's hilum distally, and disease
    changes the diameter, so each is clipped around their median. If all three disagree, that leaves only the median.
    """
    scales = [distance_mm / HILUM_DISTANCES_MM[side] for side, distance_mm in hilum_distances_mm.items()]
    log_scales = np.log(np.maximum([central_diameter_mm / CENTRAL_DIAMETER_MM, *scales], 1e-2))
    median = np.median(log_scales)
    clipped_log_scales = log_scales.clip(median - MAX_LOG_SCALE_DEVIATION, median + MAX_LOG_SCALE_DEVIATION)
    return float(np.exp(clipped_log_scales.mean())), float(np.exp(log_scales.mean()))


def _estimate_diameter_ratio(features: BranchFeatures, central_diameter_mm: float, lung_count: int) -> float:
    """Return the observed over the expected diameter of the lobar and segmental bronchi.

    The expected diameter follows from the central airways, which widen with age and disease.
    """
    fractions = features.lung_fractions * lung_count / 2
    is_midsize = (fractions > 0.04) & (fractions < 0.25) & ~features.is_terminal
    if not is_midsize.any():
        return 1.0
    normalized_diameter_mm = np.median(features.diameters_mm[is_midsize] / fractions[is_midsize] ** 0.4)
    return float(np.clip(normalized_diameter_mm / central_diameter_mm / DIAMETER_COEFFICIENT, 0.7, 1.2))
