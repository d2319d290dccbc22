"""The API's result type."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel as nib

from ..context import RunContext
from ..errors import InputError
from ..export.scan_masks import compute_scan_mask
from ..io.candidates import open_candidates
from ..io.gap_comments import BridgedGap, encode_gap_comments
from ..io.nifti_writer import build_nifti_image
from ..planning import INSTRUMENT_IDS
from ..results.cohort_updates import get_cohort_updater
from ..results.findings import Caution
from ..results.provenance import build_planning_provenance
from ..results.writer import measure_result
from ..transforms import SaveImageResultsd
from ..transforms.base import convert_tensor_to_mask, find_lungs
from ..transforms.writing import create_case_result
from ..tree.tree import Tree
from ..utils.affines import get_affine
from .inputs import PathLike


class CautionWarning(UserWarning):
    """A result has a caution. The message starts with the name of the case and the kind of caution."""


class Result:
    """The airways of one scan or mask. Nothing is written until `save` is called."""

    def __init__(self, data: Mapping[Any, Any]) -> None:
        self._data = {**data, "lungs": find_lungs(data, convert_tensor_to_mask(data["pred"]))}

    def __repr__(self) -> str:
        findings = self._data["findings"]
        fields = {
            "case": self._data["case"],
            "volume_ml": findings.volume_ml,
            "branches": findings.tree and findings.tree["branches"],
            "cautions": list(dict.fromkeys(caution["kind"] for caution in findings.cautions)),
        }
        return f"Result({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    @cached_property
    def mask(self) -> nib.Nifti1Image:
        """The uint8 mask on the input's grid, in its axis order. It is a copy, so editing it does not affect `save`."""
        tensor = self._data["pred"]
        voxels = tensor.as_tensor()[0].numpy().copy(order="K")
        return build_nifti_image(voxels, get_affine(tensor), encode_gap_comments(self.bridged_gaps))

    @cached_property
    def probability(self) -> nib.Nifti1Image:
        """The float32 airway probability on the input's grid. It is 0 where the inferer evaluated no window.

        Raises:
            InputError: if the result was made from a mask.
        """
        if "probability" not in self._data:
            raise InputError("probability is computed only by inference, not from a mask")
        grid = self._data["scan"].native_grid
        return build_nifti_image(self._data["probability"].resample_to(grid), grid.affine)

    @cached_property
    def lungs(self) -> nib.Nifti1Image:
        """The uint8 mask of the lungs on the scan's grid. Raises `InputError` for a mask without its scan."""
        return self._build_scan_mask("lungs")

    @cached_property
    def vessels(self) -> nib.Nifti1Image:
        """The uint8 mask of the vessels in the lungs, as `lungs`."""
        return self._build_scan_mask("vessels")

    @cached_property
    def tree(self) -> Tree:
        """The named tree. It is a copy, so editing it does not affect `save`.

        Raises:
            InputError: if the tree was not requested, or if the mask is not a tree.
        """
        if "tree" not in self._data:
            messages = [caution["message"] for caution in self.cautions if caution["kind"] == "no_tree"]
            raise InputError(messages[0] if messages else "the tree was not traced, because of tree=False")
        return deepcopy(self._data["tree"])

    @cached_property
    def measurements(self) -> dict[str, Any]:
        """The content of `measurements.json`, computed on first use. It is a copy, as `tree` is.

        Raises:
            InputError: if the result has no tree, or was made from a mask without its scan.
        """
        _ = self.tree  # raises if there is none
        if self._measurements is None:
            raise InputError("measurements need the mask's scan; give ct")
        return deepcopy(self._measurements)

    @cached_property
    def _measurements(self) -> dict[str, Any] | None:
        return measure_result(create_case_result(self._data, "pred"))

    @property
    def routes(self) -> dict[str, Any] | None:
        """The content of `routes.json`; None without targets."""
        return self._data.get("routes")

    @property
    def cautions(self) -> list[Caution]:
        """Quality warnings, each with a `kind` and a `message`. Each was also issued as a `CautionWarning`."""
        return self._data["findings"].cautions

    @property
    def notes(self) -> list[str]:
        """Messages about how the input was read, such as which DICOM series was selected."""
        return list(self._data.get("notes", []))

    @property
    def bridged_gaps(self) -> list[BridgedGap]:
        """The gaps that reconnection closed. They are in the mask, but may not be open airway."""
        return self._data["findings"].bridged_gaps

    def save(self, folder: PathLike, outputs: Sequence[str] | None = None) -> list[Path]:
        """Write the mask, its record, any routes and `outputs` to the directory `folder`, and return their paths.

        `outputs` defaults to the tree, the report and, with a scan, the measurements. An earlier result there is moved
        to `.replaced` next to that directory, and any cohort tables next to it are updated: see `CohortUpdater`.
        """
        if outputs is None:
            outputs = ["tree", "report", *["measurements"] * ("scan" in self._data)]
        path = Path(folder).resolve()
        transform = SaveImageResultsd("pred", str(path.parent), outputs)
        writer = transform.result_writer
        if writer.needs_tree:
            _ = self.tree  # raises if there is none
        data = {**self._data, "case": path.name}
        if "measurements" in writer.outputs:
            _ = self.measurements  # raises without a scan
            data["measurements"] = self._measurements
        if self.routes:  # so that replanning keeps the targets and the instruments
            options = data.get("planner_options", {}) | {id: self.routes[id] for id in INSTRUMENT_IDS}
            data["provenance"] = {"planned_with": build_planning_provenance(RunContext({}), data["targets"], options)}
        with ExitStack() as stack:
            scan_source = None
            if "dicom_seg" in writer.outputs and "source" in self._data:  # an archive is extracted again
                candidates = stack.enter_context(open_candidates(*self._data["source"]))
                scan_source = candidates[self._data["candidate_index"]]["image"]
            dicom_files = writer.list_dicom_files(scan_source)
            writer.prepare_output_dir()
            files = transform(data | {"dicom_files": dicom_files})["files"]
        if errors := get_cohort_updater(path.parent).request_update():
            raise InputError(errors[0])
        return files

    def _build_scan_mask(self, output: str) -> nib.Nifti1Image:
        return build_nifti_image(*compute_scan_mask(output, self._data["lungs"]))


def warn_about_cautions(data: Mapping[Any, Any]) -> None:
    """Issue a `CautionWarning` for each caution in "findings", attributed to the caller of the API function."""
    for caution in data["findings"].cautions:
        warnings.warn(f"{data['case']}: {caution['kind']}: {caution['message']}", CautionWarning, stacklevel=3)
