"""Removes terminal subtrees from real trees, and checks that the planner finds the way to their tips without them.

    python -m benchmarks.extension CT RESULTS [--cases NAME ...] [--count 100] [--seed 0]

CT contains the scans as NAME.nii.gz or NAME.nii, and RESULTS is the inference command's output directory for them.
The routes to two real lesions are printed too. Exits with status 1 if a target is missed.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from scripts.api import read_tree
from scripts.io.masks import Mask, read_mask
from scripts.io.oriented_scan import OrientedScan, load_scan, orient_scan
from scripts.planning import Planner, Target
from scripts.planning.routes import describe_routes
from scripts.segmentation.lung_segmentation import Lungs
from scripts.tree.tree import Branch, Tree
from scripts.tree.voxel_assignment import assign_voxels
from scripts.utils.sparse_voxels import decode_voxels

THIN_CASES = ("tcgaluad-50-5072", "lidc-0314", "lungx-ct004", "lidc-0002", "lidc-0004")  # slices of at most 1.25 mm
LESION_POINTS = {"lidc-0001": (55.5, 86.3, -115.0), "lidc-0002": (61.0, 70.0, -103.0)}  # LPS mm
MIN_RIGHT_FRACTION, MIN_CLOSE_FRACTION = 0.85, 0.75
METHODS = ("planner", "straight line from the nearest airway")
MIN_DEPTH_MM, MAX_DEPTH_MM = 20, 60  # the path length from a subtree's origin to its farthest tip
ORIGIN_TOLERANCE_MM = 5  # a route may end this far from the origin in a branch other than the subtree's parent
MAX_DEVIATION_MM = 5


@dataclass(frozen=True, eq=False)
class Subtree:
    """A branch of `tree` with its descendants. `path` has the branches from that one to the farthest tip."""

    tree: Tree
    path: list[Branch]

    @cached_property
    def branches(self) -> list[Branch]:
        """The branches of the subtree."""
        return self.tree.beyond(self.path[0].id)

    @cached_property
    def kept_ids(self) -> list[int]:
        """The ids in `tree` of the branches of `pruned_tree`."""
        return sorted(set(range(len(self.tree.branches))) - {branch.id for branch in self.branches})

    @cached_property
    def pruned_tree(self) -> Tree:
        """`tree` without the subtree."""
        new_ids: dict[int | None, int] = {old_id: new_id for new_id, old_id in enumerate(self.kept_ids)}
        kept_branches = (self.tree.branches[old_id] for old_id in self.kept_ids)
        branches = (
            replace(branch, id=new_ids[branch.id], parent=new_ids.get(branch.parent)) for branch in kept_branches
        )
        return replace(self.tree, branches=tuple(branches))

    def is_right_exit(self, branch_id: int, point_mm: np.ndarray) -> bool:
        """Return whether an exit point on a branch of `pruned_tree` is on the subtree's parent, or at its origin."""
        branch, root = self.tree.branches[self.kept_ids[branch_id]], self.path[0]
        is_adjacent = root.parent == branch.parent or root.parent in self.tree.children[branch.id]
        is_at_origin = is_adjacent and np.linalg.norm(point_mm - root.points[0]) <= ORIGIN_TOLERANCE_MM
        return bool(branch.id == root.parent or is_at_origin)

    def measure_deviation_mm(self, points_mm: np.ndarray) -> float:
        """Return the largest distance from (n, 3) points to the subtree's centerlines."""
        return float(KDTree(np.concatenate([branch.points for branch in self.branches])).query(points_mm)[0].max())


def list_subtrees(tree: Tree) -> list[Subtree]:
    """Return the subtrees of a depth in range that lie within a segment, and have no bridged gap on their path."""
    paths: dict[int, list[Branch]] = {}
    for branch in reversed(tree.branches):
        child_paths = [paths[child] for child in tree.children[branch.id]]
        paths[branch.id] = [branch, *max(child_paths, key=_sum_lengths_mm, default=[])]
    return [
        Subtree(tree, path)
        for path in paths.values()
        if MIN_DEPTH_MM <= _sum_lengths_mm(path) <= MAX_DEPTH_MM
        and not any(branch.name or branch.bridged.any() for branch in path)
    ]


def score_subtree(subtree: Subtree, lungs: Lungs) -> Iterator[tuple[bool, bool]]:
    """Yield, for each of `METHODS`, whether the best route leaves by the right branch, and continues close to it."""
    tip_mm = subtree.path[-1].points[-1]
    planner, arguments = Planner(max_routes=1), (subtree.pruned_tree, [Target("tip", tuple(tip_mm))])
    for plan in (planner(*arguments, lungs), planner(*arguments)):
        (route,) = plan["targets"][0]["routes"]
        exit_mm = np.array(route["points"][-1])
        points_mm = route["extension"]["points"] if route["extension"] else np.linspace(exit_mm, tip_mm)
        is_missing = plan["targets"][0]["used_ct"] and not route["extension"]
        is_close = not is_missing and subtree.measure_deviation_mm(points_mm) <= MAX_DEVIATION_MM
        yield subtree.is_right_exit(route["branches"][-1], exit_mm), is_close


def score_case(scan: OrientedScan, mask: Mask, subtrees: Sequence[Subtree]) -> Iterator[list[tuple[bool, bool]]]:
    """Yield the scores of `subtrees` of one tree, each planned with its voxels removed from the mask."""
    assignment = assign_voxels(mask, subtrees[0].tree)
    for subtree in subtrees:
        voxels = mask.voxels.copy("K")
        is_removed = np.isin(assignment.branch_ids, [branch.id for branch in subtree.branches])
        voxels[tuple(decode_voxels(assignment.keys[is_removed]).T)] = False
        yield list(score_subtree(subtree, Lungs(scan, Mask(voxels, mask.affine))))


def print_lesion_routes(ct_directory: Path, results_directory: Path) -> None:
    """Print the best route to each of `LESION_POINTS`, and how far from the lesion's edge its extension ends."""
    for case, point_mm in LESION_POINTS.items():
        lungs = Lungs(*_read_scan_and_mask(ct_directory, results_directory / case))
        plan = Planner()(read_tree(results_directory / case / "tree.json"), [Target(case, point_mm)], lungs)
        extension = plan["targets"][0]["routes"][0]["extension"]
        print(*describe_routes(plan), f"  to the edge: {extension and extension['distance_to_edge_mm']} mm", sep="\n")


def main() -> None:
    """Print the fractions for each of `METHODS`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ct", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--cases", nargs="+", default=THIN_CASES)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_lesion_routes(options.ct, options.results)
    trees = {case: read_tree(options.results / case / "tree.json") for case in options.cases}
    population = [(case, subtree) for case, tree in trees.items() for subtree in list_subtrees(tree)]
    sample = [population[index] for index in np.random.default_rng(options.seed).permutation(len(population))]
    scores: list[list[tuple[bool, bool]]] = []
    for case in options.cases:
        if subtrees := [subtree for name, subtree in sample[: options.count] if name == case]:
            scores += score_case(*_read_scan_and_mask(options.ct, options.results / case), subtrees)
    fractions = np.mean(scores, 0)
    print(f"{len(scores)} of {len(population)} subtrees, seed {options.seed}")
    for method, (right_fraction, close_fraction) in zip(METHODS, fractions, strict=True):
        print(f"{method}: right branch {right_fraction:.0%}, within {MAX_DEVIATION_MM} mm {close_fraction:.0%}")
    raise SystemExit(int((fractions[0] < (MIN_RIGHT_FRACTION, MIN_CLOSE_FRACTION)).any()))


def _read_scan_and_mask(ct_directory: Path, case_directory: Path) -> tuple[OrientedScan, Mask]:
    scan = load_scan(next(ct_directory.glob(f"{case_directory.name}.nii*")), 0)
    return orient_scan(scan), read_mask(case_directory / "airway.nii.gz")


def _sum_lengths_mm(path: list[Branch]) -> float:
    return sum(branch.length_mm for branch in path)


if __name__ == "__main__":
    main()
