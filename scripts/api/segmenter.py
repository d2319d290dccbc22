"""The API's entry point for CT scans."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import torch
from monai.transforms import Compose
from monai.utils import ensure_tuple

from ..context import RunContext
from ..errors import FieldOfViewError, check_hu_offset, unwrap_expected_errors
from ..io.candidates import try_candidates
from ..io.cases import find_single_case
from ..networks.weights import load_weights
from ..planning.seeds import read_seeds
from ..transforms import SaveImageResultsd
from ..utils.distributed import resolve_device
from .inputs import Image, PathLike, Targets, convert_to_builtins, create_case, load_config
from .result import Result, warn_about_cautions


class Segmenter:
    """Loads the weights once, and segments any number of scans. It keeps no state between scans.

    Args:
        weights: a weights file to use instead of the bundled weights.
        device: the device to run the network on; defaults to a GPU if available.
        threshold: a probability from 0.1 to 0.99; 0.5 by default. A higher value gives a shorter, narrower tree.
        overlays: config files that modify `inference.json`, such as a training run's `overlay.json`.
    """

    def __init__(
        self,
        weights: PathLike | None = None,
        *,
        device: str | torch.device | None = None,
        threshold: float | None = None,
        overlays: PathLike | Sequence[PathLike] = (),
    ) -> None:
        parser = load_config("inference", ensure_tuple(overlays))
        parser["outputs"] = "mask"  # `Result` computes any others on demand
        if threshold is not None:
            parser["threshold"] = threshold
        if device is not None:
            parser["device"] = str(resolve_device(device))
        parser.resolve_macro_and_relative_ids()
        context = RunContext.from_parser(parser)
        with unwrap_expected_errors(), torch.random.fork_rng(devices=[]):  # a network initializes its weights randomly
            self._weights = Path(parser.get_parsed_content("weights") if weights is None else weights)
            self._device = resolve_device(parser.get_parsed_content("device"))
            pipeline = parser.get_parsed_content("pipeline")
        load_weights(pipeline.network, self._weights, context)
        pipeline.network.to(self._device).eval()
        steps = Compose(pipeline.postprocessing).flatten().transforms
        steps = list(takewhile(lambda step: not isinstance(step, SaveImageResultsd), steps))
        self._pipeline = replace(pipeline, postprocessing=Compose(steps))

    def __repr__(self) -> str:
        return f"Segmenter(weights={self._weights.name!r}, device={str(self._device)!r})"

    def segment(
        self,
        scan: Image,
        targets: Targets | None = None,
        *,
        coordinates: str | None = None,
        scope_mm: float | None = None,
        catheter_mm: float | None = None,
        tree: bool = True,
        hu_offset: float = 0,
        series: int | None = None,
        seeds: Targets | None = None,
    ) -> Result:
        """Return the airways of one scan.

        Args:
            scan: a volume file, a DICOM directory or zip archive, a nibabel NIfTI image, an `itk.Image` or a
                `MetaTensor`, in HU.
            targets: points or lesions to plan routes to, in any form of the command's option or as (n, 3) numbers.
            coordinates: "LPS" or "RAS", for targets and seeds that do not state their system.
            scope_mm: the bronchoscope's outer diameter.
            catheter_mm: the outer diameter of the catheter that is advanced beyond the scope.
            tree: whether to trace the tree. With `targets`, it is always traced.
            hu_offset: added to the stored values. 0 leaves the offset that an overlay sets.
            series: the number of a DICOM series; defaults to the best series that shows the trachea.
            seeds: additional starting points in airways, as text such as "LPS:0,-20,95" or as (n, 3) numbers.

        Raises:
            InputError: if the scan, a target or an option cannot be used.
            TypeError: if `scan` has another type, such as an array, which has no orientation.
        """
        check_hu_offset(hu_offset)
        case = create_case(scan, targets, coordinates, scope_mm=scope_mm, catheter_mm=catheter_mm)
        case |= {"image": scan, "always_trace": tree}
        if seeds is not None:
            case["seeds"] = read_seeds(convert_to_builtins(seeds), coordinates)
        if hu_offset:
            case["hu_offset"] = hu_offset
        if isinstance(scan, str | os.PathLike):
            source = find_single_case(os.fspath(scan), series=series)
            case |= source | {"case": case["case"], "source": (source, series)}
        with unwrap_expected_errors(), _unwrap_type_errors():
            data = try_candidates(case, series, self._pipeline.segment_case, FieldOfViewError)
        warn_about_cautions(data)
        # "image" and "segmentation" are large, and no property of `Result` needs them.
        return Result({key: value for key, value in data.items() if key not in ("image", "segmentation")})


@contextmanager
def _unwrap_type_errors() -> Iterator[None]:
    """Raise the reader's `TypeError` itself instead of the `RuntimeError` that each `Compose` wraps it in."""
    try:
        yield
    except RuntimeError as error:
        cause = error.__cause__
        while isinstance(cause, RuntimeError):
            cause = cause.__cause__
        if isinstance(cause, TypeError):
            raise cause from None
        raise
