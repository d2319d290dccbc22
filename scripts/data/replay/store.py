"""A scan store that provides whole scans and the positions to sample patches around."""

from typing import NamedTuple

import numpy as np
from monai.data import MetaTensor

from ...utils.sparse_voxels import deduplicate_voxels, find_voxels
from ..scan_store import ScanStore

ANCHOR_CELL_SIZE = 12  # voxels; about the trachea's radius, so that anchors follow the tree's length, not its volume


class StoredScan(NamedTuple):
    """Memory-mapped (X, Y, Z) `hu` with (3,) `spacing_mm`; its `label` and (N, 3) `anchors` on the network's grid."""

    hu: np.ndarray
    spacing_mm: np.ndarray
    label: np.ndarray
    anchors: np.ndarray


class AnchoredScanStore(ScanStore):
    """A `ScanStore` that also keeps the center of each coarse cell that holds airway."""

    @property
    def cache_key(self) -> list:
        """The settings that the stored files depend on."""
        return [*super().cache_key, ANCHOR_CELL_SIZE]

    def add_scan(self, name: str, image: MetaTensor, label: np.ndarray) -> None:
        """Store the anchors, then everything that `ScanStore.add_scan` stores."""
        cells = deduplicate_voxels(find_voxels(label == 1) // ANCHOR_CELL_SIZE)
        self.directory.mkdir(parents=True, exist_ok=True)
        np.save(self._get_path(name, "anchors"), cells * ANCHOR_CELL_SIZE + ANCHOR_CELL_SIZE // 2)
        super().add_scan(name, image, label)

    def read_scan(self, name: str) -> StoredScan:
        """Map the entry `name` into memory."""
        parts = ("hu", "spacing", "label", "anchors")
        return StoredScan(*(np.asarray(np.load(self._get_path(name, part), mmap_mode="r")) for part in parts))
