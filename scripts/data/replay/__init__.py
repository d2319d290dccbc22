"""Training from a replay buffer on the device: the components of `replay_buffer.json`."""

from .dataset import ReplayDataset
from .degradation import BatchDegradation
from .loader import ReplayLoader
from .scan_patches import ScanPatchSampler
from .simulated_patches import CleanPatchSimulator
from .store import AnchoredScanStore
from .teacher import EnsembleLabeler, FaintBranchMasker

__all__ = [
    "AnchoredScanStore",
    "BatchDegradation",
    "CleanPatchSimulator",
    "EnsembleLabeler",
    "FaintBranchMasker",
    "ReplayDataset",
    "ReplayLoader",
    "ScanPatchSampler",
]
