"""The steps from a mask to its named tree and the routes to targets."""

from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import Transform

from ..errors import InputError
from ..io.masks import Mask, get_voxel_volume_ml
from ..measurements.case_lungs import measure_lungs
from ..planning import INSTRUMENT_IDS, Planner
from ..planning.targets.reader import check_targets_inside
from ..results.corrected_names import apply_corrected_names
from ..results.findings import Findings
from ..segmentation.lung_segmentation import Lungs
from ..segmentation.lungs import sample_lung_voxels
from ..segmentation.patency import check_patency
from ..tree import Namer, Tracer, Tree
from ..tree.document import round_as_stored
from ..tree.obstructions import find_closures
from ..utils.components import encode_runs
from ..utils.coordinates import round_for_output, voxels_to_lps
from ..utils.sparse_voxels import encode_voxels
from .base import CaseTransform, convert_mask_to_tensor, convert_tensor_to_mask

MIN_REPORTED_TISSUE_ML = 0.25  # less may be the thin walls at junctions, which many masks cover


class CheckTargetsd(Transform):
    """Rejects "targets" outside the field of view of "scan", so that this fails before inference rather than after."""

    def __call__(self, data: Mapping[Hashable, Any]) -> Mapping[Hashable, Any]:
        """Return `data` unchanged, or raise `InputError`."""
        check_targets_inside(data.get("targets", []), data["scan"].native_grid)
        return data


class BuildRoadmapd(CaseTransform):
    """Adds the "tree" of a mask and the "routes" to any "targets", and adds the tree's cautions to "findings".

    Components that are not part of the tree are removed from the mask. If there is a "scan", the tree follows only
    the lumen that it shows. Tissue that the mask covers stays in the mask, and is listed in "findings". The names
    that a user corrected in any "saved_trees" replace the namer's. "planner_options" and `INSTRUMENT_IDS` modify
    `planner`.

    Args:
        keys: the key of the mask.
        tracer: extracts and measures the centerlines.
        namer: names the branches.
        planner: plans the routes.
        always_trace: trace the tree even if there are no targets.
        require_tree: raise `InputError` for a mask that is not a tree even if there are no targets. Otherwise such a
            mask gets a `no_tree` caution, so that it can still be corrected.
        measure_lungs: add the "lung_figures" that the measurements need, which another thread computes meanwhile.
    """

    def __init__(
        self,
        keys: KeysCollection,
        tracer: Tracer,
        namer: Namer,
        planner: Planner,
        always_trace: bool,
        require_tree: bool,
        measure_lungs: bool = False,
    ) -> None:
        super().__init__(keys)
        self.tracer, self.namer, self.planner = tracer, namer, planner
        self.always_trace, self.require_tree, self.measure_lungs = always_trace, require_tree, measure_lungs

    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Return the mask, "tree", "lungs", "routes" and "findings"; nothing without `always_trace` or targets."""
        if not data.get("always_trace", self.always_trace) and "targets" not in data:
            return {}
        mask, findings = convert_tensor_to_mask(data[key]), data["findings"]
        lungs = Lungs(data["scan"], mask) if data.get("scan") else None
        if not (self.measure_lungs and lungs and findings.body_scale):
            return self._build_roadmap(data, key, mask, lungs)
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(measure_lungs, lungs, findings.body_scale)
            entries = self._build_roadmap(data, key, mask, lungs)
        # If tracing changed the mask or the thread failed, the writer measures the lungs, and reports any error.
        is_valid = entries.get("lungs") is lungs and not future.exception()
        return entries | {"lung_figures": future.result() if is_valid else None}

    def _build_roadmap(
        self, data: Mapping[Hashable, Any], key: Hashable, mask: Mask, lungs: Lungs | None
    ) -> dict[Hashable, Any]:
        scan, findings, open_mask, tissue_voxels = data.get("scan"), data["findings"], mask, np.zeros((0, 3), int)
        try:
            if findings.has_caution("no_trachea"):  # tracing would name the widest bronchus as the trachea
                raise InputError("the scan shows no trachea to start the tree from")
            if scan is not None:
                patency = check_patency(mask, scan, findings.bridged_gaps, data.get("patency"))
                open_mask, tissue_voxels, findings = patency.mask, patency.tissue_voxels, findings.add_patency(patency)
            trace_result = self.tracer.trace(open_mask, findings.bridged_gaps, findings.body_scale or 1)
        except InputError as error:
            if self.require_tree or "targets" in data:
                raise
            caution = "no_tree", f"only the mask is given, because no tree could be traced: {error}."
            return {"findings": findings.replace_cautions("mask", [caution])}
        if trace_result.mask is not open_mask:
            mask = trace_result.mask
            mask.voxels[tuple(tissue_voxels.T)] = True
            findings, lungs = replace(findings, volume_ml=mask.volume_ml), scan and Lungs(scan, mask)
        lung_points = None if lungs is None else _sample_lung_points(lungs, findings.body_scale or 1)
        tree = round_as_stored(self.namer(trace_result.tree, lung_points))
        if scan is not None:
            covered_tissue = encode_runs(encode_voxels(tissue_voxels))
            findings = replace(findings, covered_tissue=covered_tissue, closures=find_closures(tree, scan))
        notes = [*trace_result.notes, *_describe_covered_tissue(tissue_voxels, mask.affine)]
        tree, findings = apply_corrected_names(tree, findings, data.get("saved_trees", ()))
        findings = findings.replace_cautions("mask", [("doubtful_mask", note) for note in notes])
        findings = findings.add_tree(tree, self.namer.find_cautions(tree))
        return {
            key: convert_mask_to_tensor(mask),
            "tree": tree,
            "lungs": lungs,
            "routes": self.plan_routes({**data, "lungs": lungs}, tree),
            "findings": findings,
        }

    def plan_routes(self, data: Mapping[Any, Any], tree: Tree) -> dict[str, Any] | None:
        """Return the content of `routes.json` for the "targets" in `data`, or None if there are none.

        The planner uses the CT of any "lungs" in `data`, and otherwise any "saved_plans".
        """
        planner, targets = self.create_planner(data), data.get("targets", [])
        check_targets_inside(targets, tree.grid)
        return planner(tree, targets, data.get("lungs"), data.get("saved_plans")) if targets else None

    def create_planner(self, data: Mapping[Any, Any]) -> Planner:
        """Return `planner` with the "planner_options" and any `INSTRUMENT_IDS` in `data`."""
        planner = replace(self.planner, **data.get("planner_options", {}))
        return replace(planner, **{id: data[id] for id in INSTRUMENT_IDS if id in data})


def create_mask_entries(mask: Mask, notes: Sequence[str], findings: Findings) -> dict[str, Any]:
    """Return the entries that segmentation would pass to `BuildRoadmapd`, for a mask from another source."""
    volume_ml = mask.volume_ml
    return {
        "is_edited": findings.volume_ml not in (None, volume_ml),
        "pred": convert_mask_to_tensor(mask),
        "notes": list(notes),
        "findings": replace(findings, volume_ml=volume_ml, patency_checked=False, covered_tissue=None, closures=None),
    }


def _sample_lung_points(lungs: Lungs, body_scale: float) -> np.ndarray:
    scan = lungs.scan
    voxels = sample_lung_voxels(scan.hu, scan.spacing_mm / body_scale, lungs.airway_voxels)
    return voxels_to_lps(voxels, scan.affine)


def _describe_covered_tissue(voxels: np.ndarray, affine: np.ndarray) -> list[str]:
    if (volume_ml := len(voxels) * get_voxel_volume_ml(affine)) < MIN_REPORTED_TISSUE_ML:
        return []
    center = voxels[np.linalg.norm(voxels - np.median(voxels, 0), axis=1).argmin()]
    return [
        f"The mask covers {volume_ml:.2g} ml that the CT shows as tissue, such as at LPS "
        f"{round_for_output(voxels_to_lps(center, affine).round())}: it is marked, and is not measured as lumen."
    ]
