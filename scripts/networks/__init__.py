"""Network architectures, their input windows, weight loading and optimized prediction."""

from .naviairway import NaviAirwayNet
from .recurrent import with_recurrent_layers
from .window_sampler import PercentileWindowSampler, WindowSampler

__all__ = ["NaviAirwayNet", "PercentileWindowSampler", "WindowSampler", "with_recurrent_layers"]
