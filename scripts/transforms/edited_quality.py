"""The roadmap step that updates the cautions of a saved result after its mask was edited."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..io.masks import Mask
from ..results.corrected_names import SavedTree
from ..results.findings import Caution, Findings
from ..segmentation.lungs import LungMask
from ..segmentation.reconnection import LUNG_ENTRY_MM
from ..tree.correspondence import TreeCorrespondence
from ..tree.tree import Tree
from ..utils.coordinates import lps_to_voxels
from .base import convert_tensor_to_mask
from .quality import CheckQualityd, describe_incomplete_tree, map_to_scan
from .reconnection import format_unjoined_message

TREE_KINDS = ("missing_side", "leak_stopped", "unjoined_airway")  # updated without the scan
COVERAGE_KINDS = ("missing_lobe", "short_tree")  # these need the scan
UNCHECKED_KIND = "not_rechecked"
MAX_ADDED_DISTANCE_MM = 5.0  # centerline added this near to a finding's point resolves it


class RecheckQualityd(CheckQualityd):
    """Updates the cautions that inference gave about a mask, if "is_edited". It follows `BuildRoadmapd`.

    Without a "scan", a caution that needs one becomes `not_rechecked`. `CheckQualityd` documents the parameters.
    """

    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Return "findings" without the cautions that the edit resolved."""
        findings = data["findings"]
        is_due = data.get("is_edited") or findings.has_caution(UNCHECKED_KIND)
        if not is_due or "tree" not in data or findings.missed_lungs is None:  # None: not a result of inference
            return {}
        mask = convert_tensor_to_mask(data[key])
        findings = _remove_resolved_findings(findings, mask, data["tree"], data.get("saved_trees", ()))
        cautions = [caution for caution in findings.cautions if caution["kind"] not in TREE_KINDS]
        if "scan" in data:
            cautions = [caution for caution in cautions if caution["kind"] not in (*COVERAGE_KINDS, UNCHECKED_KIND)]
            scan, scale = data["scan"], findings.body_scale or 1
            lungs = LungMask(scan.hu, scan.spacing_mm / scale, map_to_scan(mask, scan))
            warnings = list(self.check_coverage(lungs, scan.affine, scale))
        else:
            cautions, warnings = list(map(_mark_if_unchecked, cautions)), []
        warnings += describe_incomplete_tree(findings)
        if findings.unjoined_components:
            warnings.append(("unjoined_airway", format_unjoined_message(findings.unjoined_components)))
        cautions += [Caution(kind=kind, message=message) for kind, message in warnings]
        return {"findings": replace(findings, cautions=cautions)}


def _remove_resolved_findings(findings: Findings, mask: Mask, tree: Tree, saved_trees: Sequence[SavedTree]) -> Findings:
    added_points = TreeCorrespondence(saved_trees[-1].tree, tree).added_points if saved_trees else np.zeros((0, 3))

    def is_near_added_airway(point: Sequence[float]) -> bool:
        return bool((np.linalg.norm(added_points - point, axis=1) <= MAX_ADDED_DISTANCE_MM).any())

    def is_in_mask(point: Sequence[float]) -> bool:
        index = np.rint(lps_to_voxels(np.array(point), mask.affine)).astype(int)
        return bool(((index >= 0) & (index < mask.voxels.shape)).all() and mask.voxels[tuple(index)])

    def is_reached(point: Sequence[float] | None) -> bool:
        return point is not None and (is_in_mask(point) or is_near_added_airway(point))

    entry_mm = LUNG_ENTRY_MM * (findings.body_scale or 1)
    return replace(
        findings,
        cautions=[caution for caution in findings.cautions if not is_reached(caution.get("point"))],
        missed_lungs=[side for side in findings.missed_lungs or () if _measure_reach_mm(tree, side) <= entry_mm],
        stopped_leaks=[leak for leak in findings.stopped_leaks if not is_near_added_airway(leak["neck"])],
        unjoined_components=[
            component for component in findings.unjoined_components or () if not is_reached(component["point"])
        ],
    )


def _measure_reach_mm(tree: Tree, side: str) -> float:
    """Return how far the tree extends to `side` of its whole root branch, which includes a lone main bronchus."""
    sign = 1 if side == "left" else -1  # LPS
    extents_mm = [(sign * branch.points[:, 0]).max() for branch in tree.branches]
    return max(extents_mm) - extents_mm[0]


def _mark_if_unchecked(caution: Caution) -> Caution:
    if caution["kind"] not in COVERAGE_KINDS:
        return caution
    detail = "the mask was edited since this was found, and only roadmap with --ct can check it again"
    return Caution(kind=UNCHECKED_KIND, message=f"{detail}: {caution['message']}")
