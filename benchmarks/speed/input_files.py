"""Write the input files of the speed benchmarks.

Call these functions in a subprocess. They import NumPy and PyTorch lazily, because a measured process inherits the
peak memory of its parent.
"""

from pathlib import Path
from typing import Any


def write_series(source: Path, directory: Path, slice_count: int | None = None) -> Path:
    """Write an axial scan as uncompressed DICOM, resampled to `slice_count` slices if given. Returns `directory`."""
    import numpy as np

    from scripts.io.scan import read_scan

    from ..dicom_writer import build_dicom_slices, write_dicom_slices

    scan = read_scan(source)
    lps_steps_mm, source_slice_count = np.diag(scan.affine)[:3] * (-1, -1, 1), scan.hu.shape[2]
    slice_count = slice_count or source_slice_count
    slices = build_dicom_slices(
        scan.hu.T[np.arange(slice_count) * source_slice_count // slice_count].T,
        step_mm=(0, 0, lps_steps_mm[2] * source_slice_count / slice_count),
        ImageOrientationPatient=[np.sign(lps_steps_mm[0]), 0, 0, 0, np.sign(lps_steps_mm[1]), 0],
        PixelSpacing=np.abs(lps_steps_mm[1::-1]).round(6).tolist(),
    )
    write_dicom_slices(directory, slices)
    return directory


def write_phantoms(directory: Path, scan_count: int) -> dict[str, Any]:
    """Write `scan_count` phantoms into `directory / "scans"`; every tenth has no trachea.

    Returns:
        The `subprocess.run` arguments that segment them into `directory / "out"` with a stub network.
    """
    from ..chest_phantom import build_command, create_small_chest, save_scan

    valid_scan = save_scan(directory / "valid.nii")
    invalid_scan = save_scan(directory / "no_trachea.nii", create_small_chest()[:, :, :40])
    (directory / "scans").mkdir()
    for index in range(scan_count):
        (directory / "scans" / f"{index}.nii").hardlink_to(valid_scan if index % 10 else invalid_scan)
    return build_command(directory / "scans", directory / "out")


def write_uncropped_pair(data_directory: Path, directory: Path) -> tuple[Path, Path]:
    """Write the AeroPath prediction and reference, padded to the grid of a full scan. Returns their paths."""
    from ..scoring import get_aeropath_paths, write_padded_mask

    prediction, reference = get_aeropath_paths(data_directory)
    return write_padded_mask(prediction, directory), write_padded_mask(reference, directory)
