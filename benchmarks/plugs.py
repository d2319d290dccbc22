"""Occludes segmental bronchi with 5 mm mucus plugs, and checks that the distal tree is found and the gap is marked."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from scipy import ndimage

from scripts.io.nifti_writer import save_nifti
from scripts.simulation.anatomy import CENTRAL_AIRWAYS
from scripts.simulation.scanner import Scanner
from scripts.simulation.scans import SimulatedScan, simulate_scan

from .checks import Check, check_minimum, run_inference

PLUG_LENGTH_MM, MUCUS_HU = 5, 30
BRONCHI_BY_SEED = {
    3020: ("RB1", "RB4", "RB8", "LB3", "LB6", "LB10"),
    3021: ("RB3", "RB6", "RB10", "LB1+2", "LB4", "LB9"),
}
LPS_TO_RAS = (-1, -1, 1)


class Plug(NamedTuple):
    """A mucus plug in a simulated scan.

    Attributes:
        center_mm: (3,) RAS position of the plug.
        distal_voxels: (N, 3) indices of the true lumen distal to the plug.
        target_mm: (3,) RAS position in that lumen, about 20 mm from the plug.
    """

    center_mm: np.ndarray
    distal_voxels: np.ndarray
    target_mm: np.ndarray


def insert_plug(hu: np.ndarray, scan: SimulatedScan, bronchus: str) -> Plug:
    """Write a cylindrical plug, with the scanner's blur, into `hu` at the middle of `bronchus`.

    Raises:
        SystemExit: if the plug does not occlude the bronchus.
    """
    airways, start_mm = scan.chest.airways, scan.chest.landmarks_mm[CENTRAL_AIRWAYS[bronchus][0]]
    tube_index = np.linalg.norm(airways.ends[:, 1] - scan.chest.landmarks_mm[bronchus], axis=1).argmin()
    center_mm, end_mm = airways.ends[tube_index]
    direction = (end_mm - start_mm) / np.linalg.norm(end_mm - start_mm)
    corner = np.rint(apply_affine(np.linalg.inv(scan.affine), center_mm)).astype(int) - 12
    box = tuple(map(slice, corner, corner + 25))
    offsets_mm = apply_affine(scan.affine, np.moveaxis(np.indices((25, 25, 25)), 0, -1) + corner) - center_mm
    in_radius = np.linalg.norm(np.cross(offsets_mm, direction), axis=-1) < 1.3 * airways.radii[tube_index, 0] + 0.8
    occupancy = in_radius * (0.5 + (PLUG_LENGTH_MM / 2 - abs(offsets_mm @ direction)) / Scanner().pixel_mm).clip(0, 1)
    blurred_occupancy = ndimage.gaussian_filter(occupancy, Scanner().blur_mm / voxel_sizes(scan.affine))
    hu[box] += np.rint(blurred_occupancy * (MUCUS_HU - hu[box])).astype(hu.dtype)

    lumen = scan.label.copy()
    lumen[box] &= occupancy < 0.5
    components = ndimage.label(lumen, np.ones((3, 3, 3)))[0]
    distal_component = components[tuple(np.rint(apply_affine(np.linalg.inv(scan.affine), end_mm)).astype(int))]
    distal_voxels = np.argwhere(components == distal_component)
    if len(distal_voxels) > lumen.sum() / 4:
        raise SystemExit(f"the plug does not occlude {bronchus}")
    points_mm = apply_affine(scan.affine, distal_voxels)
    return Plug(center_mm, distal_voxels, points_mm[abs(np.linalg.norm(points_mm - center_mm, axis=1) - 20).argmin()])


def check_plugs(output_directory: Path, options: Sequence[str]) -> Iterator[Check]:
    """Segment each simulated chest with and without its plugs, and yield three checks per plug."""
    print("| Bronchus | Distal lumen, relative to no plug | Bridged, mm | Route marked |\n|---|---|---|---|")
    for seed, bronchi in BRONCHI_BY_SEED.items():
        scan, directory = simulate_scan(seed), output_directory / f"plugs-{seed}"
        plugged_hu = scan.hu.copy()
        plugs = [insert_plug(plugged_hu, scan, bronchus) for bronchus in bronchi]
        directory.mkdir(parents=True, exist_ok=True)
        targets = ";".join("RAS:" + ",".join(map(str, plug.target_mm.round(1))) for plug in plugs)
        cases = (("open", scan.hu, ("--outputs", "mask")), ("plugged", plugged_hu, ("--targets", targets)))
        masks = []
        for case, hu, case_options in cases:
            save_nifti(hu, scan.affine, directory / f"{case}.nii")
            run_inference(directory / f"{case}.nii", directory / case, *case_options, *options)
            masks.append(np.asarray(nib.Nifti1Image.from_filename(directory / case / case / "airway.nii.gz").dataobj))
        tree, routes = (
            json.loads((directory / "plugged" / "plugged" / name).read_text()) for name in ("tree.json", "routes.json")
        )
        for bronchus, plug, target in zip(bronchi, plugs, routes["targets"], strict=True):
            unplugged_count, plugged_count = (int(mask[tuple(plug.distal_voxels.T)].sum()) for mask in masks)
            bridged_mm, is_route_marked = _measure_bridged_length(tree, plug), bool(target["routes"][0]["bridged"])
            cells = (
                bronchus,
                f"{plugged_count / unplugged_count:.0%}",
                f"{bridged_mm:.1f}",
                "yes" if is_route_marked else "no",
            )
            print(f"| {' | '.join(cells)} |", flush=True)
            yield check_minimum(
                f"{bronchus}: >= 90% of the distal lumen is found", plugged_count, 0.9 * unplugged_count
            )
            yield check_minimum(f"{bronchus}: bridged_mm >= {PLUG_LENGTH_MM / 2}", bridged_mm, PLUG_LENGTH_MM / 2)
            yield Check(f"{bronchus}: the route is marked as bridged", is_route_marked)


def _measure_bridged_length(tree: dict, plug: Plug) -> float:
    """Sum `bridged_mm` over the branches with a bridged point within `PLUG_LENGTH_MM` of the plug's center."""
    bridged_mm = 0.0
    for branch in tree["branches"]:
        distances_mm = np.linalg.norm(np.array(branch["points"]) * LPS_TO_RAS - plug.center_mm, axis=1)
        if (distances_mm[branch["bridged"]] < PLUG_LENGTH_MM).any():
            bridged_mm += branch["bridged_mm"]
    return bridged_mm
