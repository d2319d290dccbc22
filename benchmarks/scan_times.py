"""Check that no scan is slow for the size of its tree: real scans, and copies with added cysts and consolidation.

    python -m benchmarks.scan_times SCAN... [--diseases cysts consolidation]

Each NIfTI scan is segmented from an array to a mask in one warm process. Run it on an idle machine.
Exits with status 1 if a tree of over 1 m takes more than twice the median seconds per meter of centerline.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes
from scipy.spatial import KDTree

from scripts import Segmenter
from scripts.io.formats import strip_extension
from scripts.simulation.lesions import add_cysts, add_opacity
from scripts.utils.sparse_voxels import find_voxels

from .checks import Check, exit_if_missed, print_header, print_row
from .judge_mask import Centreline
from .replay import load_image

# The simulator, its number of regions, and its passes over each. One pass of `add_opacity` is usually ground glass.
DISEASES = {"cysts": (add_cysts, 12, 1), "consolidation": (add_opacity, 4, 5)}
REGION_RADIUS_MM, REGION_BORDER_MM = 45, 8
MIN_LENGTH_M, MAX_RATIO = 1, 2


def add_disease(image: nib.Nifti1Image, mask: np.ndarray, disease: str) -> nib.Nifti1Image:
    """Return a copy of `image` with one of `DISEASES` in balls around distal points of the airway `mask`."""
    (simulate, region_count, pass_count), rng = DISEASES[disease], np.random.default_rng(0)
    hu, spacing_mm, voxels = np.array(image.dataobj), voxel_sizes(image.affine), find_voxels(mask)
    tree = KDTree(voxels * spacing_mm)
    samples = rng.choice(voxels, 200 * region_count)
    # Terminal branches have the fewest airway voxels around them.
    neighbor_counts = tree.query_ball_point(samples * spacing_mm, 5, return_length=True)
    radius = (REGION_RADIUS_MM / spacing_mm).astype(int)
    for center in rng.choice(samples[neighbor_counts <= np.percentile(neighbor_counts, 10)], region_count):
        box = tuple(map(slice, (center - radius).clip(0), np.minimum(center + radius, hu.shape)))
        distance_mm = np.sqrt(sum(((np.ogrid[box][axis] - center[axis]) * spacing_mm[axis]) ** 2 for axis in range(3)))
        region = hu[box].astype(np.float32)
        for _ in range(pass_count):
            region = simulate(region, mask[box], float(spacing_mm.prod() ** (1 / 3)), rng)
        weights = ((REGION_RADIUS_MM - distance_mm) / REGION_BORDER_MM).clip(0, 1)
        hu[box] = np.rint(hu[box] + weights * (region - hu[box]))
    return nib.Nifti1Image(hu, image.affine)


def measure_scan(segmenter: Segmenter, image: nib.Nifti1Image) -> tuple[np.ndarray, float, float]:
    """Return the mask of `image`, the seconds that it took, and the length of its centerline in meters."""
    start_time = time.perf_counter()
    mask = np.asarray(segmenter.segment(image, tree=False).mask.dataobj)
    seconds, mask = time.perf_counter() - start_time, mask > 0
    return mask, seconds, Centreline(mask, voxel_sizes(image.affine)).length / 1000


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan_paths", type=Path, nargs="+", metavar="SCAN")
    parser.add_argument("--diseases", nargs="*", choices=list(DISEASES), default=list(DISEASES))
    arguments, segmenter, rates = parser.parse_args(), Segmenter(), {}
    warnings.simplefilter("ignore")  # the cautions
    segmenter.segment(arguments.scan_paths[0], tree=False)  # start-up
    print_header("Scan", "Seconds", "Centerline, m", "Seconds per meter")

    def report_scan(name: str, image: nib.Nifti1Image) -> np.ndarray:
        mask, seconds, length_m = measure_scan(segmenter, image)
        print_row(name, f"{seconds:.1f}", f"{length_m:.2f}", f"{seconds / length_m:.2f}")
        if length_m > MIN_LENGTH_M:
            rates[name] = seconds / length_m
        return mask

    for path in arguments.scan_paths:
        case, image = strip_extension(path.name), load_image(path)
        mask = report_scan(case, image)
        for disease in arguments.diseases:
            report_scan(f"{case} with {disease}", add_disease(image, mask, disease))
    if rates:
        median = statistics.median(rates.values())
        print(f"Median: {median:.2f} s per meter. Maximum: {max(rates.values()) / median:.2f} times that.")
        exit_if_missed(
            [
                Check(f"{name}: {rate / median:.2f} times the median", rate <= MAX_RATIO * median)
                for name, rate in rates.items()
            ]
        )


if __name__ == "__main__":
    main()
