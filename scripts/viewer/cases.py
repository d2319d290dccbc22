"""Discovery of the results that the viewer serves, and a bounded cache of their scans."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..constants import MASK_FILE, RECORD_FILE, RESULT_FILES, TREE_FILE
from ..errors import InputError
from ..io.digest import hash_file
from ..io.documents import read_document
from ..io.oriented_scan import OrientedScan
from ..results.case_directory import CaseDirectory, SavedResult
from ..results.saved_planning import read_tree_mask
from ..results.saved_scans import read_saved_scan
from ..segmentation.lung_segmentation import Lungs
from ..transforms.base import find_lungs
from ..tree.document import parse_tree_document
from ..tree.tree import Tree

MAX_CACHED_SCANS = 2


class ConflictError(InputError):
    """The result on disk is no longer the revision that a request is based on."""


@dataclass(frozen=True, repr=False)
class OpenCase:
    """One revision of a result, with its scan.

    Attributes:
        revision: a digest of the record and the tree, which changes with every save.
        scan_id: a digest of the record's identifiers of the scan.
        target_plans: the entries of `routes.json` for the last draft, by all that they depend on.
    """

    directory: CaseDirectory
    output_dir: Path
    name: str
    revision: str
    scan_id: str
    record: dict[str, Any]
    tree: Tree
    lungs: Lungs
    target_plans: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def scan(self) -> OrientedScan:
        """The CT."""
        return self.lungs.scan


class CaseStore:
    """The results under `root`, by opaque id, so that no request contains a path or a patient's name.

    `read_saved_scan` documents the other parameters. The caller serializes calls of `open_case`.
    """

    def __init__(self, root: Path, ct: str | None, series: int | None, hu_offset: float | None) -> None:
        self.root, self.scan_options = root.resolve(), (ct, series, hu_offset)
        self._paths: dict[str, Path] = {}
        self._open_cases: dict[str, OpenCase] = {}  # the least recently used comes first

    def find_cases(self) -> dict[str, str]:
        """Return the sorted names of the results that have a tree, by id. Symbolic links are not followed."""
        paths = []
        for directory, subdirectories, names in os.walk(self.root):
            subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
            if {RECORD_FILE, TREE_FILE} <= set(names):
                paths.append(Path(directory))
        self._paths = {_hash_text(path): path for path in sorted(paths)}
        return {id: self._get_relative_name(path) for id, path in self._paths.items()}

    def get_path(self, case_id: str) -> Path:
        """Return the directory of a case. Raises `InputError` if it is unknown, or a file of it is outside `root`."""
        if case_id not in self._paths and case_id not in self.find_cases():
            raise InputError(f"{self.root}: has no such case")
        path = self._paths[case_id]
        for file in map(path.joinpath, RESULT_FILES):
            if not file.resolve().is_relative_to(self.root):
                raise InputError(f"{file}: is a link to a file outside {self.root}, so the case is not served")
        return path

    def open_case(self, case_id: str) -> OpenCase:
        """Return the current revision of a case. Its scan is read only if it is not cached."""
        path = self.get_path(case_id)
        output_dir, name = self._split_path(path)
        directory = CaseDirectory(output_dir, name)
        revision, record = compute_revision(directory), directory.read_record()
        case = self._open_cases.pop(case_id, None)
        if case is None or case.revision != revision:
            if not directory.is_unchanged(MASK_FILE):
                raise InputError(
                    f"{path / MASK_FILE}: is missing, or has changed since it was traced; "
                    "update the result with airway-ct roadmap OUT -o OUT --ct SCAN"
                )
            tree = parse_tree_document(read_document(path / TREE_FILE), path / TREE_FILE)
            mask = read_tree_mask(directory, tree)
            scan_id = _hash_text([directory.read_input_field("digest"), record.get("ct_digest"), mask.affine.tolist()])
            while len(self._open_cases) >= MAX_CACHED_SCANS:
                del self._open_cases[next(iter(self._open_cases))]
            if case and case.scan_id == scan_id:
                lungs = find_lungs({"lungs": case.lungs}, mask) or Lungs(case.scan, mask)
            else:
                lungs = Lungs(read_saved_scan(directory, mask, *self.scan_options), mask)
            if compute_revision(directory) != revision:
                raise ConflictError(f"{path}: changed while it was being read; try again")
            case = OpenCase(directory, output_dir, name, revision, scan_id, record, tree, lungs)
        self._open_cases[case_id] = case
        return case

    def _get_relative_name(self, path: Path) -> str:
        return path.name if path == self.root else path.relative_to(self.root).as_posix()

    def _split_path(self, path: Path) -> tuple[Path, str]:
        """Return the output directory that has the lock and the summary row of `path`, and its case name."""
        name = str(SavedResult(path).read_record().get("case"))
        if not path.as_posix().endswith(f"/{name}"):  # the directory was renamed
            name = self._get_relative_name(path)
        return path.parents[name.count("/")], name


def compute_revision(saved: SavedResult) -> str:
    """Return a digest of the record, which has the other files' digests, and of the tree, which a user may edit."""
    return _hash_text([hash_file(saved.path / name) for name in (RECORD_FILE, TREE_FILE)])


def _hash_text(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
