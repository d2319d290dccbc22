"""Reading every labeled case before training, so that all invalid cases are reported at the start."""

import hashlib
import logging
from functools import partial
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.utils import ensure_tuple

from ..data.case_loading import load_case, run_case_tasks
from ..data.datalists import Case
from ..data.history import hash_voxels, write_history
from ..data.labels import is_label_in_tissue, read_label, resample_label
from ..data.patches import PatchDataset
from ..data.patients import find_cases_of_same_patients
from ..errors import InputError
from ..export.score_table import prepare_reference
from ..io.masks import Mask
from ..io.oriented_scan import OrientedScan
from ..utils.affines import get_affine, get_spacing
from ..utils.distributed import all_gather_list, get_rank

logger = logging.getLogger("airway")
STORE_PREFIX = "labelled-"
DETACHED_DATA_SUFFIXES = (".raw", ".zraw", ".raw.gz")


class PrepareScansHandler:
    """Adds the training cases to the scan store, validates the validation cases, and writes `split.json`.

    A training case whose label mostly covers tissue is omitted, with a warning.

    The store is emptied when training completes. After an interruption, a case is not read again if its files and
    `hu_offset` are unchanged.

    Args:
        training: the training dataset, whose `data` are added to its `store`.
        validation: the validation dataset, whose `data` are read with its `transform`.
        hu_offset: the offset that the datasets' transforms add, which is part of the cache key.
        history: the `read_history` record of the initial weights.
    """

    def __init__(self, training: PatchDataset, validation: Dataset, hu_offset: float, history: dict[str, Any]) -> None:
        self.training, self.validation, self.store = training, validation, training.store
        self.hu_offset, self.history = hu_offset, history

    def attach(self, trainer: Engine) -> None:
        """Register with `trainer`."""
        trainer.add_event_handler(Events.STARTED, self)
        trainer.add_event_handler(Events.COMPLETED, self._empty_store)

    def __call__(self) -> None:
        training, validation = list(self.training.data), [case for case in self.validation.data if "label" in case]
        if validation and not training and self.training.simulated_share < 1:
            raise InputError("every labelled case is held out; to train on the simulator, add --simulated_share 1")
        if labels := [str(case["label"]) for case in find_cases_of_same_patients(validation, training)]:
            raise InputError(
                f"these validation cases have the same DICOM patient as a training case: {', '.join(labels)}"
            )
        if cases := [*training, *validation]:
            self.store.directory.mkdir(parents=True, exist_ok=True)
            tasks = [partial(self._store_case, case) for case in training]
            tasks += [partial(self._check_validation_case, case) for case in validation]
            run_case_tasks(tasks, "Reading the labelled scans")
        if flagged_cases := [case for case in cases if self._get_tissue_flag_path(case).exists()]:
            labels_text = ", ".join(str(case["label"]) for case in flagged_cases)
            if training and not (training := [case for case in training if case not in flagged_cases]):
                raise InputError(f"every training label mostly covers tissue, and may be misaligned: {labels_text}")
            if get_rank() == 0:
                message = "Caution: %d labels mostly cover tissue and may be misaligned, so they are not trained on: %s"
                logger.warning(message, len(flagged_cases), labels_text)
        trained_on = set(map(self._read_digest, training))
        if duplicates := [str(case["label"]) for case in validation if self._read_digest(case) in trained_on]:
            raise InputError(f"these validation cases have the same scan as a training case: {', '.join(duplicates)}")
        self.training.labeled_names = list(map(self._compute_entry_name, training))
        self.training.labeled_digests = {*trained_on, *map(self._read_digest, validation)}
        if get_rank() == 0:
            self.store.remove_scans(STORE_PREFIX, keep=set(map(self._compute_entry_name, cases)))
            write_history(self.store.directory.parent, training, validation, {*trained_on, *self.history["trained_on"]})
            if cases:
                logger.info("Training on %d labelled scans, with %d held out.", len(training), len(validation))

    def _empty_store(self) -> None:
        all_gather_list([])  # barrier: no rank may still be reading the store
        if get_rank() == 0:
            self.store.remove_all_scans()

    def _store_case(self, case: Case) -> None:
        if (name := self._compute_entry_name(case)) in self.store:
            return
        image, scan = self.training.load_case(case)
        spacing_mm, label = get_spacing(image), read_label(case["label"], get_affine(image), tuple(image.shape[1:]))
        is_in_tissue = is_label_in_tissue(label, image.as_tensor()[0].cpu().numpy())
        label = resample_label(label, spacing_mm, self.store.sampler.get_grid_spacing_mm(spacing_mm))
        if not label.any():
            raise InputError(f"{case['label']}: the label is empty after resampling to the network's grid")
        self._record_case(case, scan, is_in_tissue=is_in_tissue)
        self.store.add_scan(name, image, label)

    def _check_validation_case(self, case: Case) -> None:
        if not self._get_digest_path(case).exists():
            _, scan = load_case(self.validation.transform, case)
            label = read_label(case["label"], scan.affine, scan.hu.shape)
            prepare_reference(Mask(label, scan.affine), case["label"])
            self._record_case(case, scan, is_in_tissue=is_label_in_tissue(label, scan.hu))

    def _record_case(self, case: Case, scan: OrientedScan, *, is_in_tissue: bool) -> None:
        """Store the facts about a case that all ranks, and a resumed run, need without reading it."""
        if is_in_tissue:
            self._get_tissue_flag_path(case).touch()
        self._get_digest_path(case).write_text(hash_voxels(scan))

    def _get_tissue_flag_path(self, case: Case) -> Path:
        return self._get_digest_path(case).with_suffix(".tissue")

    def _read_digest(self, case: Case) -> str:
        return self._get_digest_path(case).read_text()

    def _get_digest_path(self, case: Case) -> Path:
        return self.store.directory / f"{self._compute_entry_name(case)}.digest"

    def _compute_entry_name(self, case: Case) -> str:
        files = [Path(file).resolve() for file in (*ensure_tuple(case["image"]), case["label"])]
        # Include the slices in a DICOM directory, and the data file of a detached header.
        files += [child for file in files if file.is_dir() for child in sorted(file.rglob("*"))]
        files += [
            data_file
            for file in files
            for data_file in map(file.with_suffix, DETACHED_DATA_SUFFIXES)
            if data_file.exists()
        ]
        file_stats = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        cache_key = ascii([file_stats, self.hu_offset, self.store.cache_key])
        return STORE_PREFIX + hashlib.sha256(cache_key.encode()).hexdigest()[:20]
