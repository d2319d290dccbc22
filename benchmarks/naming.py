"""Accuracy of the anatomical names on simulated trees, and their stability on real masks.

    python -m benchmarks.naming [--seeds 4] [--masks MASK ...] [--pictures DIRECTORY]
    python -m benchmarks.naming --seeds 0 --cuts MASK ... [--voxel-cuts COUNT]
    python -m benchmarks.naming --seeds 0 --swaps MASK ...

Masks with the same file name are compared as masks of one case; `airway.nii.gz` takes the name of its directory.
Exits with status 1 if fewer than 95% of the names assigned in simulated trees are correct, or if cutting single bronchi
gives a wrong lobe, more than 2% wrong segments, or retains fewer than 90% of the remaining names.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from scripts.io.masks import Mask, read_mask
from scripts.tree.anatomy import BRONCHUS_NAMES, CENTRAL_BRONCHI, LOBES, SEGMENTS
from scripts.tree.extraction.tracer import Tracer
from scripts.tree.labeling.namer import Namer
from scripts.tree.tree import Tree
from scripts.utils.coordinates import convert_affine_ras_lps

from .naming_cuts import CutResult, enumerate_cuts, evaluate_cut, summarize_cuts
from .naming_metrics import find_wrong_names, get_names
from .naming_plot import plot_tree
from .naming_trees import enumerate_fork_swaps, rasterize_tree, transform_tree
from .naming_variants import SEGMENT_LOBES, VARIANTS, simulate_variant

MIN_ACCURACY = 0.95
MAX_WRONG_SEGMENT_PERCENT, MIN_RETAINED_PERCENT = 2, 90
# (spacing_mm, slice_step, terminal_count, rotation_deg), cycled over the seeds.
SIMULATION_SETTINGS = ((0.8, 1, 300, 0), (1.0, 1, 0, 10), (0.7, 2, 300, 20), (0.8, 3, 100, 10))
AXIS_ROTATIONS = [Rotation.from_rotvec(10 * axis, degrees=True).as_matrix() for axis in np.eye(3)]


def evaluate_simulated_trees(seed_count: int) -> float:
    """Print a table row for each variant, and return the fraction of assigned names that are correct."""
    totals: Counter[str] = Counter()
    print("| variant | names assigned | wrong | missed |\n|---|---|---|---|")
    for variant_index, variant in enumerate(VARIANTS):
        assigned_count, wrong_names, missed_names = 0, [], []
        for seed in range(seed_count):
            spacing_mm, slice_step, terminal_count, rotation_deg = SIMULATION_SETTINGS[
                (variant_index + seed) % len(SIMULATION_SETTINGS)
            ]
            rng = np.random.default_rng([variant_index, seed])
            axis = Rotation.from_quat(rng.normal(size=4)).apply([0, 0, 1])
            rotation = Rotation.from_rotvec(rotation_deg * axis, degrees=True).as_matrix()
            reference = transform_tree(simulate_variant(variant, int(rng.integers(2**31)), terminal_count), rotation)
            tree = Namer()(Tracer()(rasterize_tree(reference, spacing_mm, slice_step)))
            assigned_count += len(get_names(tree))
            wrong_names += find_wrong_names(tree, reference)
            missed_names += sorted(get_names(reference) - get_names(tree))
        totals.update(assigned=assigned_count, wrong=len(wrong_names), missed=len(missed_names))
        print(f"| {variant} | {assigned_count} | {' '.join(wrong_names)} | {' '.join(missed_names)} |", flush=True)
    print(f"| all | {totals['assigned']} | {totals['wrong']} | {totals['missed']} |")
    return 1 - totals["wrong"] / totals["assigned"]


def evaluate_real_masks(paths: Sequence[Path], plot_directory: Path | None) -> None:
    """Print a table row for each mask with the names that change under rotation, and save its plot."""
    columns = "of 9 | of 18 | missed | affine rotated | resampled | against the other mask"
    print(f"| mask | {columns} |\n" + "|---" * 7 + "|")
    first_trees: dict[str, Tree] = {}
    for path in paths:
        case = path.parent.name if path.name == "airway.nii.gz" else path.name.split(".")[0]
        title, (mask, gaps) = _format_title(path), _read_mask_and_gaps(path)
        tree = Namer()(Tracer()(mask, gaps))
        names = get_names(tree)
        rotation_changes: set[str] = set()
        resampling_changes: set[str] = set()
        for rotation in AXIS_ROTATIONS:
            rotated_gaps = [{**gap, "points": np.array(gap["points"]) @ rotation.T} for gap in gaps]
            rotated_mask = rotate_affine(mask, rotation)
            for changes, perturbed_mask in (
                (rotation_changes, rotated_mask),
                (resampling_changes, _resample_mask(rotated_mask, mask)),
            ):
                relabeled_tree = transform_tree(Namer()(Tracer()(perturbed_mask, rotated_gaps)), rotation.T)
                changes.update(_find_changed_names(relabeled_tree, tree))
        first_tree, disagreements = first_trees.setdefault(case, tree), ""
        if first_tree is not tree:
            disagreements = _format_names(set(find_wrong_names(tree, first_tree)) & get_names(first_tree))
        lobar_count = len(names & {*CENTRAL_BRONCHI, *LOBES})
        name_sets = (set(BRONCHUS_NAMES) - names, rotation_changes, resampling_changes)
        row = [title, lobar_count, len(names) - lobar_count, *map(_format_names, name_sets), disagreements]
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if plot_directory:
            plot_directory.mkdir(parents=True, exist_ok=True)
            plot_tree(tree, title).save(plot_directory / f"{title.replace('/', '-')}.png")


def evaluate_cuts(paths: Sequence[Path], voxel_cut_count: int) -> bool:
    """Print a table row for the cuts of each mask, and return whether all cuts together meet the targets.

    Every named bronchus is cut out of the traced tree. If `voxel_cut_count` is positive, that many random cuts are
    instead made in the voxels of each mask, which is traced again.
    """
    namer, rng, all_results = Namer(), np.random.default_rng(0), list[CutResult]()
    print("| mask | cuts | with a wrong lobe | wrong segments, % | names retained, % |\n" + "|---" * 5 + "|")
    for path in paths:
        mask, gaps = _read_mask_and_gaps(path)
        tree = namer(Tracer()(mask, gaps))
        cuts = list(enumerate_cuts(tree))
        if voxel_cut_count:
            cuts = [cuts[index] for index in rng.permutation(len(cuts))[:voxel_cut_count]]
        results = [evaluate_cut(namer, tree, *cut, mask if voxel_cut_count else None) for cut in cuts]
        print(f"| {_format_title(path)} | {summarize_cuts(results)} |", flush=True)
        all_results += results
    summary = summarize_cuts(all_results)
    print(f"| all | {summary} |")
    return (
        not summary.wrong_lobe_count
        and summary.wrong_segment_percent <= MAX_WRONG_SEGMENT_PERCENT
        and summary.retained_percent >= MIN_RETAINED_PERCENT
    )


def evaluate_swaps(trees: Iterable[Tree], namer: Namer) -> dict[str, Counter[str]]:
    """Return the counts of `swaps`, and of `wrong` and `missed` segmental names after them, for each lobe."""
    counts: dict[str, Counter[str]] = {lobe: Counter() for lobe in LOBES}
    for tree in trees:
        for name, reference in enumerate_fork_swaps(tree):
            lobe, relabeled_tree = SEGMENT_LOBES[name], namer(reference)
            counts[lobe].update(
                swaps=1,
                wrong=len(set(find_wrong_names(relabeled_tree, reference)).intersection(SEGMENTS[lobe])),
                missed=len((get_names(tree) - get_names(relabeled_tree)).intersection(SEGMENTS[lobe])),
            )
    return counts


def rotate_affine(mask: Mask, rotation: np.ndarray) -> Mask:
    """Apply a (3, 3) LPS `rotation` to the affine of `mask`, leaving its voxels unchanged."""
    return replace(mask, affine=convert_affine_ras_lps(from_matvec(rotation) @ convert_affine_ras_lps(mask.affine)))


def _read_mask_and_gaps(path: Path) -> tuple[Mask, list[dict]]:
    record_path = path.with_name("airway.json")
    return read_mask(path), json.loads(record_path.read_text())["bridged_gaps"] if record_path.exists() else []


def _format_title(path: Path) -> str:
    return f"{path.parent.name}/{path.name.split('.')[0]}"


def _find_changed_names(tree: Tree, baseline: Tree) -> set[str]:
    """Return the names that moved to another bronchus, and those added or removed with the prefix + or -."""
    names, baseline_names = get_names(tree), get_names(baseline)
    moved_names = set(find_wrong_names(tree, baseline)) & baseline_names
    return (
        moved_names | {f"+{name}" for name in names - baseline_names} | {f"-{name}" for name in baseline_names - names}
    )


def _format_names(names: set[str]) -> str:
    return " ".join(sorted(names, key=lambda name: BRONCHUS_NAMES.index(name.lstrip("+-")))) or "none"


def _resample_mask(mask: Mask, reference: Mask) -> Mask:
    """Resample `mask` by nearest neighbor to a grid with the axes and spacing of `reference`."""
    to_reference = np.linalg.solve(reference.affine, mask.affine)
    voxels = np.argwhere(mask.voxels) @ to_reference[:3, :3].T + to_reference[:3, 3]
    lower, upper = np.floor(voxels.min(0)) - 2, np.ceil(voxels.max(0)) + 3
    affine, shape = reference.affine @ from_matvec(np.eye(3), lower), tuple((upper - lower).astype(int))
    matrix = np.linalg.solve(mask.affine, affine)
    return Mask(ndimage.affine_transform(mask.voxels, matrix, output_shape=shape, order=0), affine)


def main() -> None:
    """Run the benchmark from the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--seeds", type=int, default=len(SIMULATION_SETTINGS), help="number of simulated trees per variant"
    )
    parser.add_argument("--masks", type=Path, nargs="+", default=[], help="airway masks of real scans")
    parser.add_argument("--pictures", type=Path, help="output directory for a plot of each mask's labeled tree")
    parser.add_argument("--cuts", type=Path, nargs="+", default=[], help="airway masks to cut each bronchus out of")
    parser.add_argument("--voxel-cuts", type=int, default=0, help="cut this many random bronchi out of the voxels")
    parser.add_argument("--swaps", type=Path, nargs="+", default=[], help="airway masks to reorder adjacent forks in")
    arguments = parser.parse_args()
    if arguments.swaps:
        trees = (Namer()(Tracer()(*_read_mask_and_gaps(path))) for path in arguments.swaps)
        print("| lobe | swaps | wrong names | missed names |\n|---|---|---|---|")
        for lobe, counts in evaluate_swaps(trees, Namer()).items():
            print(f"| {lobe} | {counts['swaps']} | {counts['wrong']} | {counts['missed']} |")
    if arguments.masks:
        evaluate_real_masks(arguments.masks, arguments.pictures)
    if arguments.cuts and not evaluate_cuts(arguments.cuts, arguments.voxel_cuts):
        raise SystemExit("the names after cutting single bronchi miss their targets")
    if arguments.seeds and (accuracy := evaluate_simulated_trees(arguments.seeds)) < MIN_ACCURACY:
        raise SystemExit(f"naming accuracy is {accuracy:.1%}, below the target of {MIN_ACCURACY:.0%}")


if __name__ == "__main__":
    main()
