"""Overlap, branch and length metrics of a prediction against a reference. `docs/scoring.md` defines them."""

import numpy as np

from ..io.masks import get_voxel_volume_ml
from ..utils.components import isin_sorted
from ..utils.sparse_voxels import decode_voxels
from .airway import PreparedAirway
from .atm import parse_tree


def compute_scores(prediction: PreparedAirway, reference: PreparedAirway, shape: tuple[int, ...]) -> dict[str, float]:
    """Compute all metrics of one case.

    Args:
        prediction: The predicted airway, prepared on the reference's grid. May be empty.
        reference: The reference airway. Must not be empty.
        shape: The grid's shape, in the reference file's axis order.

    Returns:
        The numeric columns of `scores.csv`, in order. Ratios are in percent, and 0 if their denominator is 0.
    """
    predicted_keys, reference_keys = prediction.component_keys, reference.component_keys
    predicted_centerline, reference_centerline = prediction.centerline, reference.centerline
    true_positive_count = isin_sorted(predicted_keys, reference_keys).sum()
    detected_branch_count = reference_centerline.count_detected_branches(predicted_keys)
    detected_length_mm = reference_centerline.compute_covered_length_mm(predicted_keys)
    correct_length_mm = predicted_centerline.compute_covered_length_mm(reference_keys)
    atm_tree = parse_tree(reference.native_component_keys, shape)
    is_atm_branch_detected, is_atm_voxel_detected = atm_tree.compute_detection(prediction.native_component_keys)
    return {
        "dsc": _compute_dice(predicted_keys, reference_keys),
        "sensitivity": _compute_percentage(true_positive_count, len(reference_keys)),
        "precision": _compute_percentage(true_positive_count, len(predicted_keys)),
        "fpr": _compute_false_positive_rate(predicted_keys, reference_keys),
        "bd": _compute_percentage(detected_branch_count, reference_centerline.branch_count),
        "td": _compute_percentage(detected_length_mm, reference_centerline.length_mm),
        "br": _compute_percentage(predicted_centerline.branch_count, reference_centerline.branch_count),
        "tr": _compute_percentage(predicted_centerline.length_mm, reference_centerline.length_mm),
        "centreline_overlap": _compute_percentage(
            detected_length_mm + correct_length_mm, reference_centerline.length_mm + predicted_centerline.length_mm
        ),
        "atm_bd": _compute_percentage(is_atm_branch_detected.sum(), len(is_atm_branch_detected)),
        "atm_td": _compute_percentage(is_atm_voxel_detected.sum(), len(is_atm_voxel_detected)),
        "dsc_as_given": _compute_dice(prediction.mask_keys, reference.mask_keys),
        "atm_branches": len(is_atm_branch_detected),
        "atm_branches_detected": int(is_atm_branch_detected.sum()),
        **_compute_airway_statistics("prediction", prediction),
        **_compute_airway_statistics("reference", reference),
    }


def _compute_airway_statistics(column_prefix: str, airway: PreparedAirway) -> dict[str, float]:
    return {
        f"{column_prefix}_branches": airway.centerline.branch_count,
        f"{column_prefix}_length_mm": airway.centerline.length_mm,
        f"{column_prefix}_generations": airway.centerline.max_generation,
        f"{column_prefix}_detached_ml": len(airway.detached_keys) * get_voxel_volume_ml(airway.axes_mm),
    }


def _compute_dice(predicted_keys: np.ndarray, reference_keys: np.ndarray) -> float:
    true_positive_count = isin_sorted(predicted_keys, reference_keys).sum()
    return _compute_percentage(2 * true_positive_count, len(predicted_keys) + len(reference_keys))


def _compute_false_positive_rate(predicted_keys: np.ndarray, reference_keys: np.ndarray) -> float:
    """Return the percentage of the background in the reference's bounding box that is predicted as airway."""
    reference_voxels = decode_voxels(reference_keys)
    false_positives = decode_voxels(predicted_keys[~isin_sorted(predicted_keys, reference_keys)])
    box_min, box_max = reference_voxels.min(0), reference_voxels.max(0)
    is_in_box = ((false_positives >= box_min) & (false_positives <= box_max)).all(1)
    return _compute_percentage(is_in_box.sum(), np.prod(box_max - box_min + 1) - len(reference_voxels))


def _compute_percentage(numerator: float, denominator: float) -> float:
    return float(100 * numerator / denominator) if denominator else 0.0
