"""The first preprocessing step: reading and validating a CT."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor

from ..errors import check_hu_offset
from ..io.formats import strip_extension
from ..io.oriented_scan import load_scan, orient_scan
from .base import CaseTransform
from .monai_deploy import get_deploy_metadata

UNNAMED_CASE = "image"


def get_case_name(case: Mapping[Any, Any], key: Hashable = "image") -> str:
    """Return the entry "case" or, if a host application gave only a source under `key`, its file's stem."""
    if "case" in case:
        return case["case"]
    source = case[key][0] if isinstance(case[key], list | tuple) else case[key]
    return strip_extension(Path(source).name) if isinstance(source, str | Path) else UNNAMED_CASE


class ReadScand(CaseTransform):
    """Replaces a source with (1, x, y, z) int16 Hounsfield units on RAS axes, and adds "scan", "case" and "notes".

    Args:
        keys: the key of a path, a list of DICOM files, a nibabel NIfTI image, an `itk.Image` or a `MetaTensor`.
        hu_offset: added to the stored values.
    """

    def __init__(self, keys: KeysCollection, hu_offset: float = 0) -> None:
        super().__init__(keys)
        check_hu_offset(hu_offset)
        self.hu_offset = hu_offset

    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Read the scan, unless a batch has put it in "prefetched_scans" under its path and `hu_offset`."""
        source, hu_offset = data[key], data.get("hu_offset", self.hu_offset)
        prefetched_scans = data.get("prefetched_scans", {}) if isinstance(source, str) else {}
        scan = prefetched_scans.pop((source, hu_offset), None) if prefetched_scans else None
        scan = scan or load_scan(source, hu_offset)
        oriented_scan = orient_scan(scan)
        meta = get_deploy_metadata(source, scan)
        # MONAI Label writes the mask on the grid that these entries describe.
        meta |= {"original_affine": scan.affine, "spatial_shape": np.array(scan.hu.shape), "space": "RAS"}
        image = MetaTensor(
            torch.from_numpy(oriented_scan.hu)[None], affine=torch.from_numpy(oriented_scan.affine), meta=meta
        )
        notes = [*data.get("notes", []), *scan.notes]
        return {key: image, "scan": oriented_scan, "case": get_case_name(data, key), "notes": notes}
