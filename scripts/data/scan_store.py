"""An on-disk cache of labeled scans. Patches are read by memory mapping, so memory does not grow with the dataset."""

from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from ..networks.window_sampler import Size, WindowSampler
from ..utils.affines import get_spacing
from ..utils.sparse_voxels import find_voxels
from .cuboids import compute_surface_fractions
from .labels import radial_map

SURFACE_FRACTIONS_PART = "shares"  # the file suffix in the caches of existing runs
ENTRY_FILE_PATTERNS = ("*labelled-*.*.npy", "labelled-*.digest")  # `directory` may also contain a user's scans


class ScanStore:
    """Stores each scan with its label on the network's grid and the surface fraction of each cuboid.

    Args:
        output_dir: a run's output directory. The store is its subdirectory `scans`.
        sampler: defines the network's grid.
        patch_size: the side or sides of a cuboid, in voxels of that grid.
        jitter: the maximum random offset of a cuboid from its lattice position, as a fraction of its side. At 0.25,
            every position is possible.
        radial: add the radial distance map as the label's second channel.
    """

    def __init__(self, output_dir: str, sampler: WindowSampler, patch_size: Size, jitter: float, radial: bool) -> None:
        self.directory, self.sampler = Path(str(output_dir), "scans"), sampler
        self.patch_shape, self.jitter, self.radial = sampler.get_ras_shape(patch_size), jitter, radial

    @property
    def cache_key(self) -> list:
        """The settings that the stored files depend on."""
        return [self.sampler.spacing_mm, self.patch_shape.tolist(), self.radial]

    def __contains__(self, name: str) -> bool:
        return self._get_path(name, SURFACE_FRACTIONS_PART).exists()

    def add_scan(self, name: str, image: MetaTensor, label: np.ndarray) -> None:
        """Store a (1, x, y, z) RAS `image` in HU, and its `label` of 0, 1 and `IGNORE_INDEX` on the network's grid."""
        spacing_mm = get_spacing(image)
        parts = {"hu": np.ascontiguousarray(image.as_tensor()[0].cpu().numpy()), "spacing": spacing_mm, "label": label}
        if self.radial:
            parts["radial"] = radial_map(label == 1, self.sampler.get_grid_spacing_mm(spacing_mm))
        parts["partial"] = compute_surface_fractions(find_voxels(label == 1), label.shape, self.patch_shape)
        self.directory.mkdir(parents=True, exist_ok=True)
        for part, array in parts.items():
            np.save(self._get_path(name, part), array)
        # The atomic rename marks the entry as complete.
        self._get_path(name, "partial").replace(self._get_path(name, SURFACE_FRACTIONS_PART))

    def remove_scans(self, prefix: str, keep: Container[str] = ()) -> None:
        """Delete the entries whose names start with `prefix`, except those in `keep`."""
        for path in [path for pattern in ENTRY_FILE_PATTERNS for path in self.directory.glob(pattern)]:
            if path.name.startswith(prefix) and path.name.partition(".")[0] not in keep:
                path.unlink()

    def remove_all_scans(self) -> None:
        """Delete every entry, and `directory` if it is then empty."""
        self.remove_scans("")
        with suppress(OSError):  # the directory is absent, or contains other files
            self.directory.rmdir()

    def read_surface_fractions(self, name: str) -> np.ndarray:
        """Return t for each cuboid of the scan's lattice."""
        return np.load(self._get_path(name, SURFACE_FRACTIONS_PART))

    def read_slice_mm(self, name: str) -> float:
        """Return the scan's spacing along the inferior-superior axis."""
        return float(np.load(self._get_path(name, "spacing"))[2])

    def read_cuboid(
        self, name: str, lattice_index: np.ndarray, rng: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (x, y, z) HU and the (channel, x, y, z) label of a jittered cuboid, edge-padded if necessary."""
        shape, parts = self.patch_shape, ("hu", "spacing", "label", "radial")[: 3 + self.radial]
        hu, spacing_mm, *labels = (np.load(self._get_path(name, part), mmap_mode="c") for part in parts)
        corner = lattice_index * (shape // 2) + np.rint(shape * rng.uniform(-1, 1, 3) * self.jitter).astype(int)
        corner = corner.clip(0, np.maximum(labels[0].shape - shape, 0))
        label = np.stack([volume[tuple(map(slice, corner, corner + shape))] for volume in labels], dtype=np.float32)
        label = np.pad(label, [(0, 0), *((0, padding) for padding in shape - label.shape[1:])], "edge")
        return self.sampler.resample_window(torch.from_numpy(hu), spacing_mm, corner, shape), torch.from_numpy(label)

    def _get_path(self, name: str, part: str) -> Path:
        return self.directory / f"{name}.{part}.npy"
