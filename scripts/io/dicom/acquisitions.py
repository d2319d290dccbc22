"""Split the slices of one series into stacks, each of which is a single pass through the body.

A series may hold several passes, such as two breath-holds. A single pass may also have many acquisition numbers: a
step-and-shoot scan has one per table position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from .header import Frame

POSITION_TOLERANCE_MM = 0.01  # frames closer than this are the same slice
MAX_STEP_RATIO = 1.5  # a step above this multiple of the slice thickness is a gap
MIN_PAUSE_SECONDS = 3  # a longer pause in `AcquisitionTime` starts a new acquisition, even under the same number
MAX_OVERLAP_FRACTION = 0.5  # of either range's slices; a range that overlaps more is a repeat, not a continuation
WHOLE_SCAN_MM = 250  # a stack of this length is a scan of its own
REGION_GAP_MM = 50  # between the scans of two body regions


class Slice(NamedTuple):
    """The attributes of a frame that assign it to a stack. It is far smaller than the frame's header."""

    location_mm: float  # along the slice normal; increases toward the head in an axial series
    z_mm: float
    thickness_mm: float
    field_of_view_mm: int
    acquisition_number: int | None
    time_seconds: float

    @classmethod
    def from_frame(cls, frame: Frame, size: tuple[int, int]) -> "Slice":
        """Summarize `frame`, whose `size` is its number of columns and rows."""
        normal = frame.normal
        location_mm = round(float(frame.position_mm @ normal * np.sign(normal[np.abs(normal).argmax()])), 2)
        field_of_view_mm = round(float(frame.spacing_mm @ size))
        z_mm, number = float(frame.position_mm[2]), frame.acquisition_number
        return cls(location_mm, z_mm, frame.thickness_mm, field_of_view_mm, number, frame.time_seconds)


@dataclass(eq=False)
class Stack:
    """One acquisition, or several that cover consecutive ranges."""

    indices: np.ndarray  # into the slices of the series
    locations_mm: np.ndarray  # one per index
    step_mm: float  # the largest expected distance to an adjacent slice
    thickness_mm: float  # of the thickest slice
    field_of_view_mm: int
    numbers: set[int]  # the values of `AcquisitionNumber`
    trimmed_count: int = 0  # the slices that were dropped where two ranges overlap

    @property
    def name(self) -> str:
        """The acquisition numbers as text, such as "acquisitions 1 to 3"."""
        if len(self.numbers) > 1:
            return f"acquisitions {min(self.numbers)} to {max(self.numbers)}"
        return f"acquisition {min(self.numbers)}" if self.numbers else "an unnumbered acquisition"

    def describe_join(self) -> list[str]:
        """Return a note for the user if the stack was joined from several acquisitions."""
        if len(self.numbers) < 2 and not self.trimmed_count:
            return []
        trimmed_text = f" Overlapping slices were ignored: {self.trimmed_count}." if self.trimmed_count else ""
        return [f"Joined the consecutive ranges of {self.name}.{trimmed_text}"]

    def contains_locations(self, locations_mm: np.ndarray) -> np.ndarray:
        """Return whether each of `locations_mm` is within the stack's range, and not in a gap between its slices."""
        sorted_mm = np.sort(self.locations_mm)
        is_gap = np.diff(sorted_mm) > MAX_STEP_RATIO * max(self.step_mm, self.thickness_mm)
        lows_mm = sorted_mm[np.r_[True, is_gap], None] - POSITION_TOLERANCE_MM
        highs_mm = sorted_mm[np.r_[is_gap, True], None] + POSITION_TOLERANCE_MM
        return ((locations_mm >= lows_mm) & (locations_mm <= highs_mm)).any(0)


def split_acquisitions(slices: Sequence[Slice]) -> list[Stack]:
    """Return the stacks of a series' non-empty `slices`, in the order of acquisition.

    Ranges with a gap between them are joined too, unless they are separate scans, so that a series with missing slices
    is refused instead of being read in part.
    """
    stacks = _group_acquisitions(slices)
    for can_join in (_is_adjacent, _is_same_scan):
        while len(joined_stacks := _join_stacks(stacks, can_join)) < len(stacks):
            stacks = joined_stacks
    return stacks


def _group_acquisitions(slices: Sequence[Slice]) -> list[Stack]:
    """Return one stack per acquisition number and uninterrupted period, sorted by time and then by number."""
    locations_mm = np.array([item.location_mm for item in slices])
    series_step_mm = _compute_median_step_mm(locations_mm)
    order = sorted(
        range(len(slices)), key=lambda index: (slices[index].acquisition_number or 0, slices[index].time_seconds)
    )
    stacks = []
    for number, group in groupby(order, lambda index: slices[index].acquisition_number):
        group_indices = np.array(list(group))
        is_pause = np.diff([slices[index].time_seconds for index in group_indices]) > MIN_PAUSE_SECONDS
        for indices in np.split(group_indices, np.flatnonzero(is_pause) + 1):
            first_slice, numbers = slices[indices[0]], set() if number is None else {number}
            step_mm = _compute_median_step_mm(locations_mm[indices]) or max(first_slice.thickness_mm, series_step_mm)
            thickness_mm, field_mm = max(slices[index].thickness_mm for index in indices), first_slice.field_of_view_mm
            stacks.append(Stack(indices, locations_mm[indices], step_mm, thickness_mm, field_mm, numbers))
    return sorted(stacks, key=lambda stack: slices[stack.indices[0]].time_seconds)  # numbers may restart in each pass


def _compute_median_step_mm(locations_mm: np.ndarray) -> float:
    steps_mm = np.diff(np.unique(locations_mm))
    return float(np.median(steps_mm)) if len(steps_mm) else 0.0


def _join_stacks(stacks: list[Stack], can_join: Callable[[Stack, Stack], bool]) -> list[Stack]:
    """Join each stack to the latest of the earlier stacks that it continues."""
    results: list[Stack] = []
    for stack in stacks:
        for index, earlier in reversed(list(enumerate(results))):
            if can_join(earlier, stack):
                results[index] = _concatenate_stacks(earlier, stack)
                break
        else:
            results.append(stack)
    return results


def _compute_gap_mm(first: Stack, second: Stack) -> float:
    """Return the distance between two ranges, which is negative if they overlap."""
    ranges = first.locations_mm, second.locations_mm
    return float(max(locations.min() for locations in ranges) - min(locations.max() for locations in ranges))


def _is_adjacent(first: Stack, second: Stack) -> bool:
    max_gap_mm = MAX_STEP_RATIO * max(first.step_mm, second.step_mm)
    return _compute_gap_mm(first, second) <= max_gap_mm and _is_same_scan(first, second)


def _is_same_scan(first: Stack, second: Stack) -> bool:
    overlap = max(
        first.contains_locations(second.locations_mm).mean(), second.contains_locations(first.locations_mm).mean()
    )
    if overlap > MAX_OVERLAP_FRACTION:
        return False
    if max(np.ptp(first.locations_mm), np.ptp(second.locations_mm)) < WHOLE_SCAN_MM:
        return True
    # Consecutive numbers show that no acquisition is missing from the gap.
    is_next_number = any(number - 1 in first.numbers for number in second.numbers)
    is_other_region = is_next_number and _compute_gap_mm(first, second) > REGION_GAP_MM
    return not is_other_region and first.field_of_view_mm == second.field_of_view_mm


def _concatenate_stacks(first: Stack, second: Stack) -> Stack:
    """Join two ranges. The superior range keeps any overlap, so that an abdominal scan does not replace lung."""
    inferior, superior = sorted((first, second), key=lambda stack: stack.locations_mm.max())
    is_kept = ~superior.contains_locations(inferior.locations_mm)
    return Stack(
        np.r_[inferior.indices[is_kept], superior.indices],
        np.r_[inferior.locations_mm[is_kept], superior.locations_mm],
        max(first.step_mm, second.step_mm),
        max(first.thickness_mm, second.thickness_mm),
        first.field_of_view_mm,
        first.numbers | second.numbers,
        first.trimmed_count + second.trimmed_count + int(np.count_nonzero(~is_kept)),
    )
