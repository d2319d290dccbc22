"""The input that all exporters share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..io.masks import Mask
from ..io.scan import Scan
from ..tree.surface import Surface, extract_surface
from ..tree.tree import Tree
from ..tree.voxel_assignment import VoxelAssignment, assign_voxels
from ..utils.components import decode_runs, isin_sorted
from ..utils.sparse_voxels import decode_voxels


@dataclass
class CaseData:
    """One case's results. Derived data is computed on first use and cached for the other exporters.

    Attributes:
        record: The content of `airway.json`: `case`, `notes`, `cautions`, `bridged_gaps` and so on.
        mask: The airway mask.
        tree: The tree extracted from `mask`.
        plan: The content of `routes.json`, or None if there are no targets.
        scan: The CT on the grid of `mask`, possibly in another axis order, or None.
        dicom_files: The paths of the DICOM series that `scan` was read from. Empty for other formats.
        get_measurements: Returns the content of `measurements.json`, or None if the case is not measured. It may wait
            for another thread, so call it as late as possible.
    """

    record: dict[str, Any]
    mask: Mask
    tree: Tree
    plan: dict[str, Any] | None = None
    scan: Scan | None = None
    dicom_files: Sequence[str] = field(default=())
    get_measurements: Callable[[], dict[str, Any] | None] = lambda: None

    @cached_property
    def voxel_assignment(self) -> VoxelAssignment:
        """The branch that each mask voxel belongs to. Tissue that the mask covers counts as bridged."""
        assignment = assign_voxels(self.mask, self.tree)
        in_tissue = isin_sorted(assignment.keys, decode_runs(self.record.get("covered_tissue", [])))
        return replace(assignment, bridged=assignment.bridged | in_tissue)

    def count_lumen_voxels(self) -> int:
        """Return the number of mask voxels that are neither bridged nor tissue."""
        open_voxels = decode_voxels(self.voxel_assignment.keys[~self.voxel_assignment.bridged])
        return int(np.count_nonzero(self.mask.voxels[tuple(open_voxels.T)]))

    @cached_property
    def surface(self) -> Surface:
        """The closed triangle mesh of the airway wall, in LPS mm."""
        return extract_surface(self.mask, self.tree, self.voxel_assignment)
