"""The engine that scores a segmentation pipeline on labeled scans, for validation and for `evaluate.json`."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.engines import Evaluator

from ..data.case_loading import load_case, raise_case_errors, run_case_tasks
from ..data.datalists import Case
from ..data.history import hash_voxels
from ..data.labels import is_label_cropped, is_label_in_tissue, read_label
from ..errors import (
    MissingDependencyError,
    TracheaNotFoundError,
    find_expected_error,
    get_expected_error_message,
)
from ..export.score_table import clear_scores, get_comparison_image_path, prepare_reference, score_case, write_scores
from ..handlers.validation import METRIC_PREFIX
from ..inferers import SegmentationPipeline
from ..io.masks import Mask, read_mask, reorient_to_grid
from ..simulation.cases import write_simulated_case
from ..transforms.loading import get_case_name
from ..utils.affines import get_affine
from ..utils.distributed import all_gather_list, get_rank, get_world_size

logger = logging.getLogger("airway")
FLAG_COLUMNS = ("trained_on", "sliding_window", "label_in_tissue")


class AirwayEvaluator(Evaluator):
    """Segments each case with `pipeline`, and writes `scores.csv`, `scores_summary.csv` and comparison images.

    A scan that inference rejects scores zero. `scores.csv` has three extra columns of 0 or 1: `trained_on`, for a scan
    in `history`; `sliding_window`, for a scan segmented by `cropped_fallback`; and `label_in_tissue`, for a label that
    mostly covers tissue. After a run, rank 0 has each column's mean in `state.metrics`, and "summary" and the
    "comparison_images" paths in `state.metric_details`.

    Args:
        pipeline: the stages of inference.
        dataset: its `data` are the cases, which are sharded across the ranks. {"seed": n} is a simulated chest.
        device: the network's device.
        output_dir: the directory for the simulated chests' files.
        subdirectory: the subdirectory of `output_dir` for the scores.
        history: the `read_history` record of the weights.
        cropped_fallback: segments a case in which `pipeline` finds no trachea, if its label is cropped.
        val_handlers: handlers to attach to this engine.
    """

    def __init__(
        self,
        pipeline: SegmentationPipeline,
        dataset: Dataset,
        device: torch.device,
        output_dir: str,
        subdirectory: str,
        history: dict[str, Any],
        cropped_fallback: Callable[[Case], dict[str, Any]] | None = None,
        val_handlers: Sequence = (),
    ) -> None:
        super().__init__(device, range(len(dataset.data)), decollate=False)
        self.pipeline, self.dataset, self.cropped_fallback = pipeline, dataset, cropped_fallback
        self.output_dir, self.scores_dir = Path(str(output_dir)), Path(str(output_dir), subdirectory)
        self.trained_on = set(history["trained_on"])
        self.simulated_cases: dict[int, Case] = {}
        self.rows: list[dict[str, Any]] = []
        self.error_messages: list[str] = []
        self.add_event_handler(Events.STARTED, self.clear_results)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._write_results)
        self._register_handlers(val_handlers)  # last, so that they see the metrics

    def clear_results(self) -> None:
        """Discard the rows and the tables of an earlier run."""
        self.rows, self.error_messages = [], []
        clear_scores(self.scores_dir)

    def check_labels(self) -> None:
        """Raise an `InputError` that lists each label that cannot be scored against."""
        tasks = [partial(self._check_label, case) for case in self.dataset.data if "label" in case]
        run_case_tasks(tasks, "Reading the labels")

    def _check_label(self, case: Case) -> None:
        try:
            _, scan = load_case(self.dataset.transform, case)
        except Exception as error:
            if isinstance(find_expected_error(error), MissingDependencyError | None):
                raise
            reference = read_mask(case["label"])  # the unreadable scan will score zero
        else:
            reference = Mask(read_label(case["label"], scan.affine, scan.hu.shape), scan.affine)
        prepare_reference(reference, case["label"])

    def _iteration(self, engine: Engine, index: int) -> None:
        if index % get_world_size() != get_rank():
            return
        try:
            self.rows.append(self._score_case(self._materialize_case(self.dataset.data[index])))
        except Exception as error:
            if (message := get_expected_error_message(error)) is None:
                raise
            self.error_messages.append(message)

    def _materialize_case(self, case: Case) -> Case:
        """Return `case`, or for a simulated chest, the case of its files, which are written once."""
        if (seed := case.get("seed")) is None:
            return case
        if seed not in self.simulated_cases:
            self.simulated_cases[seed] = write_simulated_case(seed, self.output_dir / f"simulated-{seed}")
        return self.simulated_cases[seed]

    def _score_case(self, case: Case) -> dict[str, Any]:
        name, reference = get_case_name(case), read_mask(case["label"])
        try:
            output, used_fallback = self._segment_case({"case": name, "image": case["image"]}, case["label"])
        except Exception as error:
            if (message := get_expected_error_message(error)) is None:
                raise
            return score_case(name, None, reference, self.scores_dir, message) | dict.fromkeys(FLAG_COLUMNS, 0)
        prediction = Mask(output["pred"].as_tensor()[0].numpy() > 0, get_affine(output["pred"]))
        scan = output["scan"]
        label = reorient_to_grid(reference, scan.affine, scan.hu.shape, case["label"])
        flags = hash_voxels(scan) in self.trained_on, used_fallback, is_label_in_tissue(label, scan.hu)
        flag_columns = dict(zip(FLAG_COLUMNS, map(int, flags), strict=True))
        return score_case(name, prediction, reference, self.scores_dir) | flag_columns

    def _segment_case(self, case: Case, label_path: str) -> tuple[dict[str, Any], bool]:
        """Return the pipeline's output, and whether `cropped_fallback` produced it."""
        try:
            return self.pipeline.segment_case(case), False
        except TracheaNotFoundError:
            if self.cropped_fallback is None:
                raise
            _, scan = load_case(self.dataset.transform, case)
            if not is_label_cropped(read_label(label_path, scan.affine, scan.hu.shape), scan):
                raise
        return self.cropped_fallback(case), True

    def _write_results(self) -> None:
        raise_case_errors(self.error_messages, len(self.dataset.data))
        rows = sorted(all_gather_list(self.rows), key=lambda row: row["case"])
        if get_rank() > 0:
            return
        _log_special_cases(rows)
        summary = write_scores(rows, self.scores_dir)
        self.state.metrics = {METRIC_PREFIX + column: statistics["mean"] for column, statistics in summary.items()}
        image_paths = {row["case"]: get_comparison_image_path(self.scores_dir, row["case"]) for row in rows}
        self.state.metric_details = {"summary": summary, "comparison_images": image_paths}


def _log_special_cases(rows: Sequence[dict[str, Any]]) -> None:
    if names := [row["case"] for row in rows if row["sliding_window"]]:
        message = "%d of %d scans are cropped and show no trachea, so sliding_window.json segmented them: %s"
        logger.info(message, len(names), len(rows), ", ".join(names))
    if names := [row["case"] for row in rows if row["label_in_tissue"]]:
        message = "Caution: %d of %d labels mostly cover tissue and may be misaligned, which lowers the means: %s"
        logger.warning(message, len(names), len(rows), ", ".join(names))
    if count := sum(row["status"] == "refused" for row in rows):
        logger.info("%d of %d scans were refused and score zero: see `cause` in scores.csv.", count, len(rows))
    if count := sum(row["trained_on"] for row in rows):
        logger.info(
            "Caution: the weights were trained on %d of the %d scans, so these score too high.", count, len(rows)
        )
