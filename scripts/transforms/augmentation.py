"""CT augmentations that MONAI lacks, for (channel, x, y, z) CPU tensors in Hounsfield units."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform, RandomizableTransform
from monai.utils import convert_to_dst_type, convert_to_tensor
from scipy import fft, ndimage

from ..losses import IGNORE_INDEX
from ..simulation.grafts import insert_grafts
from ..simulation.labelling import TRUE_LUMEN, Labelling
from ..simulation.scanner import Scanner
from ..utils.resampling import apply_along_axes, compute_cubic_weights, resample_box

TYPICAL_LUNG_HU = -850


class RandomizableMapTransform(RandomizableTransform, MapTransform):
    """Base class of the dictionary transforms that are applied with probability `prob`."""

    def __init__(self, keys: KeysCollection, prob: float, allow_missing_keys: bool = False) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        RandomizableTransform.__init__(self, prob)

    def randomize(self, data: Any = None) -> None:
        """Seed `rng`, the NumPy `Generator` that the simulator's functions require, and decide whether to apply."""
        self.rng = np.random.default_rng(self.R.randint(2**31))
        self._do_transform = self.rng.random() < self.prob


class RandIntensityTransformd(RandomizableMapTransform):
    """Base class that applies `transform_volume` to each channel of each key, with the same random draws."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        data = dict(data)
        self.randomize()
        if self._do_transform:
            for key in self.key_iterator(data):
                volumes = [
                    self.transform_volume(hu, deepcopy(self.rng)) for hu in _convert_to_plain_tensor(data[key]).numpy()
                ]
                data[key] = _convert_like(np.stack(volumes), data[key], torch.float32)
        return data

    @abstractmethod
    def transform_volume(self, hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return an augmented copy of the (x, y, z) array `hu`, with parameters drawn from `rng`."""


class RandBlurd(RandIntensityTransformd):
    """Gaussian blur with a standard deviation of up to `max_voxels` per axis.

    MONAI's `RandGaussianSmoothd` pads with 0 HU, which would add soft tissue at the patch border.
    """

    def __init__(self, keys: KeysCollection, prob: float, max_voxels: float, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, prob, allow_missing_keys)
        self.max_voxels = max_voxels

    def transform_volume(self, hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `hu` blurred."""
        return ndimage.gaussian_filter(hu, rng.uniform(0, self.max_voxels, 3), mode="nearest")


class RandMotiond(RandIntensityTransformd):
    """Patient motion: blends in up to `max_fraction` of a copy shifted by up to `max_voxels` per axis."""

    def __init__(
        self, keys: KeysCollection, prob: float, max_voxels: int, max_fraction: float, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, prob, allow_missing_keys)
        self.max_voxels, self.max_fraction = max_voxels, max_fraction

    def transform_volume(self, hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `hu` blended with its shifted copy."""
        shifted = ndimage.shift(hu, rng.integers(-self.max_voxels, self.max_voxels + 1, 3), order=0, mode="nearest")
        return hu + rng.uniform(0, self.max_fraction) * (shifted - hu)


class RandHeartbeatd(RandIntensityTransformd):
    """Cardiac motion artifacts, which mimic airways: vessels move by up to `max_voxels` during a gantry rotation.

    Each projection samples one radial line of a slice's spectrum, so each line gets the phase shift of the
    displacement at its acquisition time.
    """

    def __init__(self, keys: KeysCollection, prob: float, max_voxels: float, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, prob, allow_missing_keys)
        self.max_voxels = max_voxels

    def transform_volume(self, hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `hu` with in-plane motion artifacts."""
        x, y, z = np.ix_(fft.fftfreq(hu.shape[0]), fft.rfftfreq(hu.shape[1]), np.arange(hu.shape[2]))
        start_angle = rng.uniform(0, np.pi) + rng.uniform(-0.15, 0.15) * z  # helical acquisition
        time = (np.arctan2(y, x) - start_angle) / np.pi % 1 - 0.5  # in half rotations
        direction, displacement = rng.uniform(0, 2 * np.pi), rng.uniform(0.3, 1) * self.max_voxels
        phase = 2j * np.pi * displacement * (x * np.cos(direction) + y * np.sin(direction))
        # Scanners blend the first and last projections with the opposing projections.
        opposite_weight = np.interp(abs(time), (rng.uniform(0, 0.35), 0.5), (0, 0.5))
        shift = np.exp(phase * time) * (1 - opposite_weight + opposite_weight * np.exp(-phase * np.sign(time)))
        spectrum = fft.rfft2(hu, axes=(0, 1)) * shift.astype(np.complex64)
        return fft.irfft2(spectrum, hu.shape[:2], axes=(0, 1))


class RandSpiked(RandIntensityTransformd):
    """A spike at one spatial frequency: a plane wave with an amplitude of up to `max_hu`."""

    def __init__(self, keys: KeysCollection, prob: float, max_hu: float, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, prob, allow_missing_keys)
        self.max_hu = max_hu

    def transform_volume(self, hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `hu` plus the plane wave."""
        x, y, z = (np.arange(size, dtype=np.float32) * (2 * np.pi * rng.integers(size) / size) for size in hu.shape)
        return hu + rng.uniform(0, self.max_hu) * np.cos(x[:, None, None] + y[:, None] + z + rng.uniform(0, 2 * np.pi))


class RandLungDensityd(RandIntensityTransformd):
    """Maps `TYPICAL_LUNG_HU` to a value in the range `lung_hu`. Air and soft tissue are unchanged."""

    def __init__(
        self, keys: KeysCollection, prob: float, lung_hu: Sequence[float], allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, prob, allow_missing_keys)
        self.lung_hu = lung_hu

    def transform_volume(self, hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `hu` after a piecewise linear intensity map."""
        shift_hu = rng.uniform(self.lung_hu[0], self.lung_hu[1]) - TYPICAL_LUNG_HU
        return hu + np.interp(hu, (-1000, TYPICAL_LUNG_HU, -200), (0, shift_hu, 0))


class RandRescand(RandIntensityTransformd):
    """Passes a patch with spacing `voxel_mm` through a simulated scanner, often with thicker slices or more noise."""

    def __init__(self, keys: KeysCollection, prob: float, voxel_mm: float, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, prob, allow_missing_keys)
        self.voxel_mm = voxel_mm

    def transform_volume(self, hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the simulated acquisition of `hu`, resampled to its grid."""
        scanner = replace(Scanner.draw_random(rng), pixel_mm=self.voxel_mm, blur_mm=rng.uniform(0.25, 0.45))
        if scanner.slice_thickness_mm < 2 * self.voxel_mm:  # the original acquisition already has this much blur
            scanner = replace(scanner, slice_step_mm=self.voxel_mm, slice_thickness_mm=self.voxel_mm / 2)
        scan = scanner.acquire_scan(torch.from_numpy(hu), np.full(3, self.voxel_mm), rng)
        return resample_box(scan, self.voxel_mm / scanner.spacing_mm, [0] * 3, hu.shape).numpy()


class RandShrinkd(RandomizableMapTransform):
    """Downscales images and their label, and restores their shape by reflection padding.

    This turns bronchi with reliable pseudo-labels into examples of thinner bronchi, which sharper scanners resolve.

    Args:
        keys: the images.
        prob: the probability of applying the transform.
        scales: the range of the scale factor, between 0.5 and 1.
        label_key: the label. Its first channel holds the classes; further channels are maps from 0 to 1.
        allow_missing_keys: skip the `keys` that are absent.
    """

    def __init__(
        self,
        keys: KeysCollection,
        prob: float,
        scales: Sequence[float],
        label_key: Hashable = "label",
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, prob, allow_missing_keys)
        self.scales, self.label_key = scales, label_key

    def randomize(self, data: Any = None) -> None:
        """Decide whether to apply, and draw the scale and the offsets for the spatial shape `data`."""
        RandomizableTransform.randomize(self, None)
        if self._do_transform:
            self.scale = self.R.uniform(self.scales[0], self.scales[1])
            self.offsets = [self.R.uniform(0, (size - 1) / self.scale - (size - 1)) for size in data]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        data = dict(data)
        label = _convert_to_plain_tensor(data[self.label_key])
        self.randomize(label.shape[1:])
        if not self._do_transform:
            return data
        matrices = list(map(self._build_resampling_matrix, label.shape[1:], self.offsets))
        for key in self.key_iterator(data):
            image = torch.stack([apply_along_axes(hu, matrices) for hu in _convert_to_plain_tensor(data[key])])
            data[key] = _convert_like(image, data[key], torch.float32)
        data[self.label_key] = _convert_like(_resample_label(label, matrices), data[self.label_key])
        return data

    def _build_resampling_matrix(self, size: int, offset: float) -> np.ndarray:
        last_index = size - 1
        positions = np.abs(np.arange(size) / self.scale - offset)
        span, weights = compute_cubic_weights(last_index - np.abs(last_index - positions), size)
        return np.pad(weights, [(0, 0), (span.start, size - span.stop)])


class RandGraftd(RandomizableMapTransform):
    """Inserts simulated terminal branches into a real patch and its label.

    The branches have the low contrast of the airways that a teacher misses, which pseudo-labels mark as background.

    Args:
        keys: exactly one single-channel image.
        prob: the probability of applying the transform.
        max_branches: the maximum number of branches to insert.
        voxel_mm: the spacing of the patch.
        labelling: determines which part of the simulated lumen is labeled.
        label_key: the label, whose first channel is updated.
        slice_mm_key: the slice spacing of the patch's source scan, in mm.
    """

    def __init__(
        self,
        keys: KeysCollection,
        prob: float,
        max_branches: int,
        voxel_mm: float,
        labelling: Labelling = TRUE_LUMEN,
        label_key: Hashable = "label",
        slice_mm_key: Hashable = "slice_mm",
    ) -> None:
        super().__init__(keys, prob)
        if len(self.keys) != 1:
            raise ValueError(f"keys: must name exactly one image, not {self.keys}")
        self.max_branches, self.voxel_mm, self.labelling = max_branches, voxel_mm, labelling
        self.label_key, self.slice_mm_key = label_key, slice_mm_key

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        data = dict(data)
        self.randomize()
        if not self._do_transform:
            return data
        (image_key,), slice_mm = self.keys, data[self.slice_mm_key]
        hu, label = (_convert_to_plain_tensor(data[key]).numpy().copy() for key in (image_key, self.label_key))
        branch_count, airway = int(self.rng.integers(self.max_branches)) + 1, label[0] == 1
        hu[0], lumen, unresolved = insert_grafts(
            hu[0], airway, branch_count, self.voxel_mm, slice_mm, self.labelling, self.rng
        )
        label[0][unresolved & ~airway] = IGNORE_INDEX
        label[0][lumen] = 1
        data[image_key] = _convert_like(hu, data[image_key])
        data[self.label_key] = _convert_like(label, data[self.label_key])
        return data


def _resample_label(label: torch.Tensor, matrices: Sequence[np.ndarray]) -> torch.Tensor:
    airway, ignored = (apply_along_axes(label[0] == value, matrices).numpy() for value in (1, IGNORE_INDEX))
    is_airway = airway > 0.5
    ignored += (airway > 0.2) & (ndimage.maximum_filter(airway, 3) <= 0.5)  # airways that became thinner than a voxel
    classes = torch.from_numpy(np.where(is_airway, 1, IGNORE_INDEX * (ignored > 0.3))).to(label)
    maps = [apply_along_axes(channel, matrices).clamp(0, 1) * (classes == 1) for channel in label[1:]]
    return torch.stack([classes, *maps])


def _convert_to_plain_tensor(volume: Any) -> torch.Tensor:
    return convert_to_tensor(volume, track_meta=False)


def _convert_like(result: Any, source: Any, dtype: torch.dtype | None = None) -> Any:
    """Return `result` with the array type and metadata of `source`, and its dtype unless `dtype` is given."""
    return convert_to_dst_type(result, source, dtype)[0]
