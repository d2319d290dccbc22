"""Completion of the wide airways along connected air, where the network's probability is low.

Blur, noise and unusual shapes can make the network omit part of a lumen that the CT shows as air. Positions are on the
network's grid, and this module works on blocks of 2 x 2 x 2 of its voxels, which averages out noise.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from ..utils.components import isin_sorted, label_voxel_components
from ..utils.interpolation import interpolate_linear
from ..utils.sparse_voxels import (
    STRIDES,
    coarsen_keys,
    decode_voxels,
    encode_voxels,
    find_voxels,
    rasterize_voxels,
    sort_unique,
)

BLOCK_SIZE = 2
BLOCK_OFFSETS = np.array(list(product(range(BLOCK_SIZE), repeat=3)))
FACE_OFFSETS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
MIN_FOREGROUND_COUNT = 7  # a block of air with fewer foreground voxels is incomplete
MAX_AIR_HU, MAX_BLURRED_AIR_HU = -720, -560
LUMEN_THRESHOLDS_HU = (MAX_BLURRED_AIR_HU, MAX_AIR_HU, -800, -880)
# Blurred air is a thin wall if it is this much denser than the blocks at this distance on both of its sides.
RIDGE_CONTRAST_HU, RIDGE_DISTANCE = 60, 2
BOUNDARY_HU, BOUNDARY_RANGE_HU = -500, 700  # the probability of added voxels falls from 1 to 0 over this range
MIN_OPENING_MM2 = 8  # a smaller area of air on the mask's surface is a terminal branch, or noise
STEP_MM = 20  # one call adds air up to this far from an opening
# A wall exceeds the lumen's threshold by this much, within this many blocks of the lumen.
WALL_CONTRAST_HU, WALL_DISTANCE = 300, 5
MIN_WALL_FRACTION = 0.8  # of a lumen's surface; a pocket of lung next to a hilum has up to 0.76

PointReader = Callable[[np.ndarray], np.ndarray]  # (n, 3) grid positions -> (n,) HU
BoxReader = Callable[[np.ndarray, np.ndarray], np.ndarray]  # corner and shape, in blocks -> HU of each block


def follow_air(
    foreground_keys: np.ndarray,
    source_keys: np.ndarray,
    voxel_mm: np.ndarray,
    threshold: float,
    read_points: PointReader,
    read_blocks: BoxReader,
    *,
    is_continuation: bool,
    map_tasks: Callable,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the air that opens into the wide airways but is not foreground: (m, 3) voxels and (m,) probabilities.

    Air is added up to the highest of `LUMEN_THRESHOLDS_HU` at which soft tissue encloses it, which excludes lung and a
    pneumothorax. Air behind an intact wall, as in the esophagus or a cyst, is never reached.

    Args:
        foreground_keys: the sorted keys of the foreground voxels.
        source_keys: those in the wide airways that are connected to the trachea.
        voxel_mm: the (3,) voxel size.
        threshold: the probability at the boundary of the added air.
        read_points: gives the HU at grid positions.
        read_blocks: gives the low-pass filtered HU of a box of blocks.
        is_continuation: whether an earlier call added air. An opening may then be blurred air too.
        map_tasks: an order-preserving `map`, which may process the openings in parallel.
    """
    keys, voxel_counts = np.unique(coarsen_keys(foreground_keys, BLOCK_SIZE), return_counts=True)
    block_mm, blocks = BLOCK_SIZE * voxel_mm, decode_voxels(keys[voxel_counts >= MIN_FOREGROUND_COUNT])
    step_count, block_x = round(STEP_MM / block_mm.max()), blocks[:, 0].copy()
    margin = step_count + WALL_DISTANCE + 1
    no_air = np.zeros((0, 3), int), np.zeros(0, np.float32)
    source_blocks = decode_voxels(sort_unique(coarsen_keys(source_keys, BLOCK_SIZE)))
    max_hu = MAX_BLURRED_AIR_HU if is_continuation else MAX_AIR_HU

    def fill_opening(opening: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        corner = opening.min(0) - margin
        hu = np.ascontiguousarray(read_blocks(corner, opening.max(0) + margin + 1 - corner))
        rows = slice(*np.searchsorted(block_x, (corner[0], corner[0] + len(hu))))
        is_foreground, is_ridge = rasterize_voxels(blocks[rows] - corner, hu.shape), _find_ridges(hu)
        # Bit i of these volumes is the mask at threshold i, so one dilation serves all thresholds.
        air_bits = np.zeros(hu.shape, np.uint8)
        for index, threshold_hu in enumerate(LUMEN_THRESHOLDS_HU):
            air_bits += (hu < threshold_hu) * np.uint8(1 << index)
        air_bits *= ~(is_foreground | is_ridge)
        lumen_bits = _dilate_within(air_bits * rasterize_voxels(opening - corner, hu.shape), air_bits, step_count)
        for index, threshold_hu in enumerate(LUMEN_THRESHOLDS_HU):
            if not (is_lumen := (lumen_bits & 1 << index) > 0).any():
                break
            if (
                _measure_wall_fraction(is_lumen, is_foreground, hu > threshold_hu + WALL_CONTRAST_HU)
                >= MIN_WALL_FRACTION
            ):
                is_air = (air_bits & 1 << index) > 0
                return _convert_to_voxels(is_lumen, is_ridge | (is_air & ~is_lumen), hu, corner)
        return no_air

    added = map_tasks(fill_opening, _find_openings(blocks, source_blocks, block_mm, read_points, max_hu))
    added_voxels, added_hu = map(np.concatenate, zip(no_air, *added, strict=True))
    rows = np.unique(encode_voxels(added_voxels), return_index=True)[1]
    # The blocks blur a thin wall, so a voxel's own HU decides wherever it is not clearly inside the lumen.
    added_voxels, added_hu = added_voxels[rows], added_hu[rows]
    added_hu = np.where(added_hu < MAX_AIR_HU, added_hu, np.maximum(added_hu, read_points(added_voxels)))
    # A block may straddle a thin wall. The air behind it is not connected to the foreground, and is dropped.
    is_kept = added_hu >= BOUNDARY_HU
    if not is_kept.all():
        air_keys = encode_voxels(added_voxels[~is_kept])
        keys = sort_unique(np.concatenate([foreground_keys, air_keys]))
        components = label_voxel_components(keys)
        source_components = components[np.searchsorted(keys, source_keys)]
        is_kept[~is_kept] = np.isin(components[np.searchsorted(keys, air_keys)], source_components)
    return added_voxels[is_kept], (threshold + (BOUNDARY_HU - added_hu[is_kept]) / BOUNDARY_RANGE_HU).clip(0, 1)


def _find_openings(
    blocks: np.ndarray, source_blocks: np.ndarray, block_mm: np.ndarray, read_points: PointReader, max_hu: float
) -> list[np.ndarray]:
    """Return each large patch below `max_hu` that touches `source_blocks` and is not in `blocks`, as (k, 3) blocks."""

    def is_air(candidates: np.ndarray) -> np.ndarray:
        # The center alone rules out most blocks, at an eighth of the cost.
        is_below = read_points((candidates + 0.5) * BLOCK_SIZE - 0.5) < BOUNDARY_HU
        hu = read_points((candidates[is_below, None] * BLOCK_SIZE + BLOCK_OFFSETS).reshape(-1, 3))
        is_below[is_below] = hu.reshape(-1, len(BLOCK_OFFSETS)).mean(1) < max_hu
        return is_below

    neighbor_keys = encode_voxels(source_blocks) + (FACE_OFFSETS @ STRIDES)[:, None]
    is_outside = ~isin_sorted(neighbor_keys, encode_voxels(blocks))
    rows = np.flatnonzero(is_outside.any(0))
    rows = rows[is_air(source_blocks[rows])]  # any other block on the surface contains a wall
    openings = decode_voxels(sort_unique(neighbor_keys[:, rows][is_outside[:, rows]]))
    openings = openings[is_air(openings)]
    if not len(openings):
        return []
    patches = label_voxel_components(encode_voxels(openings), faces_only=False)
    areas_mm2 = np.bincount(patches) * block_mm.prod() ** (2 / 3)
    return [openings[patches == patch] for patch in np.flatnonzero(areas_mm2 >= MIN_OPENING_MM2)]


def _dilate_within(bits: np.ndarray, allowed_bits: np.ndarray, step_count: int) -> np.ndarray:
    """Dilate each bit plane by the face neighbors, within `allowed_bits`. It must not reach the box's border."""
    flat_bits = bits.ravel()
    for _ in range(step_count):
        source = flat_bits.copy()
        for stride in bits.strides:
            flat_bits[stride:] |= source[:-stride]
            flat_bits[:-stride] |= source[stride:]
        flat_bits &= allowed_bits.ravel()
    return flat_bits.reshape(bits.shape)


def _find_ridges(hu: np.ndarray) -> np.ndarray:
    """Return a mask of the blocks in thin walls, which partial volume can make as dark as a blurred lumen."""
    sides_hu = [np.maximum(np.roll(hu, RIDGE_DISTANCE, axis), np.roll(hu, -RIDGE_DISTANCE, axis)) for axis in range(3)]
    return (hu >= MAX_AIR_HU) & (hu > np.minimum.reduce(sides_hu) + RIDGE_CONTRAST_HU)


def _measure_wall_fraction(is_lumen: np.ndarray, is_foreground: np.ndarray, is_wall: np.ndarray) -> float:
    """Return the fraction of the free faces of the blocks `is_lumen` that have a wall within `WALL_DISTANCE`."""
    steps = FACE_OFFSETS @ (is_lumen.shape[1] * is_lumen.shape[2], is_lumen.shape[2], 1)  # of the flat index
    starts = np.flatnonzero(is_lumen)
    rays = np.hstack(
        [starts[~is_lumen.take(starts + step)] + np.arange(1, WALL_DISTANCE + 1)[:, None] * step for step in steps]
    )
    is_free = ~is_foreground.take(rays).any(0)
    return float(is_wall.take(rays).any(0)[is_free].mean()) if is_free.any() else 1.0


def _convert_to_voxels(
    is_lumen: np.ndarray, is_excluded: np.ndarray, hu: np.ndarray, corner: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels in and next to the blocks `is_lumen`, and their interpolated HU."""
    for axis in range(3):
        is_lumen = is_lumen | np.roll(is_lumen, 1, axis) | np.roll(is_lumen, -1, axis)
    blocks = find_voxels(is_lumen & ~is_excluded)
    voxels = (blocks[:, None] * BLOCK_SIZE + BLOCK_OFFSETS).reshape(-1, 3)
    values = interpolate_linear(hu, (voxels.T + 0.5) / BLOCK_SIZE - 0.5)
    return voxels + corner * BLOCK_SIZE, values
