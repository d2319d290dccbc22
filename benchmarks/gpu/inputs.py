"""The device, files and reference masks that the checks share. Each file is created on first use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from monai.bundle import run

from scripts import Segmenter
from scripts.simulation.cases import write_simulated_case
from scripts.utils.config import get_config_path

SEED = 3_000_000  # outside the range of seeds that training uses
CENTRAL_BOUNDS_MM = [(-55, -30, -50), (55, 30, 55)]  # the trachea, and the bronchi of both hila


class Outcome(NamedTuple):
    """One row of the table: what was checked, the measured result with its target, and whether that is met."""

    workload: str
    result: str
    is_met: bool


@dataclass(frozen=True)
class Inputs:
    """The arguments of one check.

    Attributes:
        device: "cuda" or "cpu".
        scan: the scan to time. None selects a simulated chest.
        cache_directory: holds the files that all checks share.
        output_directory: an empty directory for this check alone.
        log_path: receives this check's stdout and stderr.
    """

    device: str
    scan: Path | None
    cache_directory: Path
    output_directory: Path
    log_path: Path

    @property
    def is_gpu(self) -> bool:
        """Whether the workloads have their full size, and the time targets apply."""
        return self.device == "cuda"

    def get_simulated_case(self, *, is_whole: bool = False) -> tuple[Path, Path]:
        """Return the CT's and the label's path of a simulated chest: its central region, unless `is_whole`."""
        directory = self.cache_directory / ("whole" if is_whole else "central")
        if not directory.exists():
            write_simulated_case(SEED, directory, None if is_whole else np.array(CENTRAL_BOUNDS_MM))
        return directory / "ct.nii.gz", directory / "true_airway.nii.gz"

    def get_cpu_mask(self, scan: Path) -> np.ndarray:
        """Return the mask of `scan` by the default inferer on the CPU."""
        path = self.cache_directory / f"{'given' if scan == self.scan else scan.parent.name}.npy"
        if not path.exists():
            np.save(path, segment_to_array(Segmenter(device="cpu"), scan))
        return np.load(path)

    def build_options(self, *config_names: str, **options: object) -> dict[str, Any]:
        """Return the bundle runner's arguments for the merged configs, on `device` and into `output_directory`."""
        options |= {"device": self.device, "output_dir": self.output_directory}
        options["config_file"] = [str(get_config_path(name)) for name in config_names]
        return {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}

    def run_bundle(self, *config_names: str, **options: object) -> None:
        """Run the merged configs in this process."""
        run(**self.build_options(*config_names, **options))


def segment_to_array(segmenter: Segmenter, scan: Path | nib.Nifti1Image) -> np.ndarray:
    """Return the mask of `scan` on the host, which synchronizes the device."""
    return np.asarray(segmenter.segment(scan, tree=False).mask.dataobj)
