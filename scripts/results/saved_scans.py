"""The CT of a saved result, identified by the digests in the result's record."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..constants import MASK_FILE
from ..errors import GridMismatchError, InputError
from ..io.candidates import Case, try_candidates
from ..io.cases import find_scans
from ..io.digest import hash_scan
from ..io.masks import Mask, pad_to_grid
from ..io.oriented_scan import OrientedScan, load_scan, orient_scan
from .case_directory import SavedResult


def read_saved_scan(
    saved: SavedResult, mask: Mask, ct: str | None = None, series: int | None = None, hu_offset: float | None = None
) -> OrientedScan:
    """Read the scan that `saved` was made from. Another scan is never returned, even if it has the same grid.

    Args:
        saved: the result.
        mask: its mask, whose grid selects among the series of a study.
        ct: a scan or a directory of scans, which is searched if the scan is not at the record's input path.
        series: the DICOM series number; by default the recorded one.
        hu_offset: added to the stored values; by default the recorded one.

    Raises:
        InputError: if no scan has a recorded digest, or the scan is unreadable.
    """
    record, input_path = saved.read_record(), saved.read_input_field("path")
    settings: dict[str, Any] = record.get("settings") or {}
    recorded_digest = read_scan_digest(saved)
    if recorded_digest in ("", hash_scan([])):
        raise InputError(
            f"{saved.path}: was made without a scan, or does not record which; "
            f"run airway-ct roadmap on its {MASK_FILE} with --ct SCAN and the same output directory"
        )
    if series is None:
        series_text = recorded_digest.partition(" series ")[2]
        series = int(series_text) if series_text.isdigit() else settings.get("series")
    read_candidate = partial(_read_on_grid, mask, settings.get("hu_offset", 0) if hu_offset is None else hu_offset)
    for scan in _iterate_scans([input_path, ct], series, saved.path.name):
        for index, candidate in enumerate(scan.get("candidates") or [scan]):
            if (digest := hash_scan(candidate["image"])) and recorded_digest.startswith(digest):
                if "candidates" in scan:  # the result may be from a later series, which a run fell back to
                    scan = scan | {"candidates": scan["candidates"][index:]}
                return try_candidates(scan, series, read_candidate, GridMismatchError)
    if ct is not None:
        raise InputError(f"--ct: {ct} does not contain the unmodified scan that {saved.path} was made from")
    cause = f"its scan is no longer at {input_path}, or has changed"
    if "ct_digest" in record:
        cause = "does not record where its scan is"
    raise InputError(f"{saved.path}: {cause}; give the scan, or a directory that contains it, with --ct")


def read_scan_digest(saved: SavedResult) -> str:
    """Return the `hash_scan` of the scan that `saved` was made from, which other text may follow."""
    return saved.read_record().get("ct_digest", saved.read_input_field("digest"))  # the input of roadmap is a mask


def _iterate_scans(paths: list[str | None], series: int | None, case_name: str) -> Iterator[Case]:
    """Yield the scans under each of `paths`, beginning with those named `case_name`. A path may have none."""
    for path in filter(None, paths):
        with suppress(InputError):
            yield from sorted(find_scans(path, series=series), key=lambda scan: Path(scan["case"]).name != case_name)


def _read_on_grid(mask: Mask, hu_offset: float, candidate: Case) -> OrientedScan:
    scan = orient_scan(load_scan(candidate["image"], hu_offset))
    pad_to_grid(mask, scan.affine, scan.hu.shape, MASK_FILE)
    return scan
