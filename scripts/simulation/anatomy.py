"""The geometry of a random chest, in RAS millimeters with the carina at the origin."""

from dataclasses import dataclass

import numpy as np

from ..utils.vectors import normalize_vectors, project_perpendicular
from .branching import Branching, grow_tree
from .tubes import Tubes

# Airways with a smaller radius are rendered but not labeled: no scanner resolves their lumen.
MIN_LABELED_AIRWAY_RADIUS_MM = 0.65
# Upper bounds of log(long axis / short axis) of a cross-section.
MAX_FLATTENING, MAX_CENTRAL_FLATTENING = 0.45, 0.8

# name: (parent, distal end, lumen radius) of a typical adult.
CENTRAL_AIRWAYS = {
    "larynx": ("larynx", (0, 22, 135), 8.0),
    "trachea": ("larynx", (0, 0, 0), 8.5),
    "RMB": ("trachea", (19, -2, -17), 6.6),
    "RUL": ("RMB", (35, -1, -12), 4.4),
    "RB1": ("RUL", (41, -2, 3), 2.5),
    "RB2": ("RUL", (46, -12, -7), 2.4),
    "RB3": ("RUL", (46, 12, -11), 2.7),
    "BI": ("RMB", (30, -5, -43), 5.2),
    "RML": ("BI", (40, 10, -53), 3.2),
    "RB4": ("RML", (54, 16, -58), 2.0),
    "RB5": ("RML", (45, 25, -61), 2.2),
    "RLL": ("BI", (33, -10, -50), 4.5),
    "RB6": ("RLL", (38, -23, -48), 2.6),
    "right basal": ("RLL", (38, -13, -65), 3.9),
    "RB7": ("right basal", (34, -10, -82), 1.8),
    "RB8": ("right basal", (53, -6, -80), 2.3),
    "RB9+10": ("right basal", (42, -20, -77), 3.2),
    "RB9": ("RB9+10", (54, -25, -89), 2.1),
    "RB10": ("RB9+10", (43, -31, -92), 2.5),
    "LMB": ("trachea", (-39, -6, -29), 5.7),
    "LUL": ("LMB", (-52, 0, -28), 4.5),
    "upper division": ("LUL", (-57, 1, -17), 3.5),
    "LB1+2": ("upper division", (-58, -7, -3), 2.6),
    "LB3": ("upper division", (-64, 14, -12), 2.6),
    "lingula": ("LUL", (-61, 9, -37), 2.8),
    "LB4": ("lingula", (-75, 14, -40), 1.9),
    "LB5": ("lingula", (-69, 17, -51), 1.9),
    "LLL": ("LMB", (-45, -13, -41), 4.5),
    "LB6": ("LLL", (-48, -27, -38), 2.6),
    "left basal": ("LLL", (-52, -17, -57), 3.9),
    "LB7+8": ("left basal", (-64, -11, -72), 2.5),
    "LB9+10": ("left basal", (-54, -25, -70), 3.2),
    "LB9": ("LB9+10", (-66, -30, -83), 2.1),
    "LB10": ("LB9+10", (-53, -35, -86), 2.5),
}

# (parent, distal end, radius), from the left atrium outwards.
CENTRAL_VEINS = [
    (0, (0, 12, -55), 12.0),
    (0, (34, 15, -36), 6.5),
    (1, (48, 10, -6), 3.4),
    (1, (55, -4, -24), 3.0),
    (1, (56, 28, -46), 2.8),
    (0, (30, -8, -70), 6.5),
    (5, (50, -30, -64), 2.8),
    (5, (56, -14, -92), 3.8),
    (0, (-42, 14, -40), 6.5),
    (8, (-54, 12, -6), 3.6),
    (8, (-74, 6, -30), 3.0),
    (0, (-38, -8, -66), 6.5),
    (11, (-58, -34, -56), 2.8),
    (11, (-64, -20, -90), 3.8),
]

# (points, radius) of the aorta, the superior vena cava, the pulmonary trunk and its two arteries.
GREAT_VESSELS = [
    ([(5, 42, -45), (6, 38, 10), (-8, 28, 30), (-27, 0, 32), (-28, -30, 10), (-24, -38, -40), (-14, -34, -190)], 12.5),
    ([(24, 30, 80), (26, 26, -50)], 8.5),
    ([(-22, 55, -45), (-20, 24, -14), (8, 18, -24), (36, 10, -30)], 10.0),
    ([(-20, 24, -14), (-40, -8, -10), (-56, -18, -30)], 8.5),
]


@dataclass(frozen=True)
class Thorax:
    """The outlines of the body and its organs, as approximate signed distances that are negative inside.

    Each `compute_*_distance_mm` method maps (..., 3) points to (...) distances.

    Attributes:
        scale: (3,) size relative to a typical adult, along each axis.
        mediastinum_mm: (2,) half-width to the left and to the right.
        pleural_waves: (6, 4) wave vector and phase of the sinusoids that make the pleura irregular.
    """

    scale: np.ndarray
    mediastinum_mm: np.ndarray
    pleural_waves: np.ndarray

    @property
    def bounds_mm(self) -> np.ndarray:
        """(2, 3) lower and upper corner of a chest scan's field of view."""
        return np.array([(-165, -120, -190), (165, 120, 110)]) * self.scale

    def compute_body_distance_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the signed distance to the skin."""
        x, y, _ = np.moveaxis(points_mm / self.scale, -1, 0)
        return 115 * (np.cbrt(np.abs(x / 160) ** 3 + np.abs(y / 115) ** 3) - 1)

    def compute_spine_distance_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the signed distance to the vertebral column."""
        x, y, _ = np.moveaxis(points_mm / self.scale, -1, 0)
        return np.hypot(x, y + 52) - 17

    def compute_heart_distance_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the signed distance to the heart."""
        return 48 * (np.linalg.norm((points_mm / self.scale - (-12, 42, -82)) / (58, 46, 52), axis=-1) - 1)

    def compute_lung_distance_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the signed distance to the pleura."""
        x, y, z = np.moveaxis(points_mm / self.scale, -1, 0)
        ribs = 90 * (np.cbrt(np.abs((abs(x) - 45) / 92) ** 3 + np.abs(y / 92) ** 3 + np.abs((z + 100) / 190) ** 3) - 1)
        diaphragm = 0.7 * (-125 - ((abs(x) - 50) ** 2 + (y - 15) ** 2) / 170 - z)
        mediastinum = np.where(x > 0, self.mediastinum_mm[1], self.mediastinum_mm[0]) - abs(x)
        irregularity = 1.2 * np.sin(points_mm @ self.pleural_waves[:, :3].T + self.pleural_waves[:, 3]).sum(-1)
        heart_distance_mm, spine_distance_mm = (
            -self.compute_heart_distance_mm(points_mm),
            4 - self.compute_spine_distance_mm(points_mm),
        )
        return (
            3 * np.logaddexp.reduce(np.array([ribs, diaphragm, mediastinum, heart_distance_mm, spine_distance_mm]) / 3)
            + irregularity
        )

    def sample_lung_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw up to `count` points uniformly from the lungs. Returns (N, 3) positions in mm."""
        low, high = self.bounds_mm
        points = rng.uniform(low, high, (8 * count, 3))
        return points[self.compute_lung_distance_mm(points) < -2][:count]


@dataclass(frozen=True)
class Chest:
    """The geometry of one patient.

    Attributes:
        airways: the labeled lumen, with its true centerlines and radii.
        bronchioles: airways too thin to label.
        cysts: rendered only if `Tissues.cysts` is true.
        soft_tissue: the esophagus, lymph nodes and nodules.
        landmarks_mm: the distal end of each of `CENTRAL_AIRWAYS`.
    """

    thorax: Thorax
    airways: Tubes
    bronchioles: Tubes
    cysts: Tubes
    vessels: Tubes
    soft_tissue: Tubes
    esophageal_air: Tubes
    landmarks_mm: dict[str, np.ndarray]


def generate_chest(seed: int) -> Chest:
    """Generate a chest. The same `seed` always gives the same geometry."""
    rng = np.random.default_rng([seed, 0])
    scale = rng.uniform(0.85, 1.1) * rng.uniform(0.92, 1.08, 3)
    pleural_waves = np.column_stack([rng.normal(0, 0.07, (6, 3)), rng.uniform(0, 2 * np.pi, 6)])
    thorax = Thorax(scale, rng.uniform((8, 3), (26, 16)), pleural_waves)

    tree = grow_tree(
        _build_central_airways(scale, rng), thorax.sample_lung_points(4000, rng), rng.uniform(0.36, 0.44), rng
    )
    bend_noise = rng.normal(size=tree.nodes_mm.shape)
    max_flattening = np.where(tree.radii_mm[1:] > 3.5, MAX_CENTRAL_FLATTENING, MAX_FLATTENING)
    lumen = _perturb_cross_sections(tree.to_tubes(bend_noise), max_flattening, rng)
    radii_mm = np.tile(tree.radii_mm[1:], 2)
    is_labeled = radii_mm >= MIN_LABELED_AIRWAY_RADIUS_MM
    veins = grow_tree(
        _build_central_veins(scale, rng), thorax.sample_lung_points(3500, rng), rng.uniform(0.33, 0.39), rng
    )
    great_vessels = [
        Tubes.from_polyline(
            scale * (points + rng.normal(0, 2, 3)), np.full(len(points), radius * rng.uniform(0.85, 1.15))
        )
        for points, radius in GREAT_VESSELS
    ]
    arteries = build_companion_arteries(tree, rng).to_tubes(bend_noise)[radii_mm < 5.0]
    vessels = Tubes.concatenate(arteries, veins.to_tubes(rng.normal(size=veins.nodes_mm.shape)), *great_vessels)
    cysts = _build_blobs(thorax.sample_lung_points(90, rng), (3, 14), rng)
    esophagus, esophageal_air = _build_esophagus(scale, tree.radii_mm[1], rng)
    hilar_points = lumen.ends[radii_mm > 2.4, 1]
    lymph_nodes = _build_blobs(rng.choice(hilar_points, 30) + rng.normal(0, 4, (30, 3)), (2, 6), rng)
    return Chest(
        thorax=thorax,
        airways=lumen[is_labeled],
        bronchioles=lumen[~is_labeled & (radii_mm > 0.45)],
        cysts=cysts[thorax.compute_lung_distance_mm(cysts.ends).max(1) < -0.7 * cysts.radii.max(1)],
        vessels=vessels.replace_radii(np.hypot(vessels.radii, rng.uniform(0.1, 0.42))),
        soft_tissue=Tubes.concatenate(
            esophagus, lymph_nodes, _build_blobs(thorax.sample_lung_points(12, rng), (1.5, 8), rng)
        ),
        esophageal_air=esophageal_air,
        landmarks_mm=dict(zip(CENTRAL_AIRWAYS, tree.nodes_mm, strict=False)),
    )


def build_companion_arteries(airways: Branching, rng: np.random.Generator) -> Branching:
    """Return a tree with the topology of `airways` whose branches run beside the airways and twist around them."""
    node_count = len(airways.parents)
    radii = rng.uniform(0.95, 1.35) * airways.radii_mm**0.85 * rng.uniform(0.85, 1.2, node_count)
    normals, drift = rng.normal(size=(node_count, 3)), rng.normal(0, 0.45, (node_count, 3))
    directions = normalize_vectors(airways.nodes_mm - airways.nodes_mm[airways.parents])
    for _ in range(20):  # each pass propagates the normals by one generation
        normals = normalize_vectors(project_perpendicular(normals[airways.parents] + drift, directions))
    offsets_mm = 1.2 * airways.radii_mm + radii + rng.exponential(0.7, node_count)
    return Branching(airways.nodes_mm + normals * offsets_mm[:, None], airways.parents, radii)


def _build_central_airways(scale: np.ndarray, rng: np.random.Generator) -> Branching:
    names = list(CENTRAL_AIRWAYS)
    parents = np.array([names.index(parent) for parent, _, _ in CENTRAL_AIRWAYS.values()])
    nodes = np.array([end for _, end, _ in CENTRAL_AIRWAYS.values()]) + rng.normal(0, 1.6, (len(names), 3))
    radii = np.array([radius for _, _, radius in CENTRAL_AIRWAYS.values()]) * rng.uniform(0.88, 1.12, len(names))
    return Branching(scale * (nodes - nodes[1]), parents, radii * rng.uniform(0.75, 1.2))


def _build_central_veins(scale: np.ndarray, rng: np.random.Generator) -> Branching:
    parents, nodes, radii = map(np.array, zip(*CENTRAL_VEINS, strict=True))
    return Branching(scale * (nodes + rng.normal(0, 2, nodes.shape)), parents, radii * rng.uniform(0.8, 1.15))


def _perturb_cross_sections(tubes: Tubes, max_flattening: np.ndarray, rng: np.random.Generator) -> Tubes:
    """Flatten both halves of each branch equally, and widen or narrow its midpoint."""
    branch_count = len(tubes.ends) // 2
    factors = np.where(
        rng.random(branch_count) < 0.06, rng.uniform(0.55, 0.8, branch_count), rng.uniform(0.88, 1.15, branch_count)
    )
    radii = tubes.radii.copy()
    radii[:branch_count, 1] = radii[branch_count:, 0] = radii[branch_count:, 0] * factors
    short_axes = normalize_vectors(
        project_perpendicular(np.tile(rng.normal(size=(branch_count, 3)), (2, 1)), tubes.directions)
    )
    return Tubes(tubes.ends, radii, short_axes * np.tile(rng.uniform(0, max_flattening)[:, None], (2, 1)))


def _build_esophagus(scale: np.ndarray, trachea_radius_mm: float, rng: np.random.Generator) -> tuple[Tubes, Tubes]:
    """Return the wall and the air pockets."""
    z = np.arange(135.0, -190, -8)
    lateral_shift = np.sin(z / rng.uniform(20, 50) + rng.uniform(0, 6))
    path = scale * np.column_stack([-5 + 4 * lateral_shift, 0.16 * z.clip(0), z])
    air_mm = (rng.uniform(-1, 4) + 2 * np.sin(z / rng.uniform(6, 25)) + rng.normal(0, 0.8, len(z))).clip(0.1)
    path[:, 1] -= 1.25 * trachea_radius_mm + rng.uniform(2.5, 5) + air_mm
    air = Tubes.from_polyline(path + rng.normal(0, 0.6, path.shape), air_mm)
    flattening = rng.normal((0, 0.6, 0), (0.4, 0.3, 0), (len(z) - 1, 3))
    pockets = Tubes(air.ends, air.radii, flattening)[air.radii.max(1) > 0.5]
    return Tubes.from_polyline(path, 1.2 * air_mm + rng.uniform(2.5, 5)), pockets


def _build_blobs(centers_mm: np.ndarray, radius_range_mm: tuple[float, float], rng: np.random.Generator) -> Tubes:
    radii = rng.uniform(*radius_range_mm, (len(centers_mm), 1)) * rng.uniform(0.7, 1, (len(centers_mm), 2))
    return Tubes.from_circular(
        centers_mm[:, None] + 0.5 * radii[..., None] * rng.normal(size=(len(centers_mm), 2, 3)), radii
    )
