"""The inference command."""

import logging
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from ..context import RunContext
from ..errors import FieldOfViewError, InputError, check_number
from ..inferers import SegmentationPipeline, TreeFollowingInferer
from ..io.candidates import try_candidates
from ..io.cases import find_scans
from ..io.digest import hash_fallbacks
from ..io.formats import is_zip_source
from ..io.prefetch import pop_prefetched_scan
from ..io.scan import get_source_path
from ..networks.weights import load_weights
from ..planning.seeds import read_seeds
from ..results.case_directory import CaseDirectory
from ..results.provenance import build_provenance
from ..transforms.loading import get_case_name
from ..utils.config import get_config_path
from ..utils.distributed import resolve_device
from .batch import BatchWorkflow, Case
from .replan import Replanner

logger = logging.getLogger("airway")
SIMULATED_CASE, SIMULATED_SEED = "simulated-chest", 2_000_000
FALLBACK_SETTING = "fallback_digest"  # recorded if the result is not from the series that `input.digest` covers
RESAMPLED_SCAN_GB = 5
# Config ids that only host applications that run `evaluator` use.
ENGINE_IDS = ("dataset::transform", "dataloader", "checkpointloader", "handlers", "evaluator")


class SegmentWorkflow(BatchWorkflow):
    """Runs `pipeline` on each scan in `dataset_dir`, or on a simulated chest if that is None.

    Args:
        dataset_dir: a volume file, a DICOM directory, a zip archive, or a directory tree of these.
        datalist: cases that a host application supplies instead of `dataset_dir`, each with an "image".
        series: the number of the DICOM series to use; defaults to the best series that shows the trachea.
        pipeline: the stages of inference, whose postprocessing writes the result.
        weights: the file to load into the pipeline's network.
        device: the device to run the network on.
        threshold: recorded in each result's settings.
        hu_offset: recorded in each result's settings.
        seeds: additional starting points in one scan, in any form that `read_seeds` accepts.

    `BatchWorkflow` documents the other parameters.
    """

    def __init__(
        self,
        dataset_dir: str | None,
        datalist: list[Case],
        series: int | None,
        pipeline: SegmentationPipeline,
        weights: str | None,
        device: str,
        threshold: float,
        hu_offset: float,
        targets: object,
        coordinates: str | None,
        replanner: Replanner,
        context: RunContext,
        seeds: object = None,
        jobs: int | None = None,
        memory_gb: float | None = None,
    ) -> None:
        super().__init__(targets, coordinates, replanner, context, jobs, memory_gb)
        if series is not None:
            check_number("series", series, 0, 2**31)
        if weights is None:
            raise InputError("weights: must name a weights file, not None; an untrained network finds no airway")
        _check_engine_is_default(context)
        self.seeds = None if seeds is None else read_seeds(seeds, coordinates)
        self.dataset_dir, self.datalist, self.series = dataset_dir, datalist, series
        self.pipeline, self.weights, self.device = pipeline, Path(str(weights)), resolve_device(device)
        self.threshold, self.hu_offset = threshold, hu_offset

    def prepare_run(self) -> dict[str, Any]:
        """Load the weights onto the device."""
        load_weights(self.pipeline.network, self.weights, self.context)
        self.pipeline.network.to(self.device)
        resolved_settings = {"threshold": self.threshold, "hu_offset": self.hu_offset, "device": self.device.type}
        seeds = None if self.seeds is None else self.seeds.tolist()  # in LPS, because `coordinates` is not a setting
        return build_provenance(self.context, self.weights, **resolved_settings, seeds=seeds)

    def list_cases(self) -> list[Case]:
        """Return the scans, with their seeds, targets and output names."""
        cases = self._find_scans()
        if self.seeds is not None:
            if len(cases) > 1:
                raise InputError(f"--seeds: applies to one scan, but there are {len(cases)}; give only that scan")
            cases = [case | {"seeds": self.seeds} for case in cases]
        return self.allocate_directories(self.attach_targets(cases), is_complete_listing=not self.datalist)

    def estimate_memory_gb(self, case: Case) -> float:
        """Add the resampled scan that any inferer but the default needs."""
        is_default = isinstance(self.pipeline.inferer, TreeFollowingInferer)
        return super().estimate_memory_gb(case) + (0 if is_default else RESAMPLED_SCAN_GB)

    def update_case(self, case: Case, directory: CaseDirectory, provenance: dict[str, Any], log: list[str]) -> bool:
        """Update the result as `BatchWorkflow` does, with settings that identify the series if the digest does not."""
        settings = dict(provenance["settings"])
        if is_zip_source(case["image"]):
            settings["series"] = self.series
        elif FALLBACK_SETTING in directory.read_record().get("settings", {}):
            settings[FALLBACK_SETTING] = hash_fallbacks(case)
        return super().update_case(
            case | {"scan_path": case["input"]}, directory, provenance | {"settings": settings}, log
        )

    def process_case(self, case: Case) -> None:
        """Segment the first series of `case` that shows the trachea and the targets."""

        def segment_candidate(candidate: Case) -> None:
            if candidate["candidate_index"] and "candidates" in case:
                settings = case["provenance"]["settings"] | {FALLBACK_SETTING: hash_fallbacks(case)}
                candidate["provenance"] = case["provenance"] | {"settings": settings}
            self._segment_scan(candidate)

        try_candidates(case, self.series, segment_candidate, FieldOfViewError)

    def _segment_scan(self, case: Case) -> None:
        case = case | {"dicom_files": self.writer.list_dicom_files(case["image"])}
        self.pipeline.prepare_network()
        if scan := pop_prefetched_scan(case["image"], self.hu_offset):
            case["prefetched_scans"] = {(case["image"], self.hu_offset): scan}
        self.pipeline.segment_case(case)

    def _find_scans(self) -> list[Case]:
        if self.datalist:
            return list(map(_complete_case, self.datalist))
        if self.dataset_dir is not None:
            return find_scans(str(self.dataset_dir), series=self.series)
        from ..simulation.cases import write_simulated_case  # not imported for real scans, to save start-up time

        logger.info("No --dataset_dir was given: simulating a chest to segment.")
        image = write_simulated_case(SIMULATED_SEED, self.writer.output_dir / SIMULATED_CASE)["image"]
        notes = ["This is a simulated chest, not a patient's scan."]
        return [_complete_case({"case": SIMULATED_CASE, "image": image, "notes": notes})]


def _complete_case(case: Case) -> Case:
    return {"case": get_case_name(case), "input": str(get_source_path(case["image"]).absolute()), **case}


def _check_engine_is_default(context: RunContext) -> None:
    """Raise `InputError` if one of `ENGINE_IDS` was changed. This workflow would silently ignore the change."""
    default_config = ConfigParser({})
    default_config.read_config(get_config_path("inference"))
    default_config.resolve_macro_and_relative_ids()
    current_config = ConfigParser(context.config)
    for id in ENGINE_IDS:
        if current_config.get(id, default_config[id]) != default_config[id]:
            raise InputError(
                f"{id}: applies only to hosts that run `evaluator` themselves; "
                "change weights, preprocessing, inferer or postprocessing instead"
            )
