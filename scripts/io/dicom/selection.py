"""Rank the series of a DICOM study by their suitability for airway segmentation."""

from collections.abc import Sequence
from typing import Any

from ...errors import InputError
from .respiration import measure_inflation
from .series import Series

MAX_LISTED_SERIES = 12


def rank_series(study: list[Series], series_number: int | None) -> list[dict[str, Any]]:
    """Select the highest-scoring series or acquisition, among those with `series_number` unless that is None.

    A damaged series that could have scored highest is selected, so that the case fails instead of silently using a
    worse series.

    Returns:
        The selected series, then the other usable series from best to worst. Each is a dictionary with its files as
        `"image"`, its `"description"`, and the `"notes"` for the user that apply if it is used.

    Raises:
        InputError: No series has `series_number`.
    """
    study = [acquisition for series in study for acquisition in series.split_acquisitions()]
    matches = [series for series in study if series_number is not None and series.header.series_number == series_number]
    if series_number is not None and not matches:
        raise InputError(f"the study has no series {series_number}, only {_list_series(study)}")
    # Sorted, so that ties do not depend on the names of directories and files.
    candidates = sorted(
        matches or study, key=lambda series: (series.header.series_number or 0, series.header.series_uid)
    )
    _mark_expiratory_series(candidates, study)
    scores = {series: (series.score_content(study), series.score_quality()) for series in candidates}
    ranking = sorted(candidates, key=scores.__getitem__, reverse=True)
    best_series = selected_series = ranking[0]
    if not best_series.damaged_files:
        selected_series = next(
            (series for series in candidates if series.could_outrank_if_intact(best_series)), best_series
        )
    fallbacks = [series for series in ranking if series is not selected_series and series.is_usable]
    entries = [_describe_selection(series, study) for series in (selected_series, *fallbacks)]
    tied_count = sum(score == scores[best_series] for score in scores.values())
    if tied_count > 1 and selected_series is best_series and best_series.is_ct_volume:
        entries[0]["notes"].append(
            f"{tied_count} series or acquisitions are equally suitable: the one with the lowest number was taken."
        )
    return entries


def _mark_expiratory_series(candidates: list[Series], study: list[Series]) -> None:
    """Set `is_expiratory` from the pixels, on the series that compete for selection."""
    scores = {series: series.score_content(study) for series in candidates}
    best_score = max(scores.values())
    tied_series = [series for series in candidates if scores[series] == best_score and series.is_usable]
    # A `ProtocolName` such as "HRCT with expiration" marks every series of the study.
    measured_series = [series for series in tied_series if not series.is_expiratory] or tied_series
    if len(measured_series) > 1:
        inflations = {
            series: inflation
            for series in measured_series
            if (inflation := measure_inflation(series.sorted_paths, series.length_mm))
        }
        deflated_series = [
            series
            for series, inflation in inflations.items()
            if any(map(inflation.is_deflated_from, inflations.values()))
        ]
        if deflated_series:
            for series in inflations:
                series.is_expiratory = series in deflated_series


def _describe_selection(selected_series: Series, study: list[Series]) -> dict[str, Any]:
    skipped_series = [series for series in study if series is not selected_series]
    notes = [f"Selected {selected_series}; skipped {_list_series(skipped_series)}."] if skipped_series else []
    return {
        "image": list(map(str, selected_series.damaged_files + selected_series.paths)),
        "description": str(selected_series),
        "notes": notes + selected_series.notes,
    }


def _list_series(study: Sequence[Series]) -> str:
    omitted_count = len(study) - MAX_LISTED_SERIES
    return ", ".join(map(str, study[:MAX_LISTED_SERIES])) + (f" and {omitted_count} more" if omitted_count > 0 else "")
