"""The entry points that a config's `run` calls. Only these and the CLI print progress or exit."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "AirwayEvaluator",
    "EvaluationWorkflow",
    "Replanner",
    "RoadmapWorkflow",
    "ScoreWorkflow",
    "SegmentWorkflow",
    "SlidingWindowFallback",
    "TrainingWorkflow",
    "check_training_options",
    "create_run_context",
    "detect_monai_label_run",
    "launch_workflow",
]
# In the order of the search, so that `launch_workflow` needs only the first, and inference no training code.
MODULE_NAMES = "runner segment roadmap score evaluator monai_label_training sliding_window_fallback train"

if TYPE_CHECKING:
    from .evaluator import AirwayEvaluator
    from .monai_label_training import detect_monai_label_run
    from .replan import Replanner
    from .roadmap import RoadmapWorkflow
    from .runner import create_run_context, launch_workflow
    from .score import ScoreWorkflow
    from .segment import SegmentWorkflow
    from .sliding_window_fallback import SlidingWindowFallback
    from .train import EvaluationWorkflow, TrainingWorkflow, check_training_options
else:

    def __getattr__(name: str) -> object:
        """Import a component on first use, so that a command starts without the modules of the others."""
        if name in __all__:
            for module_name in MODULE_NAMES.split():
                if hasattr(module := import_module(f".{module_name}", __name__), name):
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
