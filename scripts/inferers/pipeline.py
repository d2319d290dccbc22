"""The sequence of stages that segments one case, shared by the batch command, the Python API and validation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.networks import eval_mode

from ..errors import InputError, TracheaNotFoundError
from ..io.oriented_scan import load_scan, orient_scan
from ..io.placeholder_affine import PLACEHOLDER_TEXT, is_placeholder_affine
from ..networks.compatibility import check_input_channels
from .tree_following import TreeFollowingInferer

MIN_SCALED_INTENSITY = -500  # every chest CT has lower HU, and no intensity scaling gives a lower value
Stage = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True, repr=False)
class SegmentationPipeline:
    """Runs `preprocessing`, `check_inputs`, `inferer` and `postprocessing` on a case.

    Attributes:
        preprocessing: turns the source under "image" into a (channel, x, y, z) `MetaTensor` for the inferer.
        network: the network, on the device to run it on.
        inferer: any MONAI inferer.
        postprocessing: receives the inferer's output under "pred". `scripts.transforms` lists the other keys.
        check_inputs: rejects a preprocessed case before the network runs.
        hu_offset: used to read the CT for the quality checks and the report if `preprocessing` has no `ReadScand`.
    """

    preprocessing: Stage
    network: torch.nn.Module
    inferer: Inferer
    postprocessing: Stage
    check_inputs: Stage | None = None
    hu_offset: float = 0

    def segment_case(self, case: Mapping[str, Any]) -> dict[str, Any]:
        """Return the output of `postprocessing` for `case`, whose "image" is a path, DICOM files or an image."""
        data = dict(self.preprocessing(dict(case)))
        if "scan" not in data:  # another reader replaced ReadScand, and its output may no longer be in HU
            if "hu_offset" in case:
                raise InputError("hu_offset: has no effect on the network's input without ReadScand in preprocessing")
            data["scan"] = orient_scan(load_scan(case["image"], self.hu_offset))
        if self.check_inputs is not None:
            data = self.check_inputs(data)
        try:
            data["pred"] = self._run_inferer(data["image"], data.get("seeds"))
        except TracheaNotFoundError as error:
            if is_placeholder_affine(data["scan"].native_grid.affine):
                raise TracheaNotFoundError(f"{PLACEHOLDER_TEXT}, and with it there is {error}") from None
            raise
        return self.postprocessing(data)

    def prepare_network(self) -> None:
        """Quantize the network now, for example while another thread reads the scan, instead of on its first use."""
        if isinstance(self.inferer, TreeFollowingInferer):
            with eval_mode(self.network), self.inferer.acquire_predictor(self.network):
                pass

    def _run_inferer(self, image: MetaTensor, seeds: np.ndarray | None) -> MetaTensor:
        options = {} if seeds is None else {"seeds": seeds}
        if isinstance(self.inferer, TreeFollowingInferer):  # it copies the scan to the device itself
            inputs, channel_count = image[None], len(self.inferer.sampler.hu_ranges)
        else:
            if options:
                raise InputError("--seeds: needs the default inferer, because any other evaluates the whole scan")
            if image.as_tensor().min() < MIN_SCALED_INTENSITY:
                raise InputError(
                    f"preprocessing: gives {len(image)} channel(s) of unscaled HU, but only TreeFollowingInferer "
                    "applies window_sampler; with another inferer, start from sliding_window.json"
                )
            device = next(self.network.parameters(), image).device
            inputs, channel_count = image[None].to(device, torch.float32), len(image)
        try:
            with eval_mode(self.network):
                output = self.inferer(inputs, self.network, **options)[0]
        except RuntimeError:
            check_input_channels(self.network, channel_count)
            raise
        if isinstance(output, MetaTensor):
            return output
        if output.shape[1:] != image.shape[1:]:
            raise ValueError(f"inferer: an output of shape {tuple(output.shape)} needs an affine; return a MetaTensor")
        return MetaTensor(output, affine=image.affine)


def prepare_single_case(case: Mapping[str, Any], *_: object) -> tuple[MetaTensor, None]:
    """Return a preprocessed case's image as a batch of one: the `prepare_batch` of a `SupervisedEvaluator`.

    MONAI's default collation would copy the scan, which takes as long as reading it.
    """
    return case["image"][None], None
