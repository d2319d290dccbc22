"""Segmenting scans without a trachea during validation, by the stages of `sliding_window.json`."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from monai.bundle import ConfigParser

from ..context import RunContext
from ..data.datalists import Case
from ..errors import InputError
from ..inferers import SegmentationPipeline
from ..networks.window_sampler import WindowSampler
from ..utils.config import get_config_path, relocate_targets


class SlidingWindowFallback:
    """Runs `pipeline` with the `preprocessing` and `inferer` of `sliding_window.json`.

    Args:
        pipeline: supplies the network and the postprocessing.
        sampler: the running config's `window_sampler`, whose scaling the overlay must be able to reproduce.
        context: the overlay's references are resolved in its config.
    """

    def __init__(self, pipeline: SegmentationPipeline, sampler: WindowSampler, context: RunContext) -> None:
        self.pipeline, self.sampler, self.context = pipeline, sampler, context

    def __call__(self, case: Case) -> dict[str, Any]:
        """Return the output of `segment_case`.

        Raises:
            InputError: if the overlay would not give the network the input that it was trained on.
        """
        if (id := self._find_unsupported_id()) is not None:
            raise InputError(
                f"the scan is cropped and has no trachea, and sliding_window.json cannot reproduce this {id}"
            )
        return self._sliding_window_pipeline.segment_case(case)

    def _find_unsupported_id(self) -> str | None:
        sampler = self.sampler
        # The overlay resamples to a fixed spacing and scales HU ranges linearly. A subclass may scale differently.
        if type(sampler) is not WindowSampler or sampler.spacing_mm is None:
            return "window_sampler"
        if self.context.config["preprocessing"] != _read_config("inference")["preprocessing"]:
            return "preprocessing"
        return None

    @cached_property
    def _sliding_window_pipeline(self) -> SegmentationPipeline:
        parser = ConfigParser(relocate_targets(self.context.config | _read_config("sliding_window")))
        stages = {id: parser.get_parsed_content(id) for id in ("preprocessing", "inferer")}
        return replace(self.pipeline, **stages)


def _read_config(name: str) -> dict[str, Any]:
    return ConfigParser.load_config_file(get_config_path(name))
