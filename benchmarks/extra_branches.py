"""Draws a montage of randomly sampled branches that the ATM'22 baseline's mask lacks, for visual review."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import KDTree

BRANCHES_PER_SCAN, COLUMN_COUNT = 20, 3
# Minimum fraction of an extra branch's centerline that is over `EXTRA_DISTANCE_MM` from the baseline's mask.
MIN_EXTRA_FRACTION, EXTRA_DISTANCE_MM = 0.8, 2
VIEW_PIXELS, VIEW_SIZE_MM, WINDOW_HU = 96, 12, (-1020, -520)
SLAB_OFFSETS_MM, SMOOTHING_MM = np.linspace(-1.5, 1.5, 5), 0.4  # slab averaging and smoothing reduce noise


def draw_extra_branches(data_directory: Path, result_directory: Path, cases: Sequence[str], image_path: Path) -> None:
    """Save a montage with one numbered strip per sampled branch.

    A strip has CT cross-sections at 30, 50 and 70% of the branch's length, then a longitudinal section. Ticks at the
    edges point to the centerline, so nothing covers the lumen. "W" marks a branch that is in WingsNet's mask.
    """
    strips = [strip for case in cases for strip in _render_strips(data_directory, result_directory, case)]
    width, height = strips[0][0].width + 12, VIEW_PIXELS + 4
    montage = Image.new("RGB", (COLUMN_COUNT * width, -(-len(strips) // COLUMN_COUNT) * height))
    for index, (strip, is_in_wingsnet) in enumerate(strips):
        ImageDraw.Draw(strip).text(
            (2, 0), f"{index + 1}{' W' * is_in_wingsnet}", "yellow", stroke_width=1, stroke_fill="black"
        )
        montage.paste(strip, (index % COLUMN_COUNT * width, index // COLUMN_COUNT * height))
    montage.save(image_path)


def _render_strips(data_directory: Path, result_directory: Path, case: str) -> Iterator[tuple[Image.Image, bool]]:
    ct, *masks = (
        nib.Nifti1Image.from_filename(data_directory / subdirectory / f"{case}.nii.gz")
        for subdirectory in ("ct", "peer", "wingsnet")
    )
    hu = ndimage.gaussian_filter(ct.get_fdata(dtype=np.float32), SMOOTHING_MM / voxel_sizes(ct.affine))
    baseline_kd_tree, wingsnet_kd_tree = (
        KDTree(apply_affine(mask.affine, np.argwhere(np.asarray(mask.dataobj)))) for mask in masks
    )
    branches = json.loads((result_directory / case / "tree.json").read_text())["branches"]
    centerlines = [np.array(branch["points"]) * (-1, -1, 1) for branch in branches if branch["generation"]]
    extra_centerlines = [
        centerline
        for centerline in centerlines
        if np.mean(baseline_kd_tree.query(centerline)[0] > EXTRA_DISTANCE_MM) >= MIN_EXTRA_FRACTION
    ]
    for index in np.random.default_rng(0).choice(len(extra_centerlines), BRANCHES_PER_SCAN, replace=False):
        views = [
            _render_view(hu, ct.affine, extra_centerlines[index], fraction, is_longitudinal)
            for fraction, is_longitudinal in ((0.3, False), (0.5, False), (0.7, False), (0.5, True))
        ]
        wingsnet_fraction = np.mean(wingsnet_kd_tree.query(extra_centerlines[index])[0] <= EXTRA_DISTANCE_MM)
        yield Image.fromarray(np.hstack(views)), bool(wingsnet_fraction >= MIN_EXTRA_FRACTION)


def _render_view(
    hu: np.ndarray, affine: np.ndarray, centerline: np.ndarray, fraction: float, is_longitudinal: bool
) -> np.ndarray:
    """Return the RGB section at `fraction` of an (N, 3) centerline in RAS mm."""
    center = centerline[round(fraction * (len(centerline) - 1))]
    neighbors = centerline[np.linalg.norm(centerline - center, axis=1) <= (8 if is_longitudinal else 3)]
    tangent, normal, binormal = np.linalg.svd(neighbors - neighbors.mean(0))[2]
    row_axis, column_axis, slab_axis = (
        (2 * tangent, 2 * normal, binormal / 5) if is_longitudinal else (normal, binormal, tangent)
    )
    offsets_mm = np.linspace(-VIEW_SIZE_MM / 2, VIEW_SIZE_MM / 2, VIEW_PIXELS)
    plane_mm = center + offsets_mm[:, None, None] * row_axis + offsets_mm[:, None] * column_axis
    slab_mm = plane_mm + SLAB_OFFSETS_MM[:, None, None, None] * slab_axis
    voxels = np.moveaxis(apply_affine(np.linalg.inv(affine), slab_mm), -1, 0)
    gray = np.interp(ndimage.map_coordinates(hu, voxels, np.float32, order=1).mean(0), WINDOW_HU, (0, 255))
    view, center_pixel = np.stack([gray] * 3, -1).astype(np.uint8), VIEW_PIXELS // 2
    view[center_pixel, :14] = view[center_pixel, -14:] = view[:14, center_pixel] = view[-14:, center_pixel] = (
        255,
        60,
        60,
    )
    return view
