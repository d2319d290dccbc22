"""The roadmap command: from any tool's mask, or a saved tree, to the tree, routes and report."""

from functools import partial
from pathlib import Path
from typing import Any

from monai.transforms import Compose

from ..constants import MASK_FILE, RECORD_FILE, TREE_FILE
from ..context import RunContext
from ..errors import GridMismatchError, InputError
from ..io.candidates import try_candidates
from ..io.cases import find_cases
from ..io.digest import hash_fallbacks, hash_scan
from ..io.formats import is_zip_source
from ..io.masks import pad_to_grid, read_mask
from ..io.pairing import pair_names
from ..results.case_directory import CaseDirectory, SavedResult
from ..results.corrected_names import describe_changed_names, read_saved_tree
from ..results.edited_masks import hash_slicer_segmentations, is_slicer_segmentation, read_edit, select_edit
from ..results.provenance import build_provenance
from ..results.roadmap_inputs import check_targets_unambiguous, find_masks_and_trees, is_tree_file
from ..results.saved_masks import find_saved_result, read_mask_and_findings, read_trees_beside_mask
from ..results.saved_planning import restore_saved_targets
from ..results.writer import NETWORK_OUTPUTS, SCAN_OUTPUTS
from ..transforms.roadmap import create_mask_entries
from .batch import BatchWorkflow, Case
from .replan import DIRECTORY_FIELDS, Replanner

PROVENANCE_FIELDS = ("input", "ct_digest", "version", "code_sha256", "weights_sha256", "settings", *DIRECTORY_FIELDS)


class RoadmapWorkflow(BatchWorkflow):
    """Traces each mask under `dataset_dir`, and plans again on each saved tree.

    A saved result inside `output_dir` is updated in place, and remains associated with its scan.

    Args:
        dataset_dir: a mask, a saved result, a `tree.json`, or a directory tree of them.
        ct: the masks' scans, for the measurements, the report's slices, the preview and DICOM-SEG.
        series: the number of the DICOM series to use from `ct`.
        preprocessing: reads a scan.
        postprocessing: traces a mask and writes its result.

    `BatchWorkflow` documents the other parameters.
    """

    input_noun, completed_verb = "masks", "mapped"

    def __init__(
        self,
        dataset_dir: str | None,
        ct: str | None,
        series: int | None,
        preprocessing: Compose,
        postprocessing: Compose,
        targets: object,
        coordinates: str | None,
        replanner: Replanner,
        context: RunContext,
        jobs: int | None = None,
        memory_gb: float | None = None,
    ) -> None:
        super().__init__(targets, coordinates, replanner, context, jobs, memory_gb)
        self.dataset_dir, self.ct, self.series = dataset_dir, ct, series
        self.preprocessing, self.postprocessing = preprocessing, postprocessing

    def prepare_run(self) -> dict[str, Any]:
        """Check that the inputs suffice for the outputs."""
        if not self.dataset_dir:
            raise InputError("dataset_dir: is needed; give --dataset_dir MASK, a directory of masks, or a saved result")
        if unavailable_outputs := sorted(NETWORK_OUTPUTS & self.writer.outputs):
            raise InputError(f"outputs: {unavailable_outputs[0]} is computed only by inference, not from a mask")
        # The measurements are a default output, which is written if there is a scan or the saved result has them.
        scan_outputs = SCAN_OUTPUTS | ({"measurements"} if "outputs" in self.context.given_ids else set())
        if self.ct is None and (unavailable_outputs := sorted(scan_outputs & self.writer.outputs)):
            raise InputError(f"outputs: {unavailable_outputs[0]} needs the mask's scan; give --ct")
        return build_provenance(self.context, None)

    def list_cases(self) -> list[Case]:
        """Return the masks and trees, with their targets, scans and output names."""
        cases = [self._mark_if_in_place(case) for case in find_masks_and_trees(Path(str(self.dataset_dir)))]
        cases = list(map(_select_mask_if_unchecked, self._attach_scans(self.attach_targets(cases))))
        check_targets_unambiguous(cases)
        for index, case in enumerate(cases):
            if "in_place" in case or find_saved_result(Path(case["image"])):
                cases[index] = restore_saved_targets(case, SavedResult(Path(case["image"]).parent))
        new_cases = [case for case in cases if "in_place" not in case]
        new_cases = self.allocate_directories(new_cases, is_complete_listing=False)
        return [case for case in cases if "in_place" in case] + new_cases

    def select_input(self, case: Case) -> Case:
        """Select a saved result's new edit instead of its mask or tree, unless `dataset_dir` names a file."""
        saved = find_saved_result(Path(case["image"]))
        if saved and Path(str(self.dataset_dir)).is_dir() and (edit_path := select_edit(saved)):
            return case | {"image": str(edit_path)}
        return case

    def list_saved_results(self, case: Case, directory: SavedResult) -> list[SavedResult]:
        """Return the input's directory, and then `directory` if that is another."""
        return [directory] if "in_place" in case else [SavedResult(Path(case["image"]).parent), directory]

    def update_case(self, case: Case, directory: CaseDirectory, provenance: dict[str, Any], log: list[str]) -> bool:
        """Update the result as `BatchWorkflow` does, or in place, and return whether its mask was kept.

        An in-place update keeps the result's outputs and, unless its mask is traced again, its provenance.
        """
        if "in_place" not in case:
            return super().update_case(case, directory, provenance | {"ct_digest": self._hash_ct(case)}, log)
        path, archived_files = Path(case["image"]), set(directory.archive_path.glob("*"))
        is_replan, earlier_outputs = is_tree_file(path), set(directory.list_outputs())
        earlier_tree = None if is_replan else read_saved_tree(directory)
        record_fields = {field: value for field, value in directory.read_record().items() if field in PROVENANCE_FIELDS}
        outputs = earlier_outputs
        if not is_replan:
            # The mask may have been edited, so a later inference run must not treat it as up to date.
            record_fields |= provenance | ({"ct_digest": self._hash_ct(case)} if "ct" in case else {})
            outputs = outputs - NETWORK_OUTPUTS - (set() if "ct" in case else SCAN_OUTPUTS)
            if not directory.owns_mask():
                record_fields["mask_is_input"] = True
            is_edit = path.name != MASK_FILE or not directory.is_unchanged(MASK_FILE)
            if is_edit and (digests := hash_slicer_segmentations(directory)):
                record_fields["resolved_edits"] = digests
        self.process_case(
            case | {"provenance": record_fields | self.get_planning_provenance(case), "extra_outputs": outputs}
        )
        if is_slicer_segmentation(path):
            log.append(f"The mask is now the edit in {path.name}.")
        if set(directory.archive_path.glob("*")) != archived_files:
            log.append(f"The result was updated in place; its earlier files are in {directory.archive_path}.")
        log += describe_changed_names(earlier_tree, directory)
        if dropped_outputs := sorted(earlier_outputs - set(directory.list_outputs())):
            log.append(f"Not written again, because they need --ct or inference: {', '.join(dropped_outputs)}.")
        return is_replan

    def process_case(self, case: Case) -> None:
        """Trace one mask, or plan on one tree. Of a study's series, the first with the mask's grid is its scan."""
        if "ct" in case:
            try_candidates(case["ct"], self.series, partial(self._process_input, case), GridMismatchError)
        else:
            self._process_input(case, None)

    def _process_input(self, case: Case, ct: Case | None) -> None:
        path, data = Path(case["image"]), dict(case)
        mask, notes, findings = (None, [], None) if is_tree_file(path) else read_mask_and_findings(path)
        if ct is not None:
            data["scan"] = scan = self.preprocessing({"image": ct["image"]})["scan"]
            if mask is not None:
                mask = pad_to_grid(mask, scan.affine, scan.hu.shape, str(path))
            elif (mask_path := path.with_name(MASK_FILE)).exists():
                pad_to_grid(read_mask(mask_path), scan.affine, scan.hu.shape, str(mask_path))  # checks the grid
            data["dicom_files"] = self.writer.list_dicom_files(ct["image"], case.get("extra_outputs", ()))
        if mask is None or findings is None:
            self.replanner(data, path, case["provenance"])
        else:
            data["saved_trees"] = [*case.get("saved_trees", ()), *read_trees_beside_mask(path)]
            self.postprocessing(data | create_mask_entries(mask, [*case.get("notes", []), *notes], findings))

    def _hash_ct(self, case: Case) -> str:
        """Return a digest of everything that determines which scan is read for `case`."""
        ct = case.get("ct", {"image": []})
        series_text = f" series {self.series}" if is_zip_source(ct["image"]) else ""
        return hash_scan(ct["image"]) + (hash_fallbacks(ct) if "candidates" in ct else "") + series_text

    def _mark_if_in_place(self, case: Case) -> Case:
        """Add "in_place" to a case whose input is, or is an edit of, the file that its result would replace."""
        path, output_dir = Path(case["image"]), self.writer.output_dir
        saved = SavedResult(path.parent.resolve())
        is_edit = is_slicer_segmentation(path) and saved.owns_mask() and read_edit(path, saved)
        if path.name not in (MASK_FILE, TREE_FILE) and not is_edit:
            return case
        if saved.has_file(RECORD_FILE) and saved.path == output_dir.resolve():
            raise InputError(
                f"output_dir: {output_dir} is a case's own directory; pass the directory that contains the cases"
            )
        for name in (str(saved.read_record().get("case")), case["case"]):
            if (output_dir / name).resolve() == saved.path:
                return case | {"case": name, "input": saved.read_input_field("path") or case["input"], "in_place": True}
        return case

    def _attach_scans(self, cases: list[Case]) -> list[Case]:
        if self.ct is None:
            return cases
        scans = {scan["case"]: scan for scan in find_cases(str(self.ct), series=self.series)}
        if len(cases) == len(scans) == 1:
            matches, unmatched_names = {cases[0]["case"]: next(iter(scans))}, list[str]()
        else:
            matches, unmatched_names, _ = pair_names([case["case"] for case in cases], scans)
        if unmatched_names:
            raise InputError(f"ct: {self.ct} has no scan named {', '.join(unmatched_names)}")
        if errors := [scans[name]["error"] for name in matches.values() if "error" in scans[name]]:
            raise InputError(f"ct: {errors[0]}")
        return [case | {"ct": scans[matches[case["case"]]], "scan_path": str(self.ct)} for case in cases]


def _select_mask_if_unchecked(case: Case) -> Case:
    """Replace a saved tree by its mask if a scan is given that the mask's patency was not yet checked against."""
    saved = find_saved_result(Path(case["image"]))
    if "ct" in case and saved and not saved.read_record().get("patency_checked") and saved.is_unchanged(MASK_FILE):
        return case | {"image": str(saved.path / MASK_FILE)}
    return case
