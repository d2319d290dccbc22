"""Check the vessels on simulated chests, and the stability of the lung volume on real scans.

    python -m benchmarks.lungs_and_vessels DATA [--parts vessels filters volume]

`filters` compares the method with scikit-image's filters and a threshold. Exits with status 1 if a target is missed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial import KDTree
from skimage import filters

from scripts.io.masks import Mask, read_mask
from scripts.io.oriented_scan import OrientedScan, load_scan, orient_scan
from scripts.segmentation.lung_segmentation import Lungs
from scripts.segmentation.vessels import Vessels, segment_vessels
from scripts.simulation.anatomy import GREAT_VESSELS
from scripts.simulation.scanner import Scanner
from scripts.simulation.scans import SimulatedScan, simulate_scan
from scripts.simulation.tissue import Tissues
from scripts.utils.coordinates import Grid
from scripts.utils.morphology import dilate_mask
from scripts.utils.sparse_voxels import find_voxels

from .checks import Check, build_parser, check_minimum, print_header, print_row, run_parts
from .perturbed import HELD_OUT_CASES, perturb_scan

PLAIN, CONTRAST = Tissues(septa=0.15), Tissues(septa=0.15, blood_hu=300)
# name: (seeds, tissues, scanner). Only the first two have a target. No parameter was fitted to these seeds.
PROTOCOLS = {
    "No contrast": ((3005, 3006), PLAIN, Scanner()),
    "Contrast": ((3005, 3006), CONTRAST, Scanner()),
    "Slices of 2.5 mm": ((3005,), PLAIN, Scanner(slice_step_mm=2.5, slice_thickness_mm=2.5)),
    "Noise of 90 HU, thick walls": ((3005,), replace(PLAIN, wall_scale=1.3), Scanner(sharpening=0.8, noise_hu=90)),
}
MIN_RADIUS_MM, MIN_PERCENT = 1.0, 90
FILTER_BOUNDS_MM, FILTER_SIGMAS = np.array([(40, -45, -85), (140, 30, -10)]), (1, 2, 4)
THIN_CASES = ("lidc-0002", "lidc-0004", "lungx-ct004", *HELD_OUT_CASES)
MAX_VOLUME_CHANGE_PERCENT = 1


def segment_simulated_scan(simulated: SimulatedScan, lungs: np.ndarray | None = None) -> tuple[Vessels, float]:
    """Return the vessels, given the true airways and any `lungs`, and their CPU time in seconds."""
    scan = OrientedScan(simulated.hu, simulated.affine, Grid(simulated.hu.shape, simulated.affine), 0)
    lungs = Lungs(scan, Mask(simulated.label > 0, scan.affine)).mask if lungs is None else lungs
    airway_voxels, start = find_voxels(simulated.label), process_time()
    return segment_vessels(scan, lungs, airway_voxels), process_time() - start


def score_vessels(vessels: Vessels, simulated: SimulatedScan) -> tuple[float, float, float, float]:
    """Return three percentages and the median error of the diameter in mm.

    The percentages are the recall and the precision for vessels of `MIN_RADIUS_MM`, and the precision for all.
    Recall counts the true centerline in the true lungs. Precision counts the skeleton within a true vessel, or within
    1 mm of the axis of one.
    """
    points_mm, radii_mm, lengths_mm = simulated.chest.vessels.sample_centerlines(0.5)
    voxels = np.rint(apply_affine(np.linalg.inv(simulated.affine), points_mm)).astype(int)
    is_counted = ((voxels >= 0) & (voxels < vessels.mask.shape)).all(1) & (radii_mm >= MIN_RADIUS_MM)
    # The simulator draws the aorta and the vena cava over the outline of the lungs, but they are not pulmonary.
    segment_counts = [len(points) - 1 for points, _ in GREAT_VESSELS]  # they come last, and these two first
    systemic = np.arange(sum(segment_counts[:2])) - sum(segment_counts)
    systemic_points_mm = simulated.chest.vessels[systemic].sample_centerlines(0.5)[0]
    is_counted &= KDTree(systemic_points_mm).query(points_mm, distance_upper_bound=1e-6)[0] > 1e-6
    is_counted &= simulated.chest.thorax.compute_lung_distance_mm(points_mm) < 0
    recall = np.average(vessels.mask[tuple(voxels[is_counted].T)], weights=lengths_mm[is_counted])
    distances_mm, nearest = KDTree(points_mm).query(apply_affine(simulated.affine, vessels.centerline_voxels), 12)
    is_true = (distances_mm <= radii_mm[nearest].clip(1)).any(1)
    measured_mm, true_mm = vessels.radius_mm[tuple(vessels.centerline_voxels.T)], radii_mm[nearest[:, 0]]
    error_mm = 2 * np.median((measured_mm - true_mm)[is_true & (true_mm >= MIN_RADIUS_MM)])
    return 100 * recall, 100 * is_true[measured_mm >= MIN_RADIUS_MM].mean(), 100 * is_true.mean(), error_mm


def check_vessels(_: Path, _options: Sequence[str]) -> Iterator[Check]:
    """Score the vessels of whole simulated chests."""
    print_header("Scan", "Seed", "Recall", "Precision", "Precision, any size", "Diameter error (mm)", "CPU (s)")
    for index, (name, (seeds, tissues, scanner)) in enumerate(PROTOCOLS.items()):
        for seed in seeds:
            simulated = simulate_scan(seed, tissues=tissues, scanner=scanner)
            vessels, seconds = segment_simulated_scan(simulated)
            scores = score_vessels(vessels, simulated)
            print_row(name, seed, *(f"{value:.1f}" for value in (*scores, seconds)))
            if index < 2:
                yield check_minimum(f"{name}, {seed}: recall >= {MIN_PERCENT}", scores[0], MIN_PERCENT)
                yield check_minimum(f"{name}, {seed}: precision >= {MIN_PERCENT}", scores[1], MIN_PERCENT)


def compare_filters(_: Path, _options: Sequence[str]) -> Iterator[Check]:
    """Score each filter at its best threshold, in the true lungs and outside 1.1 mm of the airways."""
    options = {"sigmas": FILTER_SIGMAS, "black_ridges": False}
    methods = {name: partial(getattr(filters, name), **options) for name in ("frangi", "sato", "meijering")}
    methods["HU threshold"] = partial(ndimage.gaussian_filter, sigma=0.6)
    print_header("Scan", "Method", "Recall", "Precision, any size", "CPU (s)")
    for name, tissues in (("No contrast", PLAIN), ("Contrast", CONTRAST)):
        simulated = simulate_scan(3007, tissues=tissues, scanner=Scanner(slice_step_mm=0.8), bounds_mm=FILTER_BOUNDS_MM)
        points_mm = apply_affine(simulated.affine, np.moveaxis(np.indices(simulated.hu.shape), 0, -1))
        lungs = simulated.chest.thorax.compute_lung_distance_mm(points_mm) < -0.5
        vessels, seconds = segment_simulated_scan(simulated, lungs)
        own_scores = score_vessels(vessels, simulated)[::2]
        print_row(name, "This method", *(f"{value:.1f}" for value in (*own_scores, seconds)))
        region = lungs & ~dilate_mask(simulated.label, vessels.spacing_mm, 1.1)
        for method_name, apply_filter in methods.items():
            start = process_time()
            response = apply_filter(simulated.hu.astype(np.float32))
            seconds = process_time() - start
            masks = (region & (response > level) for level in np.percentile(response[region], (90, 93, 95, 96.5, 98)))
            scores = max((score_vessels(replace(vessels, mask=mask), simulated)[::2] for mask in masks), key=min)
            print_row(name, method_name, *(f"{value:.1f}" for value in (*scores, seconds)))
            yield Check(f"{name}: better than {method_name}", min(own_scores) > min(scores))


def check_lung_volume(data_directory: Path, _options: Sequence[str]) -> Iterator[Check]:
    """Compare the lung volume of thin scans with that of their degraded copies, given the baseline's airways."""
    print_header("Scan", "Volume (ml)", "Smoothed (%)", "Noisy (%)", "CPU (s)")
    for case in THIN_CASES:
        scan = orient_scan(load_scan(data_directory / "ct" / f"{case}.nii.gz", 0))
        airways, start = read_mask(data_directory / "peer" / f"{case}.nii.gz"), process_time()
        voxel_count, seconds = np.count_nonzero(Lungs(scan, airways).mask), process_time() - start
        copies = (replace(scan, hu=perturb_scan(scan.hu, scan.spacing_mm, name)[0]) for name in ("smoothed", "noisy"))
        changes = [100 * (np.count_nonzero(Lungs(copy, airways).mask) / voxel_count - 1) for copy in copies]
        volume_ml = voxel_count * scan.spacing_mm.prod() / 1000
        print_row(case, round(volume_ml), *(f"{change:+.2f}" for change in changes), f"{seconds:.2f}")
        yield Check(
            f"{case}: volume within {MAX_VOLUME_CHANGE_PERCENT}%", max(map(abs, changes)) <= MAX_VOLUME_CHANGE_PERCENT
        )


if __name__ == "__main__":
    parts = {"vessels": check_vessels, "filters": compare_filters, "volume": check_lung_volume}
    run_parts(parts, build_parser(__doc__, parts, "data").parse_args())
