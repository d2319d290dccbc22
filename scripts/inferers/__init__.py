"""The default inferer, and the pipeline that runs any inferer on a case."""

from .pipeline import SegmentationPipeline, prepare_single_case
from .reduced_precision import ReducedPrecisionInferer
from .tree_following import TreeFollowingInferer

__all__ = ["ReducedPrecisionInferer", "SegmentationPipeline", "TreeFollowingInferer", "prepare_single_case"]
