"""Measure the outlines that are grown from a point on simulated lesions.

    python -m benchmarks.lesions [--seed 200]

Five simulated chests, each with another protocol, get ten lesions each. Exits with status 1 if a target is missed.
The parameters of the growth were chosen on `--seed 0` and `--seed 100`, and three rules corrected on the default.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from skimage.measure import marching_cubes

from scripts.io.masks import Mask
from scripts.io.oriented_scan import OrientedScan
from scripts.planning import Target
from scripts.planning.lesion_finding import LesionFinding, find_lesion
from scripts.planning.neighborhood import Neighborhood
from scripts.segmentation.lung_segmentation import Lungs
from scripts.simulation.anatomy import Chest, generate_chest
from scripts.simulation.scanner import Scanner
from scripts.simulation.tissue import SOFT_TISSUE_HU, Tissues, draw_log_uniform, generate_smooth_noise, render_chest
from scripts.utils.coordinates import Grid, to_lps
from scripts.utils.resampling import respace_affine
from scripts.utils.sparse_voxels import rasterize_voxels
from scripts.utils.vectors import normalize_vectors

VOXEL_MM = 0.8
PROTOCOLS = (
    (Scanner(noise_hu=20), Tissues()),
    (Scanner(slice_step_mm=0.8, slice_thickness_mm=0.8, sharpening=0.7, noise_hu=90), Tissues(lung_hu=-900)),
    (Scanner(slice_step_mm=1.25, slice_thickness_mm=1.25, noise_hu=45), Tissues(lung_hu=-790, blood_hu=300)),
    (Scanner(slice_step_mm=2, slice_thickness_mm=2, noise_hu=60), Tissues(emphysema=0.4)),
    (Scanner(slice_step_mm=2.5, slice_thickness_mm=2.5, blur_mm=0.6, noise_hu=15), Tissues(mottle_hu=35)),
)
LESIONS_PER_CHEST = 10
LOCATIONS = ("free", "vessel", "pleura")
TYPES = ("solid", "ground_glass", "solid", "part_solid")
DIAMETERS_MM = (8, 30)
MIN_SEPARATION_MM = 55
GREAT_VESSEL_RADIUS_MM = 5
MAX_INTRUSION_MM = 1.0  # one voxel of the outline


@dataclass(frozen=True)
class TrueLesion:
    """A simulated lesion. `points_mm` are the (N, 3) RAS centers of its voxels, without its spicules."""

    location: str
    type: str
    points_mm: np.ndarray
    pleural_distance_mm: float


@dataclass(frozen=True)
class LesionScan:
    """A simulated chest with lesions."""

    chest: Chest
    lungs: Lungs
    lesions: list[TrueLesion]

    def find_lesion_at(self, point_mm: np.ndarray) -> LesionFinding:
        """Return what the planner finds at an RAS point."""
        point_mm = to_lps(point_mm, "RAS")
        neighborhood = Neighborhood.from_points(self.lungs, point_mm, 35)
        return find_lesion(Target("", tuple(point_mm)), neighborhood)


def simulate_lesion_scan(seed: int) -> LesionScan:
    """Simulate chest `seed` with `LESIONS_PER_CHEST` lesions, and the protocol at `seed` modulo their count."""
    rng, chest = np.random.default_rng([seed, 2]), generate_chest(seed)
    chest = replace(chest, soft_tissue=chest.soft_tissue[np.arange(len(chest.soft_tissue.ends) - 12)])  # its nodules
    scanner, tissues = PROTOCOLS[seed % len(PROTOCOLS)]
    low, high = chest.thorax.bounds_mm
    affine = from_matvec(VOXEL_MM * np.eye(3), low)
    hu, lumen = render_chest(chest, tissues, affine, tuple(((high - low) / VOXEL_MM).astype(int)), rng)
    coarse_points = np.moveaxis(np.mgrid[tuple(map(slice, low, high, [2.5] * 3))], 0, -1)
    pleura = KDTree(low + 2.5 * marching_cubes(chest.thorax.compute_lung_distance_mm(coarse_points), 0)[0])
    lesions: list[TrueLesion] = []
    for index in range(seed * LESIONS_PER_CHEST, (seed + 1) * LESIONS_PER_CHEST):
        location, lesion_type = LOCATIONS[index % len(LOCATIONS)], TYPES[index % len(TYPES)]
        radius_mm = draw_log_uniform(*DIAMETERS_MM, rng) / 2
        center = next(
            point
            for point in _draw_centers(chest, pleura, location, radius_mm, rng)
            if all(np.linalg.norm(point - other.points_mm.mean(0)) > MIN_SEPARATION_MM for other in lesions)
        )
        points_mm = _insert_lesion(hu, lumen, affine, chest, center, radius_mm, lesion_type, rng)
        distance_mm = pleura.query(points_mm)[0].min() - VOXEL_MM / 2
        if (wall_distance_mm := -chest.thorax.compute_lung_distance_mm(points_mm).max()) < 2:  # the mesh is too coarse
            distance_mm = max(wall_distance_mm - VOXEL_MM / 2, 0)
        lesions.append(TrueLesion(location, lesion_type, points_mm, distance_mm))
    image = scanner.acquire_scan(torch.from_numpy(hu), np.full(3, VOXEL_MM), rng).round_().short().numpy()
    affine = respace_affine(affine, scanner.spacing_mm)
    airways = rasterize_voxels(np.rint(np.argwhere(lumen) * VOXEL_MM / scanner.spacing_mm).astype(int), image.shape)
    scan = OrientedScan(np.asfortranarray(image), affine, Grid(image.shape, affine), scanner.slice_thickness_mm)
    return LesionScan(chest, Lungs(scan, Mask(airways, affine)), lesions)


def _draw_centers(
    chest: Chest, pleura: KDTree, location: str, radius_mm: float, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield centers that are nearer to the pleura than to the great vessels, which the true pleura does not enclose."""
    vessel_points, vessel_radii_mm, _ = chest.vessels.sample_centerlines(2.0)
    is_great = vessel_radii_mm > GREAT_VESSEL_RADIUS_MM
    while True:
        if location == "vessel":
            point = rng.choice(vessel_points[(vessel_radii_mm > 1) & (vessel_radii_mm < 0.5 * radius_mm)])
            point = point + 0.7 * radius_mm * normalize_vectors(rng.normal(size=3))
        else:
            point = rng.choice(chest.thorax.sample_lung_points(10, rng))
        depth_mm, index = pleura.query(point)
        if location == "pleura":
            offset, depth_mm = normalize_vectors(point - pleura.data[index]), rng.uniform(0.1, 0.8) * radius_mm
            point = pleura.data[index] + depth_mm * offset
        elif depth_mm < radius_mm + 2:
            continue
        hilum_mm = (np.linalg.norm(vessel_points - point, axis=1) - vessel_radii_mm)[is_great].min()
        if hilum_mm > max(depth_mm, radius_mm) + 5 and chest.thorax.compute_lung_distance_mm(point) < 0:
            yield point


def _insert_lesion(
    hu: np.ndarray,
    lumen: np.ndarray,
    affine: np.ndarray,
    chest: Chest,
    center: np.ndarray,
    radius_mm: float,
    lesion_type: str,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw a lobulated ellipsoid into `hu`, and return the RAS centers of its voxels. A solid one may be spiculated."""
    center_voxel = apply_affine(np.linalg.inv(affine), center)
    start, stop = ((center_voxel + sign * 2 * radius_mm / VOXEL_MM).astype(int).clip(0, hu.shape) for sign in (-1, 1))
    box = tuple(map(slice, start, stop))
    points = apply_affine(affine, np.moveaxis(np.mgrid[box], 0, -1))
    offsets = (points - center) @ Rotation.random(rng=rng).as_matrix() * np.exp(rng.uniform(-0.2, 0.2, 3))
    lobulation = generate_smooth_noise(points.shape[:3], 0.8 * radius_mm / VOXEL_MM, rng).clip(-2, 2)
    distances_mm = np.linalg.norm(offsets, axis=-1) - radius_mm * (1 + rng.uniform(0.03, 0.15) * lobulation)
    fraction = solid_fraction = (0.5 - distances_mm / VOXEL_MM).clip(0, 1)
    if lesion_type != "solid":
        texture = 1 + 0.15 * generate_smooth_noise(points.shape[:3], 3 / VOXEL_MM, rng)
        fraction = (0.5 - distances_mm / 2).clip(0, 1) * rng.uniform(0.2, 0.42) * texture
        core_mm = distances_mm + rng.uniform(0.4, 0.6) * radius_mm
        fraction = np.maximum(fraction, (0.5 - core_mm / VOXEL_MM).clip(0, 1) * (lesion_type == "part_solid"))
    elif rng.random() < 0.5:
        for direction in normalize_vectors(rng.normal(size=(20, 3))):
            along_mm = (offsets @ direction).clip(0)
            across_mm = np.linalg.norm(offsets - along_mm[..., None] * direction, axis=-1)
            spicule_radius_mm = 2 * (1 - along_mm / (1.7 * radius_mm))
            fraction = np.maximum(fraction, (0.5 + (spicule_radius_mm - across_mm) / VOXEL_MM).clip(0, 1))
    in_lung = chest.thorax.compute_lung_distance_mm(points) < 0
    hu[box] += fraction * ~lumen[box] * (SOFT_TISSUE_HU - hu[box]).clip(0) * in_lung
    return points[(solid_fraction > 0.5) & in_lung]


def measure_lesion(case: LesionScan, truth: TrueLesion, rng: np.random.Generator) -> dict[str, Any]:
    """Grow `truth` from its most central voxel and from a random one, and compare the outlines with it."""
    center = truth.points_mm[np.linalg.norm(truth.points_mm - truth.points_mm.mean(0), axis=1).argmin()]
    finding, other_finding = map(case.find_lesion_at, (center, rng.choice(truth.points_mm)))
    row: dict[str, Any] = {"location": truth.location, "type": truth.type, "in_lung": finding.in_lung}
    row["diameter_mm"] = np.cbrt(len(truth.points_mm) * 6 / np.pi) * VOXEL_MM
    for key, lesion in (("dice", finding.lesion), ("random_point_dice", other_finding.lesion)):
        overlap = lesion.contains_points(to_lps(truth.points_mm, "RAS")).sum() if lesion else 0
        row[key] = 2 * overlap / (len(truth.points_mm) + (1000 * lesion.volume_ml / VOXEL_MM**3 if lesion else 0))
    if finding.lesion:
        boundary_points = to_lps(finding.lesion.boundary_points_mm, "RAS")
        row["intrusion_mm"] = max(case.chest.thorax.compute_lung_distance_mm(boundary_points).max(), 0)
        row["pleural_error_mm"] = finding.pleural_distance_mm - truth.pleural_distance_mm
        row["found_type"] = finding.type
    return row


def report_results(rows: list[dict[str, Any]]) -> bool:
    """Print every lesion and the summary. Returns whether the targets are met."""
    for row in rows:
        print(*(f"{key}={value:.2f}" if isinstance(value, float) else f"{key}={value}" for key, value in row.items()))
    for key, values in (("location", LOCATIONS), ("type", dict.fromkeys(TYPES))):
        for value in values:
            print(f"Median Dice, {value}: {np.median([row['dice'] for row in rows if row[key] == value]):.2f}")
    found = [row for row in rows if "found_type" in row]
    dice, other_dice = (np.array([row[key] for row in rows]) for key in ("dice", "random_point_dice"))
    errors_mm, intrusion_mm = (
        np.abs([row["pleural_error_mm"] for row in found]),
        max(row["intrusion_mm"] for row in found),
    )
    print(
        f"Outlined: {len(found)} of {len(rows)}; right type: {sum(row['found_type'] == row['type'] for row in found)}"
    )
    print(f"Median Dice: {np.median(dice):.2f}; at least 0.8: {(dice >= 0.8).sum()}")
    print(f"From a random voxel: {np.median(other_dice):.2f}; within 0.02: {(abs(dice - other_dice) <= 0.02).sum()}")
    print(f"Deepest voxel in the chest wall: {intrusion_mm:.1f} mm")
    print(f"Pleura: median {np.median(errors_mm):.1f}, max {errors_mm.max():.1f} mm; over 2: {(errors_mm > 2).sum()}")
    return bool(np.median(dice) >= 0.8 and intrusion_mm <= MAX_INTRUSION_MM and errors_mm.max() <= 2)


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=200, help="the seed of the first chest")
    seed = parser.parse_args().seed
    rng, cases = np.random.default_rng(seed), map(simulate_lesion_scan, range(seed, seed + len(PROTOCOLS)))
    sys.exit(not report_results([measure_lesion(case, truth, rng) for case in cases for truth in case.lesions]))


if __name__ == "__main__":
    main()
