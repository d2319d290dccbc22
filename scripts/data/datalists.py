"""Discovery of labeled and unlabeled cases, and the training/validation split."""

import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monai.utils import ensure_tuple

from ..errors import InputError, check_number
from ..io.cases import find_cases, find_label_files, walk_directories
from ..io.formats import SEGMENTATION, VOLUME, has_extension, strip_extension
from ..io.pairing import IMAGE_LABEL_DIRECTORIES, NNUNET_CHANNEL, pair_names
from .patients import find_cases_of_same_patients, group_by_patient

logger = logging.getLogger("airway")
Case = dict[str, Any]  # "image": a path or DICOM files; optionally "case": its name, and "label": a path
TEST_DIRECTORIES = [("imagesTs", "labelsTs")]
AEROPATH_SCAN_SUFFIX, AEROPATH_LABEL_SUFFIX = "_CT_HR.nii.gz", "_CT_HR_label_airways.nii.gz"


class Split(NamedTuple):
    """Disjoint lists of labeled cases."""

    training: list[Case]
    validation: list[Case]


def split_cases(
    path: str | None, val_share: float, seed: int, fold: int, previous_training: Sequence[Case] = ()
) -> Split:
    """Return the cases at `path`, split into training and validation.

    A datalist's "validation" cases are held out, or else its cases in `fold`. Otherwise the held-out cases are selected
    by a hash of `seed` and their names, so the split is independent of the file order and of the training seed.
    The scans of one DICOM patient are selected together.

    Args:
        path: a MONAI datalist, a Decathlon or nnU-Net directory, a directory with `images/` and `labels/`, scans
            beside their 3D Slicer segmentations, or a public airway dataset. None gives an empty split.
        val_share: the fraction of cases to hold out, if the datalist defines no split.
        seed: the seed for selecting the held-out cases.
        fold: the datalist's fold to hold out.
        previous_training: the cases that the initial weights were trained on. They are selected last.

    Raises:
        InputError: if the layout is unknown, or a file is missing, unpaired or listed twice.
    """
    check_number("val_share", val_share, 0, 1)
    if path is None:
        return Split([], [])
    training, validation = _read_dataset(Path(path).absolute(), fold)
    _check_no_duplicates(path, [*training, *validation])
    if validation:
        return Split(training, validation)
    validation_count = round(val_share * len(training))
    if 0 < val_share < 1:
        validation_count = min(max(validation_count, 1), len(training) - 1)
    previous_files = {_resolve_first_file(case["image"]) for case in previous_training}
    new_patients, previous_patients = list[list[Case]](), list[list[Case]]()
    for cases in group_by_patient(sorted(training, key=lambda case: _hash_name(seed, case["case"]))):
        is_previous = any(_resolve_first_file(case["image"]) in previous_files for case in cases)
        (previous_patients if is_previous else new_patients).append(cases)
    held_out_names = {case["case"] for case in _select_patients(new_patients, previous_patients, validation_count)}
    return Split(
        [case for case in training if case["case"] not in held_out_names],
        [case for case in training if case["case"] in held_out_names],
    )


def find_evaluation_cases(path: str | None, fold: int) -> Split:
    """Return a split whose validation cases are the labeled test cases at `path`, else its held-out cases, else all."""
    if path is None:
        return Split([], [])
    root = Path(path).absolute()
    if directories := _find_directory_pair(root, TEST_DIRECTORIES):
        return Split([], _pair_cases(*directories))
    datalist_path = root / "dataset.json" if root.is_dir() else root
    test_entries = _read_datalist(datalist_path).get("test") if datalist_path.is_file() else None
    if test_entries and all(isinstance(entry, dict) and "label" in entry for entry in test_entries):
        return _parse_datalist(datalist_path, {"validation": test_entries}, fold)
    return split_cases(path, val_share=1, seed=0, fold=fold)


def select_validation_cases(split: Split, simulated_seeds: Sequence[int]) -> list[Case]:
    """Return the held-out cases, or if there are none, a case {"seed": n} for each simulated chest."""
    return split.validation or [{"seed": seed} for seed in simulated_seeds]


def describe_cases(cases: Sequence[Case]) -> list[tuple[str | None, int]]:
    """Return each scan's name and file size, which identify a dataset at any location without reading it."""
    scans = [(case.get("case"), Path(ensure_tuple(case["image"])[0])) for case in cases if "image" in case]
    return [(name, file.stat().st_size if file.is_file() else 0) for name, file in scans]


def find_unlabeled_cases(path: str | None, labeled: Split) -> list[Case]:
    """Return the scans under `path` that are neither in `labeled` nor of a DICOM patient that it holds out.

    Raises:
        InputError: if no scan remains, or if `path` is a labeled dataset and `labeled` is empty.
    """
    if path is None:
        raise InputError("dataset_dir: teacher-student training needs a directory of CT scans")
    labeled_cases = [*labeled.training, *labeled.validation]
    labeled_files = {_resolve_first_file(case[key]) for case in labeled_cases for key in ("image", "label")}
    if not labeled_files and (directories := _find_directory_pair(Path(path))):
        raise InputError(f"{path} contains labels: pass it as --labelled_dir, or {directories[0]} as --dataset_dir")
    cases = [case for case in find_cases(path) if _resolve_first_file(case["image"]) not in labeled_files]
    if excluded_cases := find_cases_of_same_patients(cases, labeled.validation):
        logger.info("%d unlabelled scans are skipped, because their patients are held out.", len(excluded_cases))
    if not (cases := [case for case in cases if case not in excluded_cases]):
        raise InputError(f"dataset_dir: {path} contains no unlabelled scan")
    return cases


def _select_patients(new_patients: list[list[Case]], previous_patients: list[list[Case]], count: int) -> list[Case]:
    """Return the cases of the first patients that fit in `count` cases, taking `previous_patients` last.

    If no new patient fits, the one with the fewest cases exceeds `count`. The only patient is never selected that way.
    """
    selected_cases: list[Case] = []
    for patients in (new_patients, previous_patients):
        for cases in patients:
            if len(selected_cases) + len(cases) <= count:
                selected_cases += cases
        if count and patients and not selected_cases and len(new_patients) + len(previous_patients) > 1:
            selected_cases = min(patients, key=len).copy()
    return selected_cases


def _resolve_first_file(source: str | list[str]) -> Path:
    return Path(ensure_tuple(source)[0]).resolve()


def _hash_name(seed: int, name: str) -> bytes:
    return hashlib.sha256(ascii((seed, name)).encode()).digest()


def _find_directory_pair(
    root: Path, names: Sequence[tuple[str, str]] = IMAGE_LABEL_DIRECTORIES
) -> tuple[Path, Path] | None:
    pairs = ((root / images, root / labels) for images, labels in names)
    return next((pair for pair in pairs if all(directory.is_dir() for directory in pair)), None)


def _read_dataset(path: Path, fold: int) -> Split:
    if not path.is_dir():
        return _parse_datalist(path, _read_datalist(path), fold)
    cases = _find_labeled_cases(path)
    datalist = _read_datalist(path / "dataset.json") if (path / "dataset.json").exists() else {}
    if "training" in datalist:  # nnU-Net 2 lists no cases
        return _parse_datalist(path / "dataset.json", datalist, fold)
    if not (cases := cases or _pair_segmentations(path)):
        layouts = ", ".join(f"{images}/ and {labels}/" for images, labels in IMAGE_LABEL_DIRECTORIES)
        raise InputError(f"{path}: expected {layouts}, AeroPath's files, .seg.nrrd files, or a datalist (.json)")
    return Split(cases, [])


def _find_labeled_cases(root: Path) -> list[Case]:
    """Return the pairs directly in `root`, or else the pairs in its subdirectories, such as ATM'22's two batches."""
    if directories := _find_directory_pair(root):
        return _pair_cases(*directories)
    cases = []
    for directory, names in walk_directories(root):
        if directories := _find_directory_pair(directory):
            cases += _pair_cases(*directories)
        for name in (name for name in names or () if name.endswith(AEROPATH_SCAN_SUFFIX)):
            label_name = name.removesuffix(AEROPATH_SCAN_SUFFIX) + AEROPATH_LABEL_SUFFIX
            if label_name not in (names or ()):
                raise InputError(f"{directory / name} has no label {label_name} in its directory")
            image, label = str(directory / name), str(directory / label_name)
            cases.append({"case": strip_extension(name), "image": image, "label": label})
    return cases


def _pair_segmentations(root: Path) -> list[Case]:
    """Pair each scan under `root` with the 3D Slicer segmentation beside it. Empty if there is no segmentation."""
    files = (directory / name for directory, names in walk_directories(root) for name in names or ())
    segmentations = [file for file in files if has_extension(file, SEGMENTATION)]
    names = [strip_extension(file.relative_to(root).as_posix()) for file in segmentations]
    pair_names(names, ())  # raises if a case has two segmentations
    return _pair_cases(root, root, dict(zip(names, map(str, segmentations), strict=True))) if names else []


def _pair_cases(image_directory: Path, label_directory: Path, labels: dict[str, str] | None = None) -> list[Case]:
    """Pair scans and `labels`, by default all files in `label_directory`, by case name.

    Labels without a scan, which ATM'22 is published with, are logged and omitted.
    """
    scans = {case["case"]: case["image"] for case in find_cases(image_directory)}
    labels = labels or find_label_files(label_directory)
    pairs, unpaired_scans, unpaired_labels = pair_names(list(scans), list(labels))
    if unpaired_scans:
        messages = [f"{image_directory / name} has no label" for name in unpaired_scans]
        messages += [f"{label_directory / name} has no scan" for name in unpaired_labels]
        raise InputError("; ".join(messages))
    if unpaired_labels:
        message = "%d labels in %s have no scan, and are left out: %s"
        logger.warning(message, len(unpaired_labels), label_directory, ", ".join(unpaired_labels))
    return [{"case": name, "image": scans[scan_name], "label": labels[name]} for scan_name, name in pairs.items()]


def _read_datalist(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not a JSON datalist ({error})") from error
    return content if isinstance(content, dict) else {"training": content}


def _parse_datalist(path: Path, datalist: dict[str, Any], fold: int) -> Split:
    try:
        training, validation = (list(datalist.get(key) or []) for key in ("training", "validation"))
        if not validation and any("fold" in entry for entry in training):
            validation = [entry for entry in training if entry.get("fold") == fold]
            training = [entry for entry in training if entry.get("fold") != fold]
            if not validation:
                raise InputError(f"fold: {path} has no case in fold {fold}")
        cases = [_parse_entry(path.parent, entry) for entry in [*training, *validation]]
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f'{path}: each case must have an "image" path and a "label" path') from error
    if not cases:
        raise InputError(f'{path}: lists no "training" or "validation" cases')
    files = (file for case in cases for file in (*ensure_tuple(case["image"]), case["label"]))
    if missing_files := [file for file in files if not Path(file).exists()]:
        raise InputError(f"{path} lists files that are missing: {', '.join(missing_files)}")
    if len({case["case"].casefold() for case in cases}) < len(cases):  # as with one/label.nii and two/label.nii
        common_path = os.path.commonpath([case["label"] for case in cases])
        for case in cases:
            case["case"] = strip_extension(Path(case["label"]).relative_to(common_path).as_posix())
    return Split(cases[: len(training)], cases[len(training) :])


def _parse_entry(base_directory: Path, entry: dict[str, Any]) -> Case:
    images = [base_directory / image for image in ensure_tuple(entry["image"])]
    label, image = Path(os.path.normpath(base_directory / entry["label"])), images[0]
    if len(images) > 1 and has_extension(image, VOLUME):
        raise InputError(f"{image}: a case must have one CT, not {len(images)} channels")
    stem = strip_extension(image.name)
    first_channel_path = image.with_name(stem + NNUNET_CHANNEL + image.name[len(stem) :])
    if not image.exists() and first_channel_path.exists():  # nnU-Net 1 lists its scans without the suffix
        image = first_channel_path
    source = str(image) if len(images) == 1 else [str(file) for file in images]
    return {"case": strip_extension(label.name), "image": source, "label": str(label)}


def _check_no_duplicates(path: str, cases: list[Case]) -> None:
    counts = Counter(key for case in cases for key in (_resolve_first_file(case["image"]), case["case"]))
    if duplicates := [str(key) for key, count in counts.items() if count > 1]:
        raise InputError(f"{path}: a scan or label must be in one case only; duplicates: {', '.join(duplicates)}")
