"""Sliding-window inference that evaluates only the windows near the airway tree."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from nibabel.affines import from_matvec
from nibabel.orientations import aff2axcodes

from ..errors import FieldOfViewError, InputError, TracheaNotFoundError, check_number, check_threshold
from ..networks.predictor import Predictor
from ..networks.window_sampler import Size, WindowSampler
from ..segmentation.air_following import BLOCK_SIZE
from ..segmentation.leak_guard import LeakGuard
from ..segmentation.sharpness import Sharpener
from ..segmentation.trachea import TracheaCandidate, TracheaFinder, find_landmark, measure_air_hu
from ..segmentation.trachea_axes import extract_axes
from ..segmentation.tree_search import FilteredForeground, remove_leaks
from ..utils.affines import get_affine, get_spacing
from ..utils.coordinates import Grid, lps_to_voxels
from .patch_aggregator import SparsePatchAggregator
from .predictor_cache import acquire_predictor
from .tree_traversal import TreeTraversal
from .window_queue import WindowQueue, open_window_queue

PRECISIONS = ("reduced", "full")
POOLING_STRIDE = 8  # the network is equivariant to shifts by a multiple of this many voxels
NO_TRACHEA_MESSAGE = (
    "no trachea in view: neither a vertical column of air between the lungs nor the network's prediction in the "
    "mediastinum gave an airway that descends and forks into the lungs"
)
SEEDS_HINT = "if the scan shows the trachea, give a point in it with --seeds LPS:x,y,z"


class TreeFollowingInferer(Inferer):
    """Finds the trachea, evaluates the windows around it, and repeats around each airway that they add.

    Lengths and volumes, including the sampler's spacing, are an adult's. They are scaled to the size of a child.

    Args:
        sampler: resamples and scales each window, so the scan is never resampled as a whole.
        trachea_finder: proposes and confirms the starting point.
        leak_guard: marks the leaks to remove.
        window: the window size in voxels, as one number or along each of the network's axes.
        overlap: the voxels that neighboring windows share; even, and at most half of `window`.
        batch_size: the number of windows evaluated concurrently on a CPU.
        gpu_batch_size: the number of windows in a batch on a GPU.
        precision: "reduced" for int8 convolutions on an x86 CPU and float16 on a GPU; "full" for float32.
        threshold: voxels above this probability are followed.
        look_ahead_mm: the search crosses gaps of this length, and extends this far beyond a wide bronchus.
        terminal_look_ahead_mm: the search extends this far beyond a terminal branch. Windows add half of `overlap` to
            this distance and to `look_ahead_mm`.
        check_leaks_from_ml: above this foreground volume, leaks are detected during the search as well as after it.
        max_air_hu: if air in the trachea measures higher, the HU are scaled so that it has this value. Otherwise the
            network would classify that scan's bronchi as lung.
        dense: evaluate every window of the scan.
        pinned: shift the grid by up to a voxel onto a landmark in the trachea, so that padding does not change results.
        body_scale: the patient's size relative to an adult's. None estimates it from each scan.
        sharpener: filters the windows of a smoothly reconstructed scan. None leaves them as they are.
    """

    def __init__(
        self,
        sampler: WindowSampler,
        trachea_finder: TracheaFinder,
        leak_guard: LeakGuard,
        window: Size,
        overlap: Size,
        batch_size: int,
        gpu_batch_size: int,
        precision: str,
        threshold: float,
        look_ahead_mm: float,
        terminal_look_ahead_mm: float,
        check_leaks_from_ml: float,
        max_air_hu: float,
        dense: bool = False,
        pinned: bool = True,
        body_scale: float | None = None,
        sharpener: Sharpener | None = None,
    ) -> None:
        super().__init__()
        check_threshold(threshold)
        if body_scale is not None:
            check_number("inferer::body_scale", body_scale, 0.1, 2)
        if precision not in PRECISIONS:
            raise InputError(f"inferer::precision: must be {' or '.join(PRECISIONS)}, not {precision!r}")
        overlaps = sampler.get_ras_shape(overlap)
        if (overlaps % 2).any() or (overlaps < 0).any() or (2 * overlaps > sampler.get_ras_shape(window)).any():
            raise InputError(f"inferer::overlap: must be even and at most half of the window ({window}), not {overlap}")
        self.sampler, self.trachea_finder, self.leak_guard = sampler, trachea_finder, leak_guard
        self.window, self.overlap, self.threshold = window, overlap, threshold
        self.batch_size, self.gpu_batch_size, self.precision = batch_size, gpu_batch_size, precision
        self.look_ahead_mm, self.terminal_look_ahead_mm = look_ahead_mm, terminal_look_ahead_mm
        self.check_leaks_from_ml, self.max_air_hu = check_leaks_from_ml, max_air_hu
        self.dense, self.pinned, self.body_scale, self.sharpener = dense, pinned, body_scale, sharpener

    def __call__(
        self, inputs: MetaTensor, network: torch.nn.Module, *args: Any, seeds: np.ndarray | None = None, **kwargs: Any
    ) -> MetaTensor:
        """Return the airway probability, without leaks, in a (1, 1, x, y, z) box of the network's grid.

        Args:
            inputs: one (1, 1, x, y, z) scan in Hounsfield units, with RAS axes.
            network: maps the sampler's windows to two-class logits.
            seeds: (k, 3) additional starting points in LPS mm.

        Returns:
            The box, with its affine, and with a `TreeSearch` as `meta["tree_search"]`.

        Raises:
            FieldOfViewError: if a seed is outside the scan.
            TracheaNotFoundError: if no candidate for the trachea, and no seed, leads to an airway tree.
        """
        if inputs.shape[:2] != (1, 1):
            raise InputError(
                f"preprocessing: this inferer needs one channel of HU, not the shape {tuple(inputs.shape)}"
            )
        if (axes := "".join(aff2axcodes(get_affine(inputs)))) != "RAS":
            raise InputError(f"preprocessing: this inferer needs RAS axes, not {axes}; add Orientationd")
        hu, spacing_mm = inputs.as_tensor()[0, 0].cpu(), get_spacing(inputs)
        seed_voxels = np.zeros((0, 3)) if seeds is None else lps_to_voxels(seeds, get_affine(inputs))
        for seed in () if seeds is None else seeds:
            if not Grid(tuple(hu.shape), get_affine(inputs)).contains(seed):
                raise FieldOfViewError(f"--seeds: the point at LPS {seed.tolist()} is outside the scan")
        with self.acquire_predictor(network) as predictor:
            propose_axes = partial(self._propose_axes, hu, spacing_mm, predictor)
            for candidate in self.trachea_finder.find_candidates(
                hu.numpy(), spacing_mm, propose_axes, seed_voxels, self.body_scale
            ):
                if (
                    output := self._segment_from(candidate, hu, get_affine(inputs), predictor, seed_voxels)
                ) is not None:
                    return output
        detail = "the network finds no airway at --seeds" if len(seed_voxels) else SEEDS_HINT
        raise TracheaNotFoundError(f"{NO_TRACHEA_MESSAGE}; {detail}")

    def predict_region(
        self,
        image: MetaTensor,
        network: torch.nn.Module,
        points_mm: np.ndarray,
        select_voxels: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run sliding-window inference on part of a (1, x, y, z) scan, without the trachea search or leak removal.

        It evaluates the windows that contain the (k, 3) offsets `points_mm`, and then repeatedly those that contain
        the voxels that `select_voxels` returns for the result so far.

        Returns (n, 3) indices into the network's grid and their (n,) probabilities.
        """
        anchor = (self.sampler.get_ras_shape(self.window) - self.sampler.get_ras_shape(self.overlap)) // 2
        hu, spacing_mm = image.as_tensor()[0], get_spacing(image)
        with self.acquire_predictor(network) as predictor:
            aggregator = SparsePatchAggregator(
                hu, spacing_mm, predictor, self.sampler, self.window, self.overlap, anchor
            )
            voxels = points_mm / aggregator.voxel_mm
            with open_window_queue(aggregator, self.threshold, "Segmenting") as queue:
                while windows := aggregator.find_pending_windows(voxels, aggregator.margin):
                    queue.evaluate_windows(windows)
                    voxels = select_voxels(*aggregator.blend_predictions())
        return aggregator.blend_predictions()

    def acquire_predictor(self, network: torch.nn.Module) -> AbstractContextManager[Predictor]:
        """Return a context with the cached `Predictor` of `network`, for this inferer's precision and batch sizes."""
        is_reduced = self.precision == "reduced"
        return acquire_predictor(
            network, reduced_precision=is_reduced, cpu_batch_size=self.batch_size, gpu_batch_size=self.gpu_batch_size
        )

    def _propose_axes(
        self, hu: torch.Tensor, spacing_mm: np.ndarray, predictor: Predictor, body_scale: float, probes_mm: np.ndarray
    ) -> list[np.ndarray]:
        """Return the axes of the wide airways that the network predicts at `probes_mm`."""
        spacing_mm = spacing_mm / body_scale
        anchor = (probes_mm[0] / self.sampler.get_grid_spacing_mm(spacing_mm)).astype(int)
        aggregator = SparsePatchAggregator(hu, spacing_mm, predictor, self.sampler, self.window, self.overlap, anchor)
        with open_window_queue(aggregator, self.threshold, "Searching for the trachea") as queue:
            self._create_traversal(queue, probes_mm).follow_wide_airways()
        return extract_axes(aggregator.blend_predictions(self.threshold)[0], aggregator.voxel_mm, probes_mm)

    def _segment_from(
        self,
        candidate: TracheaCandidate,
        hu: torch.Tensor,
        scan_affine: np.ndarray,
        predictor: Predictor,
        seed_voxels: np.ndarray,
    ) -> MetaTensor | None:
        """Return the output of `__call__` for the tree on `candidate`, or None if that is not the trachea."""
        true_spacing_mm = np.linalg.norm(scan_affine[:3, :3], axis=0)
        spacing_mm = true_spacing_mm / candidate.body_scale
        gain = max(self.max_air_hu / measure_air_hu(hu.numpy(), spacing_mm, candidate.axis_mm), 1.0)
        anchor, offset = self._align_lattice(hu.numpy(), spacing_mm, candidate.axis_mm)
        kernels = self.sharpener.design_kernels(hu.numpy(), spacing_mm) if self.sharpener else []
        aggregator = SparsePatchAggregator(
            hu, spacing_mm, predictor, self.sampler, self.window, self.overlap, anchor, gain, offset, kernels
        )
        voxel_mm = aggregator.voxel_mm
        origin_mm = offset * voxel_mm
        trachea_mm, seeds_mm = candidate.axis_mm - origin_mm, seed_voxels * spacing_mm - origin_mm
        upper_limit_mm = self.trachea_finder.get_upper_limit_mm(trachea_mm)

        def filter_foreground() -> FilteredForeground:
            keys = aggregator.blend_keys(self.threshold)[0]
            return remove_leaks(keys, voxel_mm, trachea_mm, upper_limit_mm, self.leak_guard)

        with open_window_queue(aggregator, self.threshold, "Following the tree") as queue:
            if self.dense:
                queue.evaluate_windows(aggregator.list_pending_windows())
            start_mm = np.vstack([trachea_mm, seeds_mm])
            traversal = self._create_traversal(queue, start_mm, upper_limit_mm)
            traversal.follow_tree(filter_foreground, self.check_leaks_from_ml)
        if (foreground := filter_foreground()).sections is None:
            return None
        grid_to_scan = from_matvec(np.diag(voxel_mm / spacing_mm), origin_mm / spacing_mm)
        is_confirmed = self.trachea_finder.is_confirmed(
            candidate, foreground.sections, origin_mm, hu.numpy(), true_spacing_mm
        )
        if not is_confirmed and candidate.source != "seed":
            return None
        trachea = candidate._replace(axis_mm=trachea_mm)
        grid = Grid(tuple(aggregator.grid_shape), scan_affine @ grid_to_scan)
        box, search = foreground.crop_to_map(*aggregator.blend_keys(), grid, trachea, seeds_mm)
        search = replace(search, window_count=len(aggregator.evaluated_windows), is_confirmed=is_confirmed)
        values = torch.from_numpy(box.values)[None, None]
        return MetaTensor(values, affine=torch.from_numpy(box.affine), meta={"tree_search": search})

    def _create_traversal(
        self, queue: WindowQueue, start_mm: np.ndarray, upper_limit_mm: float = np.inf
    ) -> TreeTraversal:
        look_aheads_mm = self.look_ahead_mm, self.terminal_look_ahead_mm
        return TreeTraversal(queue, start_mm, self.threshold, *look_aheads_mm, upper_limit_mm)

    def _align_lattice(
        self, hu: np.ndarray, spacing_mm: np.ndarray, trachea_mm: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lattice's anchor and the grid's offset, in grid voxels. Both are fixed relative to the body."""
        voxel_mm = self.sampler.get_grid_spacing_mm(spacing_mm)
        landmark = find_landmark(hu, spacing_mm, trachea_mm, self.trachea_finder.air_hu)
        landmark = landmark * spacing_mm / voxel_mm * (1, 1, 0)
        # A window that contains the trachea's full width gives it a higher probability than a partial view does.
        center = trachea_mm[len(trachea_mm) // 2 :].mean(0) / voxel_mm
        index = BLOCK_SIZE * np.rint(landmark / BLOCK_SIZE)  # so that the blocks of air are aligned too
        anchor = index + POOLING_STRIDE * np.rint((center - landmark) / POOLING_STRIDE)
        return anchor.astype(int), (landmark - index) * self.pinned
