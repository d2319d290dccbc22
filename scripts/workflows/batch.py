"""The loop over cases that the inference and roadmap commands share."""

import gc
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..constants import INDEX_FILE, MASK_FILE, MEASUREMENTS_FILE, RECORD_FILE, TREE_FILE
from ..context import RunContext
from ..errors import InputError, find_expected_error, list_causes
from ..io.digest import hash_scan
from ..planning.targets.reader import check_targets_inside, read_targets
from ..results.case_directory import CaseDirectory, SavedResult
from ..results.cohort import CohortTables
from ..results.console import describe_result
from ..results.corrected_names import describe_changed_names, read_saved_tree
from ..results.edited_masks import describe_unused_edits
from ..results.findings import CAUTION_PREFIX
from ..results.name_allocation import allocate_case_directories
from ..results.provenance import build_planning_provenance
from ..results.saved_planning import read_planner_options, restore_saved_targets
from ..results.summary import FAILED, REFUSED, SEGMENTED, Row, Summary, create_summary_row
from ..results.writer import IncompleteResultError
from ..utils.coordinates import Grid
from ..utils.distributed import all_gather_list, get_rank, get_world_size, init_distributed, shard_by_rank
from .memory_estimate import estimate_case_gb
from .replan import Replanner
from .scheduler import Scheduler
from .worker import WorkerExitError

logger = logging.getLogger("airway")
REQUIRED_RECORD_FIELDS = {"notes", "volume_ml", "bridged_gaps", "stopped_leaks"}
# During a run, the cohort tables are updated after this time, and after this multiple of the last update's duration.
MIN_COHORT_INTERVAL_S, COHORT_INTERVAL_FACTOR = 60, 50
Case = dict[str, Any]


class BatchWorkflow(ABC):
    """Produces each case's result unless it is already up to date. A failing case does not stop the others.

    If only a case's targets have changed, its mask and tree are kept and its routes are planned again.

    Args:
        targets: the `targets` option, in any form that `read_targets` accepts.
        coordinates: the coordinate system of targets that do not specify their own.
        replanner: plans on saved trees, and provides the writer.
        context: provides the config that is recorded with each result.
        jobs: the maximum number of concurrent cases; see `Scheduler`.
        memory_gb: the memory budget; see `Scheduler`.
    """

    input_noun, completed_verb = "scans", "segmented"  # for the console
    device = torch.device("cpu")

    def __init__(
        self,
        targets: object,
        coordinates: str | None,
        replanner: Replanner,
        context: RunContext,
        jobs: int | None,
        memory_gb: float | None,
    ) -> None:
        self.targets, self.coordinates, self.context = targets, coordinates, context
        self.replanner, self.writer = replanner, replanner.writer
        self.summary = Summary(self.writer.output_dir)
        self.cohort = CohortTables(self.writer.output_dir)
        self.cohort_due_time = time.monotonic() + MIN_COHORT_INTERVAL_S
        self.scheduler = Scheduler(jobs, memory_gb, owns_process=context.owns_process)

    @abstractmethod
    def prepare_run(self) -> dict[str, Any]:
        """Load the resources that all cases share, and return their common provenance."""

    @abstractmethod
    def list_cases(self) -> list[Case]:
        """Return the cases, each with "case", "input", "image" and any "targets"."""

    @abstractmethod
    def process_case(self, case: Case) -> None:
        """Write the result of `case`, including its "provenance"."""

    def run(self) -> None:
        """Process this rank's cases and update the tables. Raises `SystemExit` at the end if any case failed."""
        provenance = self.prepare_run()
        self.writer.prepare_output_dir()
        init_distributed(torch.device("cpu"))  # the ranks exchange only lists of cases
        cases = self._broadcast_cases()
        try:
            rows = self._process_cases(shard_by_rank(cases), provenance)
        finally:
            self.summary.save_rows()
            cohort_errors = self._update_cohort(cases)
        if not cases:  # rank 0 has reported the error
            return
        rows, cohort_errors = all_gather_list(rows), all_gather_list(cohort_errors)
        if get_rank() == 0:
            self._report_totals(rows, cohort_errors)

    def attach_targets(self, cases: list[Case]) -> list[Case]:
        """Add "targets" to the cases that have any. Call this before name allocation, which may add suffixes."""
        if self.targets is None:
            return cases
        name_counts = Counter(case["case"] for case in cases)
        targets = read_targets(self.targets, self.coordinates, [case["case"] for case in cases])
        for name, count in name_counts.items():
            if count > 1 and targets[name]:
                raise InputError(f"targets: {count} inputs have the name {name}; process each in a separate run")
        return [case | {"targets": targets[case["case"]]} if targets.get(case["case"]) else case for case in cases]

    def allocate_directories(self, cases: list[Case], *, is_complete_listing: bool) -> list[Case]:
        """Return the cases with their final names: see `allocate_case_directories`."""
        output_dir = self.writer.output_dir
        return allocate_case_directories(cases, output_dir, self.summary, is_complete_listing=is_complete_listing)

    def get_planning_provenance(self, case: Case) -> dict[str, Any]:
        """Return the record's `planned_with` for `case`, as a dict with that one key."""
        targets, options = case.get("targets", ()), case.get("planner_options", {})
        return {"planned_with": build_planning_provenance(self.context, targets, options)}

    def estimate_memory_gb(self, case: Case) -> float:
        """Return the memory that `case` needs beyond the imported libraries."""
        return estimate_case_gb(case.get("ct", case)["image"])

    def select_input(self, case: Case) -> Case:
        """Return `case` with the "image" to process. An error fails only this case."""
        return case

    def list_saved_results(self, case: Case, directory: SavedResult) -> list[SavedResult]:
        """Return the directories that may hold a user's work on `case`, ending with `directory`."""
        return [directory]

    def update_case(self, case: Case, directory: CaseDirectory, provenance: dict[str, Any], log: list[str]) -> bool:
        """Bring `directory` up to date, append console lines to `log`, and return whether its mask was kept."""
        digest, latest_result = hash_scan(case["image"]), directory.find_latest_result()
        if digest and latest_result.read_input_field("digest") == digest:
            case = restore_saved_targets(case, latest_result)
        if _is_up_to_date(directory, digest, provenance):
            planning_provenance = self.get_planning_provenance(case)
            if directory.read_record().get("planned_with") == planning_provenance["planned_with"]:
                return True
            if "tree" in (outputs := directory.list_outputs()):
                self.replanner(case | {"extra_outputs": outputs}, directory.path / TREE_FILE, planning_provenance)
                log.append("The routes were planned again on the saved tree.")
                return True
        if "targets" in case and directory.read_input_field("digest") == digest and directory.is_intact():
            mask = nib.Nifti1Image.from_filename(directory.path / MASK_FILE)  # validate targets before archiving
            check_targets_inside(case["targets"], Grid(mask.shape, mask.affine))
        directory.check_no_conflicts(self.writer.list_file_names())
        try:
            earlier_tree = read_saved_tree(latest_result)
        except InputError as error:
            earlier_tree = None
            log.append(f"Any names corrected in the earlier tree are not kept: {error}.")
        if earlier_tree:
            case = case | {"saved_trees": [earlier_tree]}
            if earlier_tree.corrected_ids:  # only tree.json stores the corrections
                case |= {"always_trace": True, "extra_outputs": {"tree"}}
        if directory.archive_result():
            log.append(f"An earlier result was moved to {directory.archive_path}.")
        if "error" in case:
            raise InputError(case["error"])
        input_provenance = {"input": {"path": case["input"], "digest": digest}}
        self.process_case(case | {"provenance": input_provenance | provenance | self.get_planning_provenance(case)})
        if not directory.read_record():
            raise InputError("postprocessing: wrote no result; it must include @writer")
        log += describe_changed_names(earlier_tree, directory)
        return False

    def _broadcast_cases(self) -> list[Case]:
        """Return rank 0's `list_cases()` on every rank, so that all ranks use the same case names."""
        cases = []
        try:
            if get_rank() == 0:
                cases = self.list_cases()
        finally:
            cases = all_gather_list(cases)
        return cases

    def _process_cases(self, cases: Sequence[Case], provenance: dict[str, Any]) -> list[Row]:
        rows = []
        title = self.input_noun.title() + f" of rank {get_rank()}" * (get_world_size() > 1)
        task = partial(self._try_case, cases, provenance)
        outcomes = self.scheduler.run_tasks(
            task, len(cases), lambda index: self.estimate_memory_gb(cases[index]), self.device
        )
        with (
            closing(outcomes),
            logging_redirect_tqdm(),
            tqdm(outcomes, title, len(cases), unit=f" {self.input_noun}", disable=len(cases) < 2) as progress,
        ):
            for number, (index, result, output) in enumerate(progress, 1):
                case = cases[index]
                row, log = self._describe_failure(case, result) if isinstance(result, WorkerExitError) else result
                # One message, so that the lines of different ranks are not interleaved.
                logger.info("\n  ".join([f"[{number}/{len(cases)}] {case['case']}", *output, *log]))
                rows.append(row | {"input": case["input"]})
                self.summary.add_row(rows[-1])
                if number < len(cases) and time.monotonic() > self.cohort_due_time:
                    self._update_cohort(cases)  # the final update reports any errors
        return rows

    def _update_cohort(self, cases: Sequence[Case]) -> list[str]:
        """Update the cohort tables if they exist or one of `cases` is measured, and return the error messages."""
        start_time, output_dir = time.monotonic(), self.writer.output_dir
        is_measured = any((output_dir / case["case"] / MEASUREMENTS_FILE).exists() for case in cases)
        errors = self.cohort.update_files() if cases and (is_measured or self.cohort.has_files()) else []
        duration_s = time.monotonic() - start_time
        self.cohort_due_time = start_time + max(MIN_COHORT_INTERVAL_S, COHORT_INTERVAL_FACTOR * duration_s)
        return errors

    def _try_case(self, cases: Sequence[Case], provenance: dict[str, Any], index: int) -> tuple[Row, list[str]]:
        """Return a case's summary row and its console lines, whether it succeeds or fails. It may run in a worker."""
        case, start_time, log = cases[index], time.perf_counter(), list[str]()
        directory = CaseDirectory(self.writer.output_dir, case["case"])
        try:
            with directory.get_lock():  # the workers of a killed torchrun may still be running
                case = self._restore_planner_options(self.select_input(case), directory)
                edit_messages = self._describe_unused_edits(case, directory)
                log += edit_messages
                was_kept = self.update_case(case, directory, provenance, log)
                if directory.read_record().get("planned_with"):
                    log += [
                        f"The saved {name} of {value:g} is kept." for name, value in case["planner_options"].items()
                    ]
                timing = "in an earlier run" if was_kept else f"in {time.perf_counter() - start_time:.1f} s"
                log += describe_result(directory, timing)
                row = _create_success_row(directory, case, was_kept=was_kept)
                if edit_messages:
                    row["cautions"] = "; ".join(filter(None, [row["cautions"], "unused_edit"]))
        except Exception as error:
            row, failure_log = self._describe_failure(case, error)
            log += failure_log
        if row["cause"]:
            gc.collect()  # the exception's frames reference the scan in a cycle
        return row | {"seconds": f"{time.perf_counter() - start_time:.1f}"}, log

    def _describe_failure(self, case: Case, error: Exception) -> tuple[Row, list[str]]:
        row, directory = _create_failure_row(case, error), CaseDirectory(self.writer.output_dir, case["case"])
        log = [*case.get("notes", []), f"{row['status']}: {row['cause']}"]
        # If only replanning or the measurements failed, the mask can still be scored. A killed worker may not have
        # checked that it is up to date.
        if directory.is_intact() and not isinstance(error, WorkerExitError):
            was_kept = not any(isinstance(cause, IncompleteResultError) for cause in list_causes(error))
            row = _create_success_row(directory, case, was_kept=was_kept) | {"cause": row["cause"]}
            log.append("The mask is kept, and any saved routes are unchanged." if was_kept else "The rest is saved.")
        return row, log

    def _restore_planner_options(self, case: Case, directory: CaseDirectory) -> Case:
        options: dict[str, float] = {}
        for saved in self.list_saved_results(case, directory.find_latest_result()):
            options |= read_planner_options(saved, self.replanner.roadmap.planner, self.context)
        return case | {"planner_options": options}

    def _describe_unused_edits(self, case: Case, directory: CaseDirectory) -> list[str]:
        sources = (case["image"], case.get("ct", {}).get("image"), self.targets)
        used_paths = {Path(source).resolve() for source in sources if isinstance(source, str)}
        saved_results = (saved for saved in self.list_saved_results(case, directory) if saved.has_file(RECORD_FILE))
        return [CAUTION_PREFIX + text for saved in saved_results for text in describe_unused_edits(saved, used_paths)]

    def _report_cohort_files(self) -> list[str]:
        """Log the index's path, or any name conflicts. Those are returned as errors if measurements were requested."""
        paths = self.cohort.list_user_files()
        messages = [f"{path}: was not written, because a file of yours has that name; move it" for path in paths]
        if "outputs" in self.context.given_ids and "measurements" in self.writer.outputs and messages:
            return messages
        for message in messages or [f"All cases in the output directory: {self.writer.output_dir / INDEX_FILE}"]:
            logger.info(CAUTION_PREFIX * bool(paths) + message)
        return []

    def _report_totals(self, rows: list[Row], cohort_errors: list[str]) -> None:
        if len(rows) > 1:
            status_counts = Counter(row["status"] for row in rows)
            kept_count = sum(row["kept"] == "yes" for row in rows)
            caution_count = sum(bool(row["cautions"]) for row in rows)
            logger.info(
                f"{status_counts[SEGMENTED]} of {len(rows)} {self.input_noun} {self.completed_verb} "
                f"({kept_count} in an earlier run, {caution_count} with cautions), "
                f"{status_counts[REFUSED]} refused, {status_counts[FAILED]} failed: see {self.summary.path}"
            )
        if self.cohort.has_files():
            cohort_errors = cohort_errors or self._report_cohort_files()
        errors = sorted(f"{row['case']}: {row['cause']}" for row in rows if row["cause"]) + sorted(set(cohort_errors))
        if errors:
            raise SystemExit("\n".join(f"error: {error}" for error in errors))


def _is_up_to_date(directory: CaseDirectory, digest: str, provenance: dict[str, Any]) -> bool:
    record = directory.read_record()
    is_same_scan = bool(digest) and directory.read_input_field("digest") == digest
    is_same_method = all(record.get(field) == value for field, value in provenance.items())
    return is_same_scan and is_same_method and record.keys() >= REQUIRED_RECORD_FIELDS and directory.is_intact()


def _create_success_row(directory: CaseDirectory, case: Case, *, was_kept: bool) -> Row:
    kinds = dict.fromkeys(caution["kind"] for caution in directory.read_record().get("cautions", []))
    return create_summary_row(case["case"], SEGMENTED, cautions="; ".join(kinds), kept="yes" if was_kept else "no")


def _create_failure_row(case: Case, error: Exception) -> Row:
    expected_error = find_expected_error(error)
    cause = str(expected_error)
    if expected_error is None:
        logger.error("Unexpected error in %s:", case["case"], exc_info=error)
        root_error = list_causes(error)[-1]
        cause = f"unexpected {type(root_error).__name__}: {root_error}"
    if case["input"] not in cause:
        cause = f"{case['input']}: {cause}"
    status = REFUSED if isinstance(expected_error, InputError) else FAILED
    return create_summary_row(case["case"], status, cause=" ".join(cause.splitlines()))
