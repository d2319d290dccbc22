"""Planning and saving of a browser's draft, with the components of the roadmap command.

A draft is a JSON object with the `revision` that it is based on, `targets` in the stored format of `Target`, `labels`
(new branch labels or null, by branch id) and `instruments` (the diameters, by `INSTRUMENT_IDS`).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from monai.transforms import Compose

from ..constants import TREE_FILE
from ..context import RunContext
from ..errors import InputError
from ..export.report.page import UNCHECKED_PATENCY_MESSAGE
from ..io.documents import write_document
from ..planning import INSTRUMENT_IDS, Target
from ..planning.targets.points import OBJECT_KEYS
from ..planning.targets.reader import check_targets_inside, read_targets
from ..results.case_directory import CaseDirectory
from ..results.saved_planning import read_planner_options, restore_saved_targets
from ..transforms import BuildRoadmapd, SaveImageResultsd
from ..tree.anatomy import BRONCHUS_NAMES, LOBE_COLORS, SUBSEGMENTS
from ..tree.document import tree_document
from ..utils.coordinates import convert_affine_ras_lps
from ..utils.files import atomic_write
from ..workflows import Replanner, RoadmapWorkflow
from ..workflows.batch import Case
from .cases import ConflictError, OpenCase, compute_revision
from .labels import get_own_label, relabel_tree

BRANCH_FIELDS = ("id", "parent", "lobe", "segment", "subsegment", "generation", "diameter_mm", "points", "bridged")


class CaseEditor:
    """Describes a case to the browser, and plans and saves its drafts. `ViewWorkflow` documents the parameters."""

    def __init__(self, roadmap: BuildRoadmapd, outputs: str | Sequence[str], context: RunContext) -> None:
        self.roadmap, self.outputs, self.context = roadmap, outputs, context

    def describe_case(self, case: OpenCase) -> dict[str, Any]:
        """Return the saved state of `case`, and the geometry of its scan."""
        planner = replace(self.roadmap.planner, **self._read_planner_options(case))
        return {
            "revision": case.revision,
            "scan_id": case.scan_id,
            "tree_id": case.record.get("tree", {}).get("shape_sha256"),
            "shape": case.scan.hu.shape,
            "voxel_to_lps": convert_affine_ras_lps(case.scan.affine).tolist(),
            "targets": [target.to_dict() for target in restore_saved_targets({}, case.directory).get("targets", ())],
            "instruments": {id: getattr(planner, id) for id in INSTRUMENT_IDS},
            "branches": self.list_branches(case, {}),
            "bronchus_names": BRONCHUS_NAMES,
            "subsegments": SUBSEGMENTS,
            "lobe_colors": {lobe or "": color for lobe, color in LOBE_COLORS.items()},
            "cautions": [caution["message"] for caution in case.record.get("cautions", [])],
            "patency_warning": "" if case.record.get("patency_checked") else UNCHECKED_PATENCY_MESSAGE,
        }

    def list_branches(self, case: OpenCase, labels: dict[str, str | None]) -> list[dict[str, Any]]:
        """Return the branches with the labels that follow from `labels`."""
        tree = relabel_tree(case.tree, labels)
        return [
            {field: branch[field] for field in BRANCH_FIELDS} | {"label": get_own_label(tree, branch["id"])}
            for branch in tree_document(tree)["branches"]
        ]

    def plan_draft(self, case: OpenCase, draft: dict[str, Any]) -> dict[str, Any] | None:
        """Return the `routes.json` that saving `draft` would write. Only new or changed targets are planned."""
        tree, entries = relabel_tree(case.tree, draft["labels"]), self._create_entries(case, draft)
        planner, targets = self.roadmap.create_planner(entries), entries["targets"]
        if not targets:
            return None
        check_targets_inside(targets, tree.grid)
        keys = [repr((target, planner, draft["labels"])) for target in targets]
        new_targets = {key: target for key, target in zip(keys, targets, strict=True) if key not in case.target_plans}
        plan = planner(tree, list(new_targets.values()), case.lungs)
        case.target_plans.update(zip(new_targets, plan["targets"], strict=True))
        for key in case.target_plans.keys() - keys:
            del case.target_plans[key]
        return plan | {"targets": [case.target_plans[key] for key in keys]}

    def save_draft(self, case: OpenCase, draft: dict[str, Any]) -> None:
        """Update the result as editing the names in `tree.json` and running the roadmap command on it would.

        Raises:
            ConflictError: if the result is no longer `case.revision`.
            InputError: if `draft` is invalid, or the result or the output directory's tables cannot be updated.
        """
        entries, tree_path = self._create_entries(case, draft), case.directory.path / TREE_FILE
        document = tree_document(relabel_tree(case.tree, draft["labels"]))
        entries |= {"case": case.name, "image": str(tree_path), "in_place": True}
        entries["input"] = case.directory.read_input_field("path") or str(tree_path)
        replanner = Replanner(self.roadmap, SaveImageResultsd("pred", str(case.output_dir), self.outputs))
        with case.directory.get_lock():
            if compute_revision(case.directory) != case.revision:
                raise ConflictError(f"{case.directory.path}: has changed since it was opened")
            entries["routes"] = self.plan_draft(case, draft)  # the page has usually requested every target's plan
            original_tree = tree_path.read_bytes()
            if draft["labels"]:
                with atomic_write(tree_path) as temporary_path:
                    write_document(document, temporary_path)
            try:
                _DraftWorkflow(entries, replanner, self.context).run()
            except (SystemExit, Exception) as error:
                if draft["labels"] and case.directory.read_record() == case.record:  # the result was not replaced
                    with atomic_write(tree_path) as temporary_path:
                        temporary_path.write_bytes(original_tree)
                if isinstance(error, SystemExit):
                    raise InputError(str(error).removeprefix("error: ")) from None
                raise

    def _read_planner_options(self, case: OpenCase) -> dict[str, Any]:
        return read_planner_options(case.directory, self.roadmap.planner, self.context)

    def _create_entries(self, case: OpenCase, draft: dict[str, Any]) -> Case:
        """Return the entries for planning `draft` on the CT of `case`, validated as the command line's are."""
        objects = [{key: target[key] for key in OBJECT_KEYS if key in target} for target in draft["targets"]]
        targets = read_targets(objects or None, "LPS", [case.name])[case.name]
        for index, stored_target in enumerate(map(Target.from_dict, draft["targets"])):
            targets[index] = replace(targets[index], lesion=stored_target.lesion, notes=stored_target.notes)
        options = self._read_planner_options(case) | {id: draft["instruments"].get(id) for id in INSTRUMENT_IDS}
        options = {name: value for name, value in options.items() if value != getattr(self.roadmap.planner, name)}
        return {"targets": targets, "scan": case.scan, "lungs": case.lungs, "planner_options": options}


class _DraftWorkflow(RoadmapWorkflow):
    """The roadmap command for one saved tree, with the targets, options and scan in `case` instead of flags."""

    def __init__(self, case: Case, replanner: Replanner, context: RunContext) -> None:
        super().__init__(case["image"], None, None, Compose(), Compose(), None, None, replanner, context)
        self.case = case

    def list_cases(self) -> list[Case]:
        return [self.case]

    def _restore_planner_options(self, case: Case, directory: CaseDirectory) -> Case:
        return case
