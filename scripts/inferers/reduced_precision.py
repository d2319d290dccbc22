"""An adapter that gives any window-based MONAI inferer the speed of `Predictor`."""

from typing import Any

import torch
from monai.inferers import Inferer

from .predictor_cache import acquire_predictor


class ReducedPrecisionInferer(Inferer):
    """Runs `inferer` with the network in reduced precision, as `TreeFollowingInferer` does by default.

    Args:
        inferer: blends one channel of airway probability instead of the network's logits.
    """

    def __init__(self, inferer: Inferer) -> None:
        super().__init__()
        self.inferer = inferer

    def __call__(self, inputs: torch.Tensor, network: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Return the (B, 1, x, y, z) airway probability of the (B, C, x, y, z) `inputs`."""
        window_count = getattr(self.inferer, "sw_batch_size", 1)

        def predict_windows(windows: torch.Tensor) -> torch.Tensor:
            batches = map(list, windows.as_subclass(torch.Tensor).split(predictor.batch_size))
            return torch.cat(list(map_batches(predictor, batches)))[:, None]

        with (
            acquire_predictor(
                network, reduced_precision=True, cpu_batch_size=window_count, gpu_batch_size=window_count
            ) as predictor,
            predictor.open_worker_map() as map_batches,
        ):
            return self.inferer(inputs, predict_windows, *args, **kwargs).clamp_(max=1)  # blending rounds up
