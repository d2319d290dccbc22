"""The content of `measurements.json`.

The values from the CT do not depend on the branches' names, so a corrected name needs no CT: see `summarize_case`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from ..segmentation.body_scale import estimate_body_scale
from ..segmentation.lung_segmentation import Lungs
from ..tree.tree import Tree
from ..utils.coordinates import round_for_output
from . import case_figures
from .case_arteries import Artery, measure_arteries
from .case_branches import count_occlusions, describe_branches
from .case_columns import BRANCH_COLUMNS, CASE_COLUMNS, MEASUREMENTS_VERSION, WALL_COLUMNS
from .case_figures import Record
from .case_lungs import LungFigures, measure_lungs
from .case_scale import scale_to_adult, scale_to_patient
from .sections import find_slice_axis
from .walls import MAX_SLICE_MM, BranchWall, measure_branches

SIGNIFICANT_DIGITS = 5
# On thicker slices, partial volume blurs the subsegmental bronchi, closes small ones, and hides low attenuation.
MAX_SLICES_MM = {"airway_lung_ratio": MAX_SLICE_MM, "occlusion_count": 2.0, "laa950_percent": 3.0}
MIN_DIAMETER_SLICES = 1.5  # applies to slices above `MAX_SLICE_MM`
MISSING_KIND = "too_few_airways"  # the only caution that depends on names


def measure_case(
    tree: Tree,
    lungs: Lungs,
    count_lumen_voxels: Callable[[], int],
    record: Mapping[str, Any],
    lung_figures: LungFigures | None = None,
) -> Record:
    """Return the content of `measurements.json`.

    Args:
        tree: the named tree.
        lungs: its lungs, with the CT and the airway mask.
        count_lumen_voxels: returns the number of that mask's voxels that are neither bridged nor tissue. It is called
            last, so that another thread can count them meanwhile.
        record: the content of `airway.json`.
        lung_figures: the result of `measure_lungs`, if it is already known.
    """
    scan = lungs.scan
    body_scale = record.get("body_scale") or estimate_body_scale(scan.hu, scan.spacing_mm)
    slice_axis = find_slice_axis(scan)
    with ThreadPoolExecutor(1) as executor:  # the array operations release the GIL
        lungs_future = executor.submit(lambda: lung_figures or measure_lungs(lungs, body_scale))
        adult_tree, adult_scan = scale_to_adult(tree, scan, body_scale)
        walls = measure_branches(adult_tree, adult_scan)
        lumens_mm = {id: wall.lumen_diameter_mm for id, wall in enumerate(walls.branches) if wall.lumen_diameter_mm}
        arteries = measure_arteries(adult_tree, adult_scan, lumens_mm)
    lung_values, lung_cautions = lungs_future.result()
    figures = {
        "lumen_volume_ml": count_lumen_voxels() * float(scan.spacing_mm.prod()) / 1000,
        "occlusion_count": count_occlusions(tree, record["closures"]) if "closures" in record else None,
        "pixel_mm": float(np.delete(scan.spacing_mm, slice_axis).max()),
        "slice_mm": float(max(scan.spacing_mm[slice_axis], scan.slice_thickness_mm)),
        "blur_mm": walls.blur_mm and walls.blur_mm * body_scale,
        "noise_hu": walls.noise_hu,
        **lung_values,
    }
    scale_text = f" (for a child of body_scale {body_scale:g}, magnified to an adult's size)" * (body_scale < 1)
    cautions = [("walls_not_measured", message + scale_text) for message in walls.cautions] + lung_cautions
    if slice_mm := _get_thick_slice_mm(figures):
        columns = [column for column, max_mm in MAX_SLICES_MM.items() if slice_mm > max_mm]
        figures |= dict.fromkeys(columns)
        subjects = f"{', '.join(columns)} and diameters up to {MIN_DIAMETER_SLICES * slice_mm:.3g} mm"
        cautions.append(("thick_slices", f"no value for {subjects}: the slices are {slice_mm:.3g} mm thick"))
    document = {
        "case": _round_values(figures),
        "cautions": [{"kind": kind, "message": f"{message.rstrip('.')}."} for kind, message in cautions],
        "branches": [_describe_wall(wall, arteries.get(id), body_scale) for id, wall in enumerate(walls.branches)],
    }
    return summarize_case(tree, document)


def summarize_case(tree: Tree, document: Mapping[str, Any]) -> Record:
    """Return `document`, which was measured on the geometry of `tree`, with all that follows from the tree renewed."""
    shapes = describe_branches(tree, MIN_DIAMETER_SLICES * _get_thick_slice_mm(document["case"]))
    branches = [
        dict.fromkeys(BRANCH_COLUMNS) | measured | _round_values(shape)
        for measured, shape in zip(document["branches"], shapes, strict=True)
    ]
    cautions = [caution for caution in document["cautions"] if caution["kind"] != MISSING_KIND]
    values: Record = dict.fromkeys(("pi10_mm", "wall_area_percent", "airway_artery_ratio", "airway_lung_ratio"))
    for column, compute in _list_aggregates(document):
        try:
            values[column] = compute(branches)
        except case_figures.TooFewAirwaysError as error:
            cautions.append({"kind": MISSING_KIND, "message": f"no value for {column}: {error}."})
    fit = values["pi10_mm"]
    figures = dict.fromkeys(CASE_COLUMNS) | document["case"] | case_figures.list_named_diameters(branches)
    figures |= values | {
        "airway_count": sum(not branch.bridged.all() for branch in tree.branches),
        "total_length_mm": sum(branch.length_mm - branch.bridged_mm for branch in tree.branches),
        "pi10_mm": fit and fit["intercept_mm"] + 10 * fit["slope"],
    }
    return {
        "format_version": MEASUREMENTS_VERSION,
        "coordinate_system": "LPS",
        "case": _round_values(figures),
        "cautions": cautions,
        "pi10_fit": fit and _round_values(fit),
        "branches": branches,
    }


def _list_aggregates(document: Mapping[str, Any]) -> Iterator[tuple[str, Callable[[Sequence[Record]], Any]]]:
    """Yield the column and the function of each aggregate that no caution about the scan rules out."""
    if not any(caution["kind"] == "walls_not_measured" for caution in document["cautions"]):
        yield "pi10_mm", case_figures.fit_pi10
        yield "wall_area_percent", case_figures.compute_wall_area_percent
        yield "airway_artery_ratio", case_figures.compute_artery_ratio
    if (volume_ml := document["case"].get("lung_volume_ml")) and not _get_thick_slice_mm(document["case"]):
        yield "airway_lung_ratio", partial(case_figures.compute_airway_lung_ratio, lung_volume_ml=volume_ml)


def _get_thick_slice_mm(figures: Record) -> float:
    """Return the longest side of a voxel if it exceeds `MAX_SLICE_MM`, and otherwise 0."""
    slice_mm = round(max(figures["pixel_mm"], figures["slice_mm"]), 2)
    return slice_mm if slice_mm > MAX_SLICE_MM else 0


def _describe_wall(wall: BranchWall, artery: Artery | None, body_scale: float) -> Record:
    values = {column: getattr(wall, column) for column in WALL_COLUMNS}
    if artery:
        values |= {
            "artery_diameter_mm": artery.diameter_mm,
            "airway_artery_ratio": wall.lumen_diameter_mm and wall.lumen_diameter_mm / artery.diameter_mm,
            "outer_artery_ratio": wall.outer_diameter_mm and wall.outer_diameter_mm / artery.diameter_mm,
        }
    arrays = scale_to_patient(vars(wall.section), body_scale) if wall.section else {}
    return _round_values(scale_to_patient(values, body_scale)) | {
        "artery_point": artery and round_for_output(artery.point * body_scale),
        "section": {name: round_for_output(array) for name, array in arrays.items()} or None,
    }


def _round_values(record: Record) -> Record:
    return {
        key: float(f"{value:.{SIGNIFICANT_DIGITS}g}") if isinstance(value, float) else value
        for key, value in record.items()
    }
