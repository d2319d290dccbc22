"""Robustness of the segmentation to mirroring, rotation, noise, a smooth kernel and thick slices."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from .checks import Check, check_minimum, print_header, print_row, run_inference
from .judge_mask import Centreline

HELD_OUT_CASES = ("nsclcrg-r01-001", "rider-1225316081")
MIN_LENGTH_RATIOS = {"mirrored": 0.9, "rotated": 0.9, "noisy": 0.9, "smoothed": 0.9, "thickened": 0.6}
MIN_BRANCH_RATIOS = {"noisy": 0.85, "smoothed": 0.85}
ROTATION_DEG, NOISE_HU, SMOOTHING_PIXELS, THICK_SLICE_MM = 10, 50, 0.8, 2.5
TOLERANCE_MM = 2
MAX_ADDED_VOLUME_ML = 5  # new terminal branches add 1 to 2 ml; a leak adds more


def perturb_scan(
    hu: np.ndarray, spacing_mm: np.ndarray, perturbation: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply a perturbation, named by a key of `MIN_LENGTH_RATIOS`, to an (X, Y, Z) scan on RAS axes.

    Returns:
        The int16 HU, their (3,) spacing in mm, and the (4, 4) transform from original to perturbed positions in mm.
    """
    extent_mm, transform = (np.array(hu.shape) - 1) * spacing_mm, np.eye(4)
    if perturbation == "mirrored":
        hu, transform = hu[::-1], from_matvec(np.diag([-1.0, 1, 1]), (extent_mm[0], 0, 0))
    elif perturbation == "rotated":  # about an axis oblique to all three image axes
        rotation = Rotation.from_rotvec(np.radians(ROTATION_DEG) * np.ones(3) / 3**0.5).as_matrix()
        transform, scale = from_matvec(rotation, extent_mm / 2 - rotation @ extent_mm / 2), np.diag([*spacing_mm, 1])
        hu = ndimage.affine_transform(hu, np.linalg.inv(transform @ scale) @ scale, order=3, cval=-1024)
    elif perturbation == "noisy":
        hu = hu + NOISE_HU * np.random.default_rng(0).standard_normal(hu.shape, np.float32)
    elif perturbation == "smoothed":
        hu = ndimage.gaussian_filter(hu, (SMOOTHING_PIXELS, SMOOTHING_PIXELS, 0))
    else:
        input_edges, output_edges = (
            np.arange(int(hu.shape[2] * spacing_mm[2] / slice_mm) + 1) * slice_mm
            for slice_mm in (spacing_mm[2], THICK_SLICE_MM)
        )
        overlap_mm = np.minimum.outer(input_edges[1:], output_edges[1:]) - np.maximum.outer(
            input_edges[:-1], output_edges[:-1]
        )
        hu = hu[..., : len(overlap_mm)] @ (overlap_mm.clip(0) / THICK_SLICE_MM).astype(np.float32)
        transform[2, 3] = (spacing_mm[2] - THICK_SLICE_MM) / 2
        spacing_mm = np.array([*spacing_mm[:2], THICK_SLICE_MM])
    return np.rint(hu).astype(np.int16), spacing_mm, transform


def check_perturbations(data_directory: Path, output_directory: Path, options: Sequence[str]) -> Iterator[Check]:
    """Segment each held-out scan with and without each perturbation, and check the retained length and leakage."""
    scan_directory, result_directory = output_directory / "perturbed", output_directory / "perturbed-masks"
    scan_directory.mkdir(parents=True, exist_ok=True)
    transforms = {}
    for case in HELD_OUT_CASES:
        image = nib.as_closest_canonical(nib.load(data_directory / "ct" / f"{case}.nii.gz"))
        hu, spacing_mm = image.get_fdata(dtype=np.float32), voxel_sizes(image.affine)
        _save_scan(hu.astype(np.int16), spacing_mm, scan_directory / f"{case}.nii")
        for perturbation in MIN_LENGTH_RATIOS:
            perturbed_hu, perturbed_spacing_mm, transforms[case, perturbation] = perturb_scan(
                hu, spacing_mm, perturbation
            )
            _save_scan(perturbed_hu, perturbed_spacing_mm, scan_directory / f"{case}-{perturbation}.nii")
    run_inference(scan_directory, result_directory, "--outputs", "mask", *options)

    print_header("Scan", "Perturbation", "Length ratio", "Branch ratio", "Centerline recall", "Added volume, ml")
    for case in HELD_OUT_CASES:
        centerline, lumen_mm, _ = _read_airway(result_directory / case)
        for perturbation, min_ratio in MIN_LENGTH_RATIOS.items():
            transform = transforms[case, perturbation]
            perturbed_centerline, perturbed_lumen_mm, voxel_ml = _read_airway(
                result_directory / f"{case}-{perturbation}"
            )
            recall = _is_near_lumen(apply_affine(transform, centerline.points), perturbed_lumen_mm).mean()
            added_ml = (~_is_near_lumen(perturbed_lumen_mm, apply_affine(transform, lumen_mm))).sum() * voxel_ml
            length_ratio = perturbed_centerline.length / centerline.length
            branch_ratio = perturbed_centerline.branches / centerline.branches
            percentages = (f"{ratio:.0%}" for ratio in (length_ratio, branch_ratio, recall))
            print_row(case, perturbation, *percentages, f"{added_ml:.1f}")
            if minimum := MIN_BRANCH_RATIOS.get(perturbation):
                yield check_minimum(f"{case}, {perturbation}: branch ratio >= {minimum}", branch_ratio, minimum)
            yield check_minimum(f"{case}, {perturbation}: length ratio >= {min_ratio}", length_ratio, min_ratio)
            yield Check(f"{case}, {perturbation}: no leak", added_ml < MAX_ADDED_VOLUME_ML)


def _save_scan(hu: np.ndarray, spacing_mm: np.ndarray, path: Path) -> None:
    nib.save(nib.Nifti1Image(hu, np.diag([*spacing_mm, 1])), path)


def _read_airway(case_directory: Path) -> tuple[Centreline, np.ndarray, float]:
    """Return a result's centerline, the (N, 3) positions of its voxels in mm, and the voxel volume in ml."""
    image = nib.Nifti1Image.from_filename(case_directory / "airway.nii.gz")
    mask, spacing_mm = np.asarray(image.dataobj) > 0, voxel_sizes(image.affine)
    return Centreline(mask, spacing_mm), np.argwhere(mask) * spacing_mm, spacing_mm.prod() / 1000


def _is_near_lumen(points_mm: np.ndarray, lumen_mm: np.ndarray) -> np.ndarray:
    return KDTree(lumen_mm).query(points_mm)[0] <= TOLERANCE_MM
