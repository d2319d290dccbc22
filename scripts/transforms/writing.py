"""The last post-processing step: writing the result files."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from monai.config import KeysCollection

from ..errors import InputError
from ..results.writer import CaseResult, ResultWriter
from .base import CaseTransform, convert_tensor_to_mask, find_lungs


class SaveImageResultsd(CaseTransform):
    """Writes the mask under `keys`, its record, any routes and the other `outputs` to `output_dir/<case>`.

    The optional entries "provenance" (further fields of the record), "extra_outputs" (in addition to `outputs`) and
    "dicom_files" (the series that a DICOM-SEG refers to) apply to one case. `ResultWriter` documents the parameters.

    MONAI Deploy removes this step, because its class name contains "SaveImage".
    """

    def __init__(self, keys: KeysCollection, output_dir: str, outputs: str | Sequence[str]) -> None:
        super().__init__(keys)
        self.result_writer = ResultWriter(output_dir, outputs)

    @property
    def needs_tree(self) -> bool:
        """Whether any of `outputs` is made from the tree."""
        return self.result_writer.needs_tree

    @property
    def needs_measurements(self) -> bool:
        """Whether `outputs` includes the measurements."""
        return "measurements" in self.result_writer.outputs

    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Write the result, and return the paths of its files under "files"."""
        if "findings" not in data or data["findings"].volume_ml is None:
            raise InputError("postprocessing: must list @connectivity and @to_scan_grid before @writer")
        has_tree = "tree" in data or data["findings"].has_caution("no_tree")
        if (self.needs_tree or "targets" in data) and not has_tree:
            raise InputError("postprocessing: must list @roadmap before @writer for these outputs or targets")
        return {"files": self.result_writer.write_result(create_case_result(data, key), data.get("extra_outputs", ()))}


def create_case_result(data: Mapping[Any, Any], key: Hashable) -> CaseResult:
    """Return the result that post-processing left in `data`, with the mask under `key`."""
    mask = convert_tensor_to_mask(data[key])
    findings = replace(data["findings"], volume_ml=mask.volume_ml)  # another step may have edited the mask
    lungs = find_lungs(data, mask)
    return CaseResult(
        record=findings.to_record(data["case"], data.get("notes", [])) | data.get("provenance", {}),
        mask=mask,
        tree=data.get("tree"),
        routes=data.get("routes"),
        scan=data.get("scan"),
        lungs=lungs,
        lung_figures=data.get("lung_figures") if lungs is data.get("lungs") else None,
        probability=data.get("probability"),
        dicom_files=data.get("dicom_files", ()),
        measurements=data.get("measurements"),
    )
