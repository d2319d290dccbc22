"""Simulated chests as files, for the demo and for validation."""

from pathlib import Path

import numpy as np

from ..io.nifti_writer import save_nifti
from .scans import simulate_scan


def write_simulated_case(seed: int, directory: str | Path, bounds_mm: np.ndarray | None = None) -> dict[str, str]:
    """Write `ct.nii.gz` and `true_airway.nii.gz` of chest `seed` to `directory`, within `bounds_mm` if given.

    Returns:
        A datalist entry with the keys "case", "image" and "label".
    """
    scan, directory = simulate_scan(seed, bounds_mm=bounds_mm), Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    image_path, label_path = directory / "ct.nii.gz", directory / "true_airway.nii.gz"
    save_nifti(scan.hu, scan.affine, image_path)
    save_nifti(scan.label.astype(np.uint8), scan.affine, label_path)
    return {"case": directory.name, "image": str(image_path), "label": str(label_path)}
