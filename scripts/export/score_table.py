"""The outputs of scoring: a table row and a comparison image per case, and summary statistics over the rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..io.masks import Mask, pad_to_cover, reorient_to_grid
from ..io.tables import write_table
from ..metrics.airway import PreparedAirway, prepare_airway
from ..metrics.scores import compute_scores
from .comparison_image import draw_comparison

SCORES_FILE, SCORES_SUMMARY_FILE, COMPARISON_IMAGE_DIRECTORY = "scores.csv", "scores_summary.csv", "score_pictures"
TEXT_COLUMNS = ("case", "status", "cause")
LOGGED_COLUMNS = ("dsc", "precision", "atm_bd", "atm_td")
DECIMALS = 4  # fpr is often below 0.1


def get_comparison_image_path(output_directory: Path, case_name: str) -> Path:
    """Return the path at which `score_case` saves a case's comparison image."""
    return output_directory / COMPARISON_IMAGE_DIRECTORY / f"{case_name}.png"


def clear_scores(output_directory: Path) -> None:
    """Create `output_directory` and delete its score tables, so that a failed run leaves no stale results.

    Raises:
        InputError: If `output_directory` is not writable.
    """
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        for file_name in SCORES_FILE, SCORES_SUMMARY_FILE:
            (output_directory / file_name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"output_dir: {output_directory} cannot be written ({error.strerror})") from error


def prepare_reference(reference: Mask, name: str) -> PreparedAirway:
    """Validate a reference mask and prepare it for scoring. `name` identifies it in the error message.

    Raises:
        InputError: If `reference` is empty or has no centerline.
    """
    airway = prepare_airway(reference.voxels, reference.affine)
    if not airway.centerline.branch_count:
        voxel_count = len(airway.component_keys)
        reason = f"has no centerline (its largest component has {voxel_count} voxels)" if voxel_count else "is empty"
        raise InputError(f"{name}: the reference {reason}, so it cannot be used for scoring")
    return airway


def score_case(
    case_name: str,
    prediction: Mask | None,
    reference: Mask,
    output_directory: Path,
    rejection_reason: str | None = None,
) -> dict[str, Any]:
    """Score one case and save its comparison image.

    Args:
        case_name: The row's `case`, and the image's file name.
        prediction: The predicted mask, or None if inference rejected the scan. None scores zero.
        reference: The reference mask.
        output_directory: The directory of the score tables.
        rejection_reason: The reason why the scan was rejected. It is the row's `cause` if `prediction` is None.

    Returns:
        The case's row of `scores.csv`.

    Raises:
        InputError: If `prediction` is on another lattice than `reference`, or `reference` has no centerline.
    """
    if prediction is not None:
        reference = pad_to_cover(reference, prediction, case_name)
    affine, shape = reference.affine, reference.voxels.shape
    predicted_voxels = None if prediction is None else reorient_to_grid(prediction, affine, shape, case_name)
    reference_airway = prepare_reference(reference, case_name)
    predicted_airway = prepare_airway(predicted_voxels, affine)
    if prediction is None:
        status, cause = "refused", rejection_reason or "the scan was refused"
    else:
        status, cause = ("scored", "") if len(predicted_airway.component_keys) else ("empty", "the prediction is empty")
    scores = compute_scores(predicted_airway, reference_airway, shape)
    row: dict[str, Any] = {"case": case_name, "status": status, "cause": cause}
    row |= {column: round(value, DECIMALS) for column, value in scores.items()}
    image_path = get_comparison_image_path(output_directory, case_name)
    image_path.parent.mkdir(parents=True, exist_ok=True)
    draw_comparison(predicted_airway, reference_airway, [case_name, format_score_row(row)]).save(image_path)
    return row


def write_scores(rows: Sequence[Mapping[str, Any]], output_directory: Path) -> dict[str, dict[str, float]]:
    """Write `scores.csv` and `scores_summary.csv`.

    Returns:
        For each numeric column, its `mean` and standard `deviation` over all rows.

    Raises:
        InputError: If `rows` is empty.
    """
    if not rows:
        raise InputError("rows is empty: there is no case to score")
    columns = {column: [row[column] for row in rows] for column in rows[0] if column not in TEXT_COLUMNS}
    summary = {
        column: {"mean": round(float(np.mean(values)), DECIMALS), "deviation": round(float(np.std(values)), DECIMALS)}
        for column, values in columns.items()
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    write_table(output_directory / SCORES_FILE, [*TEXT_COLUMNS, *columns], rows)
    summary_rows = [{"score": column, **statistics, "cases": len(rows)} for column, statistics in summary.items()]
    write_table(output_directory / SCORES_SUMMARY_FILE, list(summary_rows[0]), summary_rows)
    return summary


def format_score_row(row: Mapping[str, Any]) -> str:
    """Return one line with a row's main scores, or with the reason why they are zero."""
    if row["cause"]:
        return f"Scores zero: {row['cause']}"
    return ", ".join(f"{column} {row[column]:.2f}" for column in LOGGED_COLUMNS)


def format_score_summary(summary: Mapping[str, Mapping[str, float]]) -> str:
    """Format the return value of `write_scores` as an aligned text table."""
    width = max(map(len, summary))
    lines = [
        f"{column:{width}} {statistics['mean']:10.3f} {statistics['deviation']:10.3f}"
        for column, statistics in summary.items()
    ]
    return "\n".join([f"{'':{width}} {'mean':>10} {'deviation':>10}", *lines])
