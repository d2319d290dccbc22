"""Writing one case's result files."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..constants import (
    MASK_FILE,
    MEASUREMENTS_FILE,
    OUTPUT_FILES,
    PREVIEW_FILE,
    PROBABILITY_FILE,
    RECORD_FILE,
    ROUTES_FILE,
)
from ..errors import InputError, report_write_errors
from ..export.case_data import CaseData
from ..export.curves import write_curves
from ..export.dicom_seg import check_dicom_seg, write_dicom_seg
from ..export.label_maps import write_label_maps, write_lesion_map
from ..export.meshes import write_glb, write_stl
from ..export.preview import draw_preview
from ..export.report.page import write_report
from ..export.scan_masks import SCAN_MASKS, write_scan_masks
from ..export.tree_files import write_tree
from ..io.digest import hash_file
from ..io.documents import write_document
from ..io.gap_comments import encode_gap_comments
from ..io.masks import Mask
from ..io.nifti_writer import save_nifti
from ..io.oriented_scan import OrientedScan
from ..io.scan import Scan
from ..measurements.case_lungs import LungFigures
from ..measurements.document import measure_case, summarize_case
from ..segmentation.lung_segmentation import Lungs
from ..segmentation.probability import ProbabilityMap
from ..tree.tree import Tree
from ..utils.coordinates import Grid
from .case_directory import CaseDirectory, SavedResult

SCAN_OUTPUTS = {"preview", "dicom_seg", *SCAN_MASKS}  # need the scan, and do not depend on the tree's names
NETWORK_OUTPUTS = {"probability"}  # require inference
# The outputs that are written only if there is a tree.
TREE_WRITERS: dict[str, Callable[[CaseData, Path], None]] = {
    "tree": lambda case_data, directory: write_tree(case_data.tree, directory),
    "labels": write_label_maps,
    "lesions": write_lesion_map,
    "stl": write_stl,
    "glb": write_glb,
    "curves": write_curves,
    "dicom_seg": write_dicom_seg,
    "report": write_report,  # the last two wait for the measurements
    "measurements": lambda case_data, directory: _write_measurements(case_data.get_measurements(), directory),
}


class MeasurementError(RuntimeError):
    """The measurements failed for an unexpected cause."""


class IncompleteResultError(RuntimeError):
    """A new result was saved without its measurements."""


@dataclass(frozen=True, kw_only=True, repr=False)
class CaseResult:
    """The inputs of all output files of one case."""

    record: dict[str, Any]  # the content of airway.json
    mask: Mask
    tree: Tree | None = None
    routes: dict[str, Any] | None = None  # the content of routes.json
    scan: OrientedScan | None = None
    lungs: Lungs | None = None  # those of `scan` and `mask`
    lung_figures: LungFigures | None = None  # if they are already known
    probability: ProbabilityMap | None = None
    dicom_files: Sequence[str] = ()  # the series that the scan was read from
    measurements: dict[str, Any] | None = None  # the content of measurements.json, if it is already known


class ResultWriter:
    """Writes results to `output_dir/<case>`.

    Args:
        output_dir: the directory that contains the cases' directories.
        outputs: keys of `OUTPUT_FILES`, as a list or separated by commas. The mask and its record are always written.
    """

    def __init__(self, output_dir: str | Path, outputs: str | Sequence[str]) -> None:
        self.output_dir = Path(str(output_dir))
        names = outputs if isinstance(outputs, list | tuple) else str(outputs).split(",")
        self.outputs = {str(name).strip() for name in names}
        if unknown_outputs := sorted(self.outputs - OUTPUT_FILES.keys()):
            raise InputError(f"outputs: {unknown_outputs[0]!r} is not one of {', '.join(OUTPUT_FILES)}")
        if "measurements" in self.outputs:  # they refer to the tree's branches
            self.outputs.add("tree")

    @property
    def needs_tree(self) -> bool:
        """Whether any of `outputs` is made from the tree."""
        return not self.outputs.isdisjoint(TREE_WRITERS)

    def prepare_output_dir(self) -> None:
        """Create `output_dir`, and raise `InputError` now rather than after inference if it is not writable."""
        try:
            self.output_dir.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.output_dir).close()
        except OSError as error:
            raise InputError(f"output_dir: {self.output_dir} cannot be written ({error.strerror})") from error

    def list_file_names(self) -> list[str]:
        """Return the names of the files of the mask, the record and `outputs`."""
        return [MASK_FILE, RECORD_FILE, *(name for output in self.outputs for name in OUTPUT_FILES[output])]

    def list_dicom_files(self, source: object, extra_outputs: Collection[str] = ()) -> list[str]:
        """Return the files of a scan's `source` if DICOM-SEG is requested, after `check_dicom_seg` accepts them."""
        if "dicom_seg" not in self.outputs.union(extra_outputs):
            return []
        files = source if isinstance(source, list) else []
        check_dicom_seg(files)
        return files

    def write_result(self, result: CaseResult, extra_outputs: Collection[str] = ()) -> list[Path]:
        """Write `outputs` and `extra_outputs` atomically, archive any earlier result, and return the files' paths.

        Raises:
            IncompleteResultError: if the measurements failed.
        """
        outputs, record, error = self.outputs.union(extra_outputs), dict(result.record), None
        with self.stage_result(record) as directory, ThreadPoolExecutor(1) as executor:
            volumes_future = executor.submit(_write_volumes, result, outputs, directory)  # compression releases the GIL
            write_scan_masks(result.lungs, outputs, directory)
            if result.routes:
                write_document(result.routes, directory / ROUTES_FILE)
            try:
                write_tree_outputs(result, outputs, directory)
            except MeasurementError as measurement_error:
                error = measurement_error
                record.pop("code_sha256", None)  # so that a rerun does not keep the incomplete result
            volumes_future.result()
        if error:
            raise IncompleteResultError(f"{record['case']} was saved without its measurements") from error
        return CaseDirectory(self.output_dir, result.record["case"]).list_files()

    @contextmanager
    def stage_result(self, record: dict[str, Any]) -> Iterator[Path]:
        """Yield a directory whose files, with `record` and their digests, become the result of the record's case.

        If the record has "mask_is_input", the mask in the case's directory is the user's, and stays as it is.
        """
        case_directory = CaseDirectory(self.output_dir, record["case"])
        with report_write_errors(case_directory.path), case_directory.stage_result() as staging_directory:
            yield staging_directory
            files = {file.name: file for file in sorted(staging_directory.iterdir())}
            if record.get("mask_is_input") and MASK_FILE in files:
                files[MASK_FILE].unlink()
                files[MASK_FILE] = case_directory.path / MASK_FILE
            digests = {name: hash_file(file) for name, file in files.items()}
            write_document(record | {"files_sha256": digests}, staging_directory / RECORD_FILE)


def write_tree_outputs(result: CaseResult, outputs: Collection[str], directory: Path) -> None:
    """Write the `outputs` that are in `TREE_WRITERS`, if the result has a tree.

    Raises:
        MeasurementError: after all other outputs were written.
    """
    if result.tree is None:
        return
    case_data = _create_case_data(result, result.tree)
    with ThreadPoolExecutor(1) as executor:  # the array operations release the GIL
        is_measured = "measurements" in outputs and not result.measurements
        future = executor.submit(lambda: _measure_case(result, case_data) if is_measured else result.measurements)
        case_data.get_measurements = lambda: None if future.exception() else future.result()
        for name, write in TREE_WRITERS.items():
            if name in outputs:
                write(case_data, directory)
    if error := future.exception():
        raise MeasurementError(f"the measurements of {result.record['case']} failed") from error


def measure_result(result: CaseResult) -> dict[str, Any] | None:
    """Return the content of `measurements.json`, or None if the result lacks a tree or a scan."""
    return _measure_case(result, _create_case_data(result, result.tree)) if result.tree else None


def restore_measurements(saved: SavedResult, renamed_tree: Tree | None, directory: Path) -> dict[str, Any] | None:
    """Write any measurements of `saved` to `directory`, and return them. A `renamed_tree` needs no CT."""
    if not (measurements := saved.read_measurements()):
        return None
    if renamed_tree is None:
        shutil.copyfile(saved.path / MEASUREMENTS_FILE, directory / MEASUREMENTS_FILE)
    else:
        _write_measurements(measurements := summarize_case(renamed_tree, measurements), directory)
    return measurements


def _create_case_data(result: CaseResult, tree: Tree) -> CaseData:
    scan = Scan(result.scan.hu, result.scan.affine) if result.scan else None
    return CaseData(result.record, result.mask, tree, result.routes, scan, result.dicom_files)


def _measure_case(result: CaseResult, case_data: CaseData) -> dict[str, Any] | None:
    if result.lungs is None:
        return None
    return measure_case(case_data.tree, result.lungs, case_data.count_lumen_voxels, result.record, result.lung_figures)


def _write_measurements(measurements: dict[str, Any] | None, directory: Path) -> None:
    if measurements:
        write_document(measurements, directory / MEASUREMENTS_FILE)


def _write_volumes(result: CaseResult, outputs: Collection[str], directory: Path) -> None:
    voxels, affine, gaps = result.mask.voxels.view(np.uint8), result.mask.affine, result.record["bridged_gaps"]
    save_nifti(voxels, affine, directory / MASK_FILE, encode_gap_comments(gaps))
    if "preview" in outputs:
        if result.lungs is None:
            raise InputError("outputs: preview needs the mask's scan")
        draw_preview(result.lungs.scan, result.lungs.airway_voxels, gaps).save(directory / PREVIEW_FILE)
    if "probability" in outputs:
        if result.probability is None:
            raise InputError("outputs: probability is computed only by inference")
        save_nifti(result.probability.resample_to(Grid(voxels.shape, affine)), affine, directory / PROBABILITY_FILE)
