"""Ignite event handlers. Each registers its callbacks in `attach(engine)`, so list order is execution order."""

from .checkpoints import CheckpointHandler
from .distributed import BroadcastBuffersHandler, wrap_distributed
from .inference_overlay import OverlayWriter, compute_inference_overlay
from .moving_average import MovingAverageHandler
from .normalization import FreezeBatchNormHandler
from .prepare_scans import PrepareScansHandler
from .set_epoch import SetEpochHandler
from .stats import EpochStatsHandler, FiniteLossHandler
from .teacher import TeacherStudentHandler, count_teacher_student_epochs
from .tensorboard import TensorBoardLogger
from .threads import ThreadLimitHandler
from .validation import BestModelSaver, ResumableValidationHandler
from .weights_loader import WeightsLoader

__all__ = [
    "BestModelSaver",
    "BroadcastBuffersHandler",
    "CheckpointHandler",
    "EpochStatsHandler",
    "FiniteLossHandler",
    "FreezeBatchNormHandler",
    "MovingAverageHandler",
    "OverlayWriter",
    "PrepareScansHandler",
    "ResumableValidationHandler",
    "SetEpochHandler",
    "TeacherStudentHandler",
    "TensorBoardLogger",
    "ThreadLimitHandler",
    "WeightsLoader",
    "compute_inference_overlay",
    "count_teacher_student_epochs",
    "wrap_distributed",
]
