"""The training dataset, which mixes simulated patches with patches of stored scans."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from monai.data import Dataset, MetaTensor
from monai.transforms import Compose
from monai.utils import convert_to_tensor

from ..errors import InputError, check_number
from ..io.oriented_scan import OrientedScan
from ..utils.option_checks import check_boolean, check_integer
from .case_loading import load_case
from .cuboids import SamplingSchedule
from .datalists import Case
from .scan_store import ScanStore
from .simulated_patches import SimulatedPatchSource


class PatchDataset(Dataset):
    """Maps any non-negative index to a patch: {"image": the network's input, "label": its label}.

    A patch depends only on `seed`, the epoch and the index, so a run is reproducible with any number of workers.

    Args:
        data: the labeled cases. May be empty.
        transform: reads a case as a single-channel RAS image in HU.
        simulator: the source of simulated patches.
        store: the labeled and pseudo-labeled scans, whose cuboids are sampled as one pool.
        schedule: the sampling weights in each epoch.
        simulated_share: the fraction of simulated patches. Without scans, all patches are simulated.
        augmentation: applied to "image", in HU, and "label" of every patch, if `augment` is true.
        scan_augmentation: applied to scan patches before `augmentation`, if `rescan` is true. Also gets "slice_mm".
        seed: the run's seed.

    Attributes:
        labeled_names: the store's entries for `data`, set by `PrepareScansHandler`.
        labeled_digests: `hash_voxels` of the training and validation scans, set by `PrepareScansHandler`.
        pseudo_labeled_names: the store's entries set by `TeacherStudentHandler`.
    """

    def __init__(
        self,
        data: Sequence[Case],
        transform: Callable,
        simulator: SimulatedPatchSource,
        store: ScanStore,
        schedule: SamplingSchedule,
        simulated_share: float,
        augmentation: Compose | None,
        scan_augmentation: Compose | None,
        seed: int,
        augment: bool = True,
        rescan: bool = True,
    ) -> None:
        super().__init__(data, transform)
        check_number("simulated_share", simulated_share, 0, 1)
        check_integer("seed", seed, 0)
        check_boolean("augment", augment)
        check_boolean("rescan", rescan)
        self.simulator, self.store, self.schedule, self.seed = simulator, store, schedule, seed
        self.simulated_share = simulated_share
        self.augmentation = augmentation if augment else None
        self.scan_augmentation = scan_augmentation if rescan else None
        self.labeled_names: list[str] = []
        self.labeled_digests: set[str] = set()
        self.pseudo_labeled_names: list[str] = []
        self.set_epoch(1)

    def set_epoch(self, epoch: int) -> None:
        """Update the pool of scans and their sampling weights for `epoch`, counted from 1."""
        self.epoch, self.scan_names = epoch, [*self.labeled_names, *self.pseudo_labeled_names]
        self.scan_weights = np.array([self._compute_cuboid_weights(name).sum() for name in self.scan_names])

    def load_case(self, case: Case) -> tuple[MetaTensor, OrientedScan]:
        """Return the (1, x, y, z) output of `transform` for `case`, and the scan as it was read."""
        image, scan = load_case(self.transform, case)
        if len(image) != 1:
            raise InputError(
                f"train::preprocessing: must give one channel of HU for window_sampler to scale, not {len(image)}"
            )
        return image, scan

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        rng, store = np.random.default_rng([self.seed, index]), self.store
        # Simulated patches are evenly spaced, so that every batch has the same composition.
        is_simulated = int((index + 1) * self.simulated_share) > int(index * self.simulated_share)
        if is_simulated or not self.scan_names:
            hu, label = self.simulator.sample_patch(
                self.seed, index, store.patch_shape, store.radial, self._compute_weights, rng
            )
            augmentations, metadata = [self.augmentation], {}
        else:
            name, lattice_index = self.sample_cuboid(rng)
            hu, label = store.read_cuboid(name, lattice_index, rng)
            augmentations = [self.scan_augmentation, self.augmentation]
            metadata = {"slice_mm": store.read_slice_mm(name)}
        patch = {"image": hu[None], "label": label, **metadata}
        for augmentation in augmentations:
            if augmentation is not None:
                patch = augmentation.set_random_state(int(rng.integers(2**31)))(patch)
        hu, label = (convert_to_tensor(patch[key], track_meta=False) for key in ("image", "label"))
        sampler = store.sampler
        return {
            "image": sampler.to_network_axes(sampler.scale_intensity(hu[0])),
            "label": sampler.to_network_axes(label),
        }

    def sample_cuboid(self, rng: np.random.Generator) -> tuple[str, np.ndarray]:
        """Return a scan's name and a (3,) index into its lattice, sampled by Eq. 8 among the cuboids of all scans."""
        name = self.scan_names[rng.choice(len(self.scan_names), p=self.scan_weights / self.scan_weights.sum())]
        weights = self._compute_cuboid_weights(name)
        flat_index = rng.choice(weights.size, p=weights.ravel() / weights.sum())
        return name, np.array(np.unravel_index(flat_index, weights.shape))

    def _compute_cuboid_weights(self, name: str) -> np.ndarray:
        return self._compute_weights(self.store.read_surface_fractions(name))

    def _compute_weights(self, surface_fractions: np.ndarray) -> np.ndarray:
        return self.schedule.compute_weights(surface_fractions, self.epoch)
