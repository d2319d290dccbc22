"""MONAI dictionary transforms: thin wrappers around the array algorithms of the other packages.

The inference transforms act on the volume under their `keys`, and exchange these entries:

| Key | Value | Set by |
|---|---|---|
| "case", "notes" | The case's name; a list of remarks about its input | `ReadScand` |
| "scan" | `OrientedScan`: the CT as read, unaffected by later preprocessing | `ReadScand` |
| "probability" | `ProbabilityMap`: the inferer's output | `ReconnectBranchesd` |
| "segmentation" | `SparseSegmentation`: the tree's voxels on the network's grid | `ReconnectBranchesd` |
| "findings" | `Findings`: volume, leaks, bridged gaps and cautions | `ReconnectBranchesd` and each later step |
| "patency" | `PatencyResult`, which `BuildRoadmapd` reuses for an unchanged mask | `ResampleToNativeGridd` |
| "tree", "routes" | `Tree`; the content of `routes.json` | `BuildRoadmapd` |
| "lungs" | `Lungs`, which planning and the outputs share; None without a scan | `BuildRoadmapd` |
| "lung_figures" | The result of `measure_lungs`, if it was computed during tracing | `BuildRoadmapd` |
| "files" | The paths that were written | `SaveImageResultsd` |
| "targets" | A list of `Target` | The caller, if there are any |
| "seeds" | (k, 3) starting points in LPS mm | The caller, if there are any |
| "provenance", "extra_outputs", "dicom_files" | See `SaveImageResultsd` | The caller, optionally |
| "hu_offset", "scope_mm", "catheter_mm", "always_trace" | Per-case overrides of parameters | The caller, optionally |
"""

from .alignment import AlignToTrachead
from .augmentation import (
    RandBlurd,
    RandGraftd,
    RandHeartbeatd,
    RandLungDensityd,
    RandMotiond,
    RandRescand,
    RandShrinkd,
    RandSpiked,
)
from .edited_quality import RecheckQualityd
from .loading import ReadScand
from .monai_deploy import ReportToDeployd
from .monai_label import BuildResponsed, CheckRequestd
from .native_grid import ResampleToNativeGridd
from .quality import CheckQualityd
from .reconnection import ReconnectBranchesd
from .roadmap import BuildRoadmapd, CheckTargetsd
from .separable_resampling import ApplyPendingSeparablyd
from .sharpening import Sharpend
from .writing import SaveImageResultsd

__all__ = [
    "AlignToTrachead",
    "ApplyPendingSeparablyd",
    "BuildResponsed",
    "BuildRoadmapd",
    "CheckQualityd",
    "CheckRequestd",
    "CheckTargetsd",
    "RandBlurd",
    "RandGraftd",
    "RandHeartbeatd",
    "RandLungDensityd",
    "RandMotiond",
    "RandRescand",
    "RandShrinkd",
    "RandSpiked",
    "ReadScand",
    "RecheckQualityd",
    "ReconnectBranchesd",
    "ReportToDeployd",
    "ResampleToNativeGridd",
    "SaveImageResultsd",
    "Sharpend",
]
