"""The measurements and cautions of a case, and their representation in `airway.json`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NotRequired, TypedDict

from ..io.gap_comments import BridgedGap
from ..segmentation.patency import PatencyResult
from ..segmentation.tree_search import StoppedLeak
from ..tree.anatomy import SEGMENTS
from ..tree.document import hash_tree_geometry
from ..tree.obstructions import find_obstruction_cautions
from ..tree.tree import Tree

RECORD_VERSION = 1
CAUTION_PREFIX = "Caution: "


class Caution(TypedDict):
    """A quality warning about a result."""

    kind: str
    message: str
    about: NotRequired[str]  # "patency", "mask", "names" or "corrections": the step that replaces this caution
    point: NotRequired[list[float]]  # LPS mm; an edit that extends the mask to it resolves this caution


class UnjoinedComponent(TypedDict):
    """Predicted airway with high evidence that is not connected to the tree, and so is not in the mask."""

    point: list[float]  # LPS mm; its closest point to the carina
    length_mm: float


class TreeSummary(TypedDict):
    """The size of a tree, and a digest of its geometry."""

    branches: int
    length_mm: float
    lobes_named: int
    segments_named: int
    shape_sha256: str


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The fields of `airway.json` that describe the mask and the tree. None means not determined, and is not stored."""

    volume_ml: float | None = None
    windows: int | None = None
    body_scale: float | None = None
    stopped_leaks: list[StoppedLeak] = field(default_factory=list)
    missed_lungs: list[str] | None = None
    bridged_gaps: list[BridgedGap] = field(default_factory=list)
    unjoined_components: list[UnjoinedComponent] | None = None
    patency_checked: bool = False  # whether the mask was checked against the CT
    covered_tissue: list[list[int]] | None = None  # the mask's voxels in tissue, from `encode_runs`
    closures: list[list[float]] | None = None  # from `find_closures`
    cautions: list[Caution] = field(default_factory=list)
    tree: TreeSummary | None = None
    corrected_branches: list[int] | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Findings":
        """Return the findings about the mask in a stored record. `tree` is None until `add_tree` is called."""
        return cls(**{item.name: record[item.name] for item in fields(cls) if item.name in record.keys() - {"tree"}})

    def to_record(self, case_name: str, notes: Sequence[str]) -> dict[str, Any]:
        """Return the content of `airway.json`, without its provenance."""
        return {
            "format_version": RECORD_VERSION,
            "case": case_name,
            "coordinate_system": "LPS",
            "notes": [*notes, *(CAUTION_PREFIX + caution["message"] for caution in self.cautions)],
            **{name: value for name, value in vars(self).items() if value is not None},
        }

    def has_caution(self, kind: str) -> bool:
        """Return whether there is a caution of this `kind`."""
        return any(caution["kind"] == kind for caution in self.cautions)

    def replace_cautions(self, subject: str, cautions: Iterable[tuple[str, str]]) -> "Findings":
        """Return a copy in which these (kind, message) pairs replace the earlier cautions about `subject`."""
        kept_cautions = [caution for caution in self.cautions if caution.get("about") != subject]
        return replace(
            self,
            cautions=kept_cautions + [Caution(kind=kind, message=message, about=subject) for kind, message in cautions],
        )

    def add_patency(self, patency: PatencyResult) -> "Findings":
        """Return a copy with the gaps and cautions of a patency check."""
        findings = self.replace_cautions("patency", patency.cautions)
        return replace(findings, bridged_gaps=patency.gaps, patency_checked=True)

    def add_tree(self, tree: Tree, naming_cautions: Iterable[tuple[str, str]]) -> "Findings":
        """Return a copy with the summary of `tree` and the cautions that use its names, which replace earlier ones."""
        cautions = [*find_obstruction_cautions(tree, self.closures), *naming_cautions]
        names = {branch.name for branch in tree.branches}
        summary = TreeSummary(
            branches=len(tree.branches),
            length_mm=round(sum(branch.length_mm for branch in tree.branches), 1),
            lobes_named=sum(lobe in names for lobe in SEGMENTS),
            segments_named=sum(segment in names for segments in SEGMENTS.values() for segment in segments),
            shape_sha256=hash_tree_geometry(tree),
        )
        return replace(self.replace_cautions("names", cautions), tree=summary)


def get_record_notes(record: Mapping[str, Any]) -> list[str]:
    """Return the notes of a stored record, without the cautions that `Findings.to_record` appends to them."""
    return [note for note in record.get("notes", []) if not note.startswith(CAUTION_PREFIX)]
