"""Training data: datalists, patch datasets and pseudo-labels."""

from .cuboids import SamplingSchedule
from .datalists import describe_cases, find_evaluation_cases, find_unlabeled_cases, select_validation_cases, split_cases
from .history import read_history
from .labelers import ThresholdLabeler, TreeLabeler, select_labeler
from .loader import EpochOffsetSampler, create_patch_loader
from .patches import PatchDataset
from .pseudo_label import PseudoLabelBuilder
from .scan_store import ScanStore
from .simulated_patches import SimulatedPatchSource

__all__ = [
    "EpochOffsetSampler",
    "PatchDataset",
    "PseudoLabelBuilder",
    "SamplingSchedule",
    "ScanStore",
    "SimulatedPatchSource",
    "ThresholdLabeler",
    "TreeLabeler",
    "create_patch_loader",
    "describe_cases",
    "find_evaluation_cases",
    "find_unlabeled_cases",
    "read_history",
    "select_labeler",
    "select_validation_cases",
    "split_cases",
]
