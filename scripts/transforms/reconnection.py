"""The first post-processing step: from any inferer's output to the voxels of one airway tree."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor

from ..errors import InputError, check_threshold
from ..io.gap_comments import BridgedGap
from ..results.findings import Caution, Findings, UnjoinedComponent
from ..segmentation.body_scale import is_outside_body
from ..segmentation.bridges import Bridge
from ..segmentation.leak_guard import LeakGuard
from ..segmentation.probability import ProbabilityMap
from ..segmentation.reconnection import BranchReconnector, ComponentExtent, find_unreached_lungs
from ..segmentation.trachea import TracheaFinder
from ..segmentation.tree_search import search_tree
from ..utils.affines import get_affine
from ..utils.coordinates import Grid, round_for_output, voxels_to_lps
from .base import CaseTransform

MAX_LISTED_COMPONENTS = 3  # in a caution; the record has all of them
NO_TRACHEA_MESSAGE = (
    "no trachea was found, so the scan is treated as a cropped region: leaks are not removed, "
    "and airways that reach its boundary are kept as separate components."
)
UNCONFIRMED_TRACHEA_MESSAGE = (
    "the airway that --seeds leads to was taken as the trachea, but it does not fork into the lungs as a trachea does: "
    "names and generations may be wrong."
)


@dataclass(frozen=True, eq=False, repr=False)
class SparseSegmentation:
    """The airway tree as indices into the grid of the probability map that accompanies it."""

    grid: Grid
    voxels: np.ndarray  # (n, 3), including the bridges
    bridge_voxels: np.ndarray  # (k, 3)


class ReconnectBranchesd(CaseTransform):
    """Applies `BranchReconnector` to an inferer's output, and adds "probability", "segmentation" and "findings".

    The output is replaced with one channel of airway probability on RAS axes, without leaks.
    `TreeFollowingInferer` has already located the trachea and removed the leaks. For any other inferer, this transform
    does so with `trachea_finder` and `leak_guard`. If there is no trachea, the result gets a `no_trachea` caution.

    Args:
        keys: the key of a `MetaTensor` with one channel of airway probabilities, or with two channels of logits or
            probabilities for background and airway.
        trachea_finder: locates the trachea; defaults to `TracheaFinder()`.
        leak_guard: marks the leaks to remove; defaults to `LeakGuard()`.

    `BranchReconnector` documents the other parameters.
    """

    def __init__(
        self,
        keys: KeysCollection,
        threshold: float,
        tail_bar: float,
        gap_cost: float,
        max_gap_mm: float,
        thin_slice_mm: float,
        min_reported_mm: float,
        min_component_mm: float,
        trachea_finder: TracheaFinder | None = None,
        leak_guard: LeakGuard | None = None,
    ) -> None:
        super().__init__(keys)
        check_threshold(threshold)
        self.trachea_finder, self.leak_guard = trachea_finder or TracheaFinder(), leak_guard or LeakGuard()
        self.reconnector = BranchReconnector(
            threshold=threshold,
            tail_bar=tail_bar,
            gap_cost=gap_cost,
            max_gap_mm=max_gap_mm,
            thin_slice_mm=thin_slice_mm,
            min_reported_mm=min_reported_mm,
            min_component_mm=min_component_mm,
        )

    def compute_entries(self, data: Mapping[Hashable, Any], key: Hashable) -> dict[Hashable, Any]:
        """Return the new entries. Raises `InputError` if the output is not a probability map, or has no airway."""
        scan, threshold = data["scan"], self.reconnector.threshold
        predicted_map = probability = _convert_to_probability(data[key])
        # Testing the first voxel short-circuits the full `min()` for nearly every valid map.
        if predicted_map.values.flat[0] >= 0.5 and predicted_map.values.min() >= 0.5:
            raise InputError("postprocessing: every voxel has a probability of 0.5 or more; remove Activationsd")
        search = data[key].meta.get("tree_search")
        if search is None and (
            search_result := search_tree(predicted_map, scan, threshold, self.trachea_finder, self.leak_guard)
        ):
            probability, search = search_result
        body_scale = search.body_scale if search else 1  # the reconnector's lengths are adult-equivalent
        voxel_mm = probability.spacing_mm / body_scale
        to_scan = probability.compute_index_transform(scan.affine)
        voxels, bridges, unjoined_extents = self.reconnector(
            probability.values,
            lambda voxels: scan.hu[_map_voxels(voxels, to_scan, scan.hu.shape)],
            voxel_mm,
            trachea_mm=search.trachea_mm / body_scale if search else None,
            distance_field=search.distance_field if search else None,
            slice_mm=scan.spacing_mm.max().item() / body_scale,
            seeds_mm=search.seeds_mm / body_scale if search else (),
        )
        if not len(voxels):
            raise InputError(
                f"no airway was found: no component above threshold={threshold} "
                f"is at least {self.reconnector.min_component_mm} mm long"
            )

        gaps = [_describe_bridge(bridge, probability) for bridge in bridges]
        unjoined = [
            _describe_component(extent, probability, body_scale)
            for extent in unjoined_extents  # the hollow shell of a CT table resembles an airway
            if not is_outside_body(
                scan.hu, scan.spacing_mm / body_scale, np.ravel(_map_voxels(extent.voxel[None], to_scan, scan.hu.shape))
            )
        ]
        cautions = [Caution(kind="no_trachea", message=NO_TRACHEA_MESSAGE)] if search is None else []
        if search is not None and not search.is_confirmed:
            cautions.append(Caution(kind="unconfirmed_trachea", message=UNCONFIRMED_TRACHEA_MESSAGE))
        if unjoined:
            cautions.append(Caution(kind="unjoined_airway", message=format_unjoined_message(unjoined)))
        findings = Findings(bridged_gaps=gaps, unjoined_components=unjoined, cautions=cautions)
        if search is not None:
            findings = replace(
                findings,
                windows=search.window_count,
                body_scale=search.body_scale,
                stopped_leaks=search.stopped_leaks,
                missed_lungs=find_unreached_lungs(voxels * voxel_mm, search.trachea_mm / body_scale),
            )
        bridge_voxels = np.concatenate([voxels[:0], *(bridge.voxels for bridge in bridges)])
        segmentation = SparseSegmentation(Grid(probability.values.shape, probability.affine), voxels, bridge_voxels)
        values = torch.from_numpy(probability.values)[None]
        return {
            key: MetaTensor(values, affine=torch.from_numpy(probability.affine)),
            "probability": predicted_map,
            "segmentation": segmentation,
            "findings": findings,
        }


def _convert_to_probability(output: MetaTensor) -> ProbabilityMap:
    channels = output.as_tensor().detach().reshape(-1, *output.shape[-3:]).to("cpu", torch.float32)
    if "tree_search" in output.meta:  # a mostly unallocated box, whose range need not be checked
        return ProbabilityMap(channels[0].numpy(), get_affine(output))
    is_probability = channels.min() >= 0 and channels.max() <= 1
    if len(channels) == 2 and not is_probability:
        values = (channels[1] - channels[0]).sigmoid_()
    elif len(channels) <= 2 and is_probability:
        values = channels[-1]
    else:
        raise InputError(
            "inferer: must give two channels of logits, or one or two channels of probabilities, not "
            f"{len(channels)} with values from {channels.min():.3g} to {channels.max():.3g}; add Activationsd"
        )
    if values.isnan().any():
        raise InputError("inferer: the output contains NaN")
    return ProbabilityMap.from_any_orientation(values.numpy(), get_affine(output))


def _map_voxels(voxels: np.ndarray, transform: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Return the index arrays, for an array of `shape`, that are nearest to the (n, 3) `voxels` after `transform`."""
    positions = transform[:3, :3] @ voxels.T.astype(float) + transform[:3, 3:]
    return tuple(np.rint(row).astype(int).clip(0, size - 1) for row, size in zip(positions, shape, strict=True))


def _describe_component(extent: ComponentExtent, probability: ProbabilityMap, body_scale: float) -> UnjoinedComponent:
    point = round_for_output(voxels_to_lps(extent.voxel, probability.affine))
    return UnjoinedComponent(point=point, length_mm=round(extent.length_mm * body_scale, 1))


def format_unjoined_message(components: list[UnjoinedComponent]) -> str:
    """Return the message of the caution `unjoined_airway`."""
    details = [f"{item['length_mm']:.0f} mm at LPS {item['point']}" for item in components[:MAX_LISTED_COMPONENTS]]
    if len(components) > len(details):
        details.append(f"and {len(components) - len(details)} more in unjoined_components")
    return (
        f"predicted airway is not connected to the tree, and is not in the mask: {', '.join(details)}. "
        "It may be bronchi distal to an occlusion, or other air such as the esophagus."
    )


def _describe_bridge(bridge: Bridge, probability: ProbabilityMap) -> BridgedGap:
    step_lengths_mm = np.linalg.norm(np.diff(bridge.voxels, axis=0) * probability.spacing_mm, axis=1)
    points = round_for_output(voxels_to_lps(bridge.voxels, probability.affine))
    return BridgedGap(length_mm=round(float(step_lengths_mm.sum()), 2), threshold=bridge.threshold, points=points)
