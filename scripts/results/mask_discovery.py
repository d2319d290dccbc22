"""Discovery of mask files, and pairing of predictions with references."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..constants import MASK_FILE, RECORD_FILE
from ..errors import InputError
from ..io import formats
from ..io.cases import walk_directories
from ..io.masks import read_mask
from ..io.pairing import IMAGE_LABEL_DIRECTORIES, pair_names
from .summary import REFUSED, SEGMENTED, SUMMARY_FILE, SUPERSEDED, read_summary_rows


@dataclass(frozen=True)
class MaskSource:
    """A case's mask file, with the status in its run's summary, which overrides a file left by an earlier run."""

    case: str
    path: Path
    status: str = SEGMENTED
    cause: str = ""


def pair_mask_sources(prediction: Path, reference: Path) -> tuple[list[tuple[MaskSource, MaskSource]], list[str]]:
    """Return the (prediction, reference) pairs under two paths, and the names of predictions without a reference.

    Raises:
        InputError: if a reference has no prediction, other than for a refused scan.
    """
    label_directories = (reference / name for _, name in IMAGE_LABEL_DIRECTORIES)
    label_path = next(filter(Path.is_dir, label_directories), reference)
    predictions, references = find_mask_sources(prediction), find_mask_sources(label_path)
    if len(predictions) == 1 and reference.is_file():
        matches, missing_names, unpaired_names = {references[0].case: predictions[0].case}, list[str](), list[str]()
    else:
        matches, missing_names, unpaired_names = pair_names(
            [source.case for source in references], [source.case for source in predictions]
        )
    if prediction.is_file():  # a single file is scored alone
        if unpaired_names:
            raise InputError(f"{prediction}: has no reference named {unpaired_names[0]} in {label_path}")
        missing_names = []

    predictions_by_name = {source.case: source for source in predictions}
    pairs = [(predictions_by_name[matches[source.case]], source) for source in references if source.case in matches]
    if unusable_references := [text for _, source in pairs if (text := _describe_missing_mask(source))]:
        raise InputError(f"{label_path}: no reference mask for {', '.join(unusable_references)}")
    missing_names += [
        text for source, _ in pairs if source.status != REFUSED and (text := _describe_missing_mask(source))
    ]
    if missing_names:
        hint = f"; predictions without a reference: {', '.join(unpaired_names)}" if unpaired_names else ""
        raise InputError(f"{prediction}: the prediction is missing for {', '.join(sorted(missing_names))}{hint}")
    return pairs, unpaired_names


def find_mask_sources(path: Path) -> list[MaskSource]:
    """Return the cases in a mask file, or in a directory tree of masks or inference results, sorted by name."""
    root = Path(os.path.normpath(path.absolute()))
    try:
        root.stat()
        directories = list(walk_directories(root)) if root.is_dir() else []
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error

    files = set() if root.is_dir() else {root}
    for directory, names in directories:
        if names is None:
            raise InputError(f"{directory}: cannot be read")
        if RECORD_FILE in names:  # the other volumes in a result are not its mask
            files.add(directory / MASK_FILE)
        else:
            volumes = [directory / name for name in names if formats.has_extension(Path(name), formats.VOLUME)]
            files |= set(volumes) - _find_segmented_scans(volumes)
    statuses = _read_statuses([*reversed(root.parents), *(directory for directory, _ in directories)])
    files |= {file for file in statuses if file.is_relative_to(root)}
    if not files:
        raise InputError(f"{path}: no mask found (expected NIfTI, NRRD or MetaImage)")
    sources = [MaskSource(_derive_case_name(file, root), file, *statuses.get(file, ())) for file in files]
    return sorted(sources, key=lambda source: source.case)


def _find_segmented_scans(volumes: list[Path]) -> set[Path]:
    """Return the `volumes` that are not masks and have a segmentation of their name, as 3D Slicer saves a scene."""
    segmentations = {path for path in volumes if formats.has_extension(path, formats.SEGMENTATION)}
    case_names, scans = {formats.strip_extension(path.name) for path in segmentations}, set()
    for path in set(volumes) - segmentations:
        if formats.strip_extension(path.name) in case_names:
            try:
                read_mask(path)
            except InputError:
                scans.add(path)
    return scans


def _read_statuses(directories: Iterable[Path]) -> dict[Path, tuple[str, str]]:
    """Return the status and cause of each mask file that a summary in `directories` lists."""
    statuses = {}
    for summary_path in filter(Path.is_file, (directory / SUMMARY_FILE for directory in directories)):
        for row in reversed(
            read_summary_rows(summary_path)
        ):  # a case's first row takes precedence over user-added rows
            # Other tools write files of this name too.
            if row.keys() >= {"case", "status", "cause"} and row["case"] and row["status"] != SUPERSEDED:
                statuses[summary_path.parent / row["case"] / MASK_FILE] = row["status"], row["cause"]
    return statuses


def _derive_case_name(file: Path, root: Path) -> str:
    path = file.parent if file.name == MASK_FILE else file
    name = path.relative_to(root).as_posix() if root in path.parents else path.name
    return formats.strip_extension(name) if path == file else name


def _describe_missing_mask(source: MaskSource) -> str | None:
    """Return the case's name with the reason why it has no mask, or None if the mask exists."""
    if source.status != SEGMENTED:
        return f"{source.case} (status {source.status!r} in {SUMMARY_FILE})"
    return None if source.path.exists() else f"{source.case} ({source.path} does not exist)"
