"""Teacher-student training: NaviAirway's Algorithm 1."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress

import numpy as np
import torch
from ignite.engine import Engine, Events

from ..data.datalists import Case
from ..data.history import hash_voxels
from ..data.labelers import Labeler
from ..data.patches import PatchDataset
from ..errors import InputError, check_number, get_expected_error_message
from ..utils.affines import get_spacing
from ..utils.distributed import all_gather_list, get_rank, shard_by_rank
from ..utils.option_checks import check_boolean, check_integer

logger = logging.getLogger("airway")
STORE_PREFIX = "unlabelled-"


def count_teacher_student_epochs(
    cases: Sequence[Case], iterations: int, scans_per_batch: int, epochs_per_batch: int
) -> int:
    """Return the number of epochs in `iterations` passes of `TeacherStudentHandler` over `cases`."""
    check_integer("iterations", iterations, 1)
    check_integer("scans_per_batch", scans_per_batch, 1)
    check_integer("epochs_per_batch", epochs_per_batch, 1)
    return iterations * math.ceil(len(cases) / scans_per_batch) * epochs_per_batch


class TeacherStudentHandler:
    """Pseudo-labels one batch of scans at a time, and adds it to the dataset for `epochs_per_batch` epochs.

    An iteration is one pass over all batches. At its start, the student's weights are copied to the teacher. The
    teacher sees the scans without augmentation. A scan that cannot be read or labeled is skipped.

    Args:
        cases: the unlabeled scans.
        student: the network being trained.
        teacher: a network with the same architecture, which must be saved in the checkpoints.
        labeler: turns the teacher's output into a label.
        dataset: receives the pseudo-labeled scans.
        scans_per_batch: the number of scans labeled at a time.
        epochs_per_batch: the number of epochs on each batch.
        thresholds: the low and the high probability threshold.
        q_t: the probability of labeling a scan at the low threshold.
        q_c: the probability of keeping only the largest component of a pseudo-label.
        seed: determines the batches and the draws with `q_t` and `q_c`.
        enabled: the option `semi_supervised`. If false, the handler does nothing.
        thread_count: the number of scans labeled concurrently. One scan at a time leaves a GPU mostly idle.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        student: torch.nn.Module,
        teacher: torch.nn.Module,
        labeler: Labeler,
        dataset: PatchDataset,
        scans_per_batch: int,
        epochs_per_batch: int,
        thresholds: Sequence[float],
        q_t: float,
        q_c: float,
        seed: int,
        enabled: bool = True,
        thread_count: int = 1,
    ) -> None:
        check_integer("scans_per_batch", scans_per_batch, 1)
        check_integer("epochs_per_batch", epochs_per_batch, 1)
        check_integer("teacher_threads", thread_count, 1)
        check_number("q_t", q_t, 0, 1)
        check_number("q_c", q_c, 0, 1)
        check_boolean("semi_supervised", enabled)
        self.cases, self.student, self.teacher, self.labeler, self.dataset = cases, student, teacher, labeler, dataset
        self.epochs_per_batch, self.seed, self.enabled = epochs_per_batch, seed, enabled
        self.thresholds, self.q_t, self.q_c, self.thread_count = thresholds, q_t, q_c, thread_count
        order = np.random.default_rng(seed).permutation(len(cases)).tolist()
        self.batches = [order[start : start + scans_per_batch] for start in range(0, len(cases), scans_per_batch)]
        self.labeled_round: int | None = None  # a round is one batch of one iteration
        self.consecutive_empty_rounds = 0

    def attach(self, trainer: Engine) -> None:
        """Register with `trainer`."""
        if self.enabled:
            trainer.add_event_handler(Events.STARTED, self._log_schedule)
            trainer.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)

    def _log_schedule(self, trainer: Engine) -> None:
        epochs = trainer.state.max_epochs
        if get_rank() == 0:
            iterations = epochs / self.epochs_per_batch / len(self.batches)
            logger.info("%d epochs make %.3g iterations over %d unlabelled scans.", epochs, iterations, len(self.cases))

    def _start_epoch(self, trainer: Engine) -> None:
        round_index, epoch_in_round = divmod(trainer.state.epoch - 1, self.epochs_per_batch)
        iteration, batch_index = divmod(round_index, len(self.batches))
        if batch_index == 0 and epoch_in_round == 0:
            self.teacher.load_state_dict(self.student.state_dict())
        if round_index != self.labeled_round:
            self._label_batch(batch_index, iteration, trainer.state.device)
            self.dataset.set_epoch(trainer.state.epoch)
            self.labeled_round = round_index

    def _label_batch(self, batch_index: int, iteration: int, device: torch.device) -> None:
        if get_rank() == 0:
            message = "Iteration %d, batch %d of %d of the unlabelled scans"
            logger.info(message, iteration + 1, batch_index + 1, len(self.batches))
            self.dataset.store.remove_scans(STORE_PREFIX)
        all_gather_list([])  # barrier: no rank may add a scan until the previous batch is removed
        self.teacher.to(device)
        shard = shard_by_rank(self.batches[batch_index])
        with ThreadPoolExecutor(self.thread_count) as executor:
            is_labeled = list(executor.map(lambda index: self._label_scan(index, iteration, device), shard))
        labeled_indices = all_gather_list(list(compress(shard, is_labeled)))
        self.dataset.pseudo_labeled_names = [f"{STORE_PREFIX}{index}" for index in sorted(labeled_indices)]
        self.consecutive_empty_rounds = 0 if labeled_indices else self.consecutive_empty_rounds + 1
        if self.consecutive_empty_rounds == len(self.batches):
            raise InputError(f"dataset_dir: the teacher could label none of {len(self.cases)} scans")

    def _label_scan(self, index: int, iteration: int, device: torch.device) -> bool:
        """Add the pseudo-label of `cases[index]` to the store. Return false if the scan is skipped."""
        # Seeded per scan and iteration, so that resuming and the number of ranks do not change the labels.
        draws = np.random.default_rng([self.seed, iteration, index, 1]).random(2)
        use_low_threshold, largest_component = map(bool, draws < (self.q_t, self.q_c))
        case, threshold = self.cases[index], self.thresholds[0 if use_low_threshold else 1]
        try:
            image, scan = self.dataset.load_case(case)
            if hash_voxels(scan) in self.dataset.labeled_digests:
                raise InputError("the scan duplicates a labelled scan")
            label = self.labeler(image.to(device), self.teacher, threshold, largest_component)
            if not (voxel_count := np.count_nonzero(label == 1)):
                raise InputError(f"the pseudo-label has no foreground voxels at threshold={threshold}")
        except Exception as error:
            if (message := get_expected_error_message(error)) is None:
                raise
            logger.info("  The teacher skips %s: %s", case["case"], message)
            return False
        self.dataset.store.add_scan(f"{STORE_PREFIX}{index}", image, label)
        volume_ml = voxel_count * self.dataset.store.sampler.get_grid_spacing_mm(get_spacing(image)).prod() / 1000
        suffix = ", largest component" if largest_component else ""
        logger.info("  The teacher labelled %s: %.1f ml at threshold %g%s", case["case"], volume_ml, threshold, suffix)
        return True
