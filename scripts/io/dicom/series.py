"""A series of a DICOM study, and the criteria by which it is ranked."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .acquisitions import Slice, Stack, split_acquisitions
from .header import Header, read_header

AXIAL = 2  # index of the craniocaudal axis, which is the normal of an axial plane
MIN_SLICES = 10
MAX_ROUTINE_SLICE_MM = 5.5  # a series of thicker or sparser slices shows little more than the main bronchi
CHEST_LENGTH_MM, CHEST_WIDTH_MM = 150.0, 250.0  # the minimum field of view of a chest scan
CHEST_BODY_PARTS = ("CHEST", "THORAX", "LUNG", "BODY")
OTHER_BODY_PARTS = ("HEAD", "BRAIN", "SKULL", "NECK", "SPINE", "HEART", "ABDOMEN", "PELVIS", "EXTREMITY", "LEG", "ARM")
PROJECTION_IMAGE_TYPES = ("MIP", "MINIP", "MIN IP", "MAXIMUM", "MINIMUM")


def get_image_plane(header: Header) -> int | None:
    """Return 0 for a sagittal, 1 for a coronal and 2 for an axial image.

    Returns None for a localizer or a screen capture, which may have the same series UID as the slices.
    """
    if not header.frames or "LOCALIZER" in header.image_type:
        return None
    return int(np.abs(header.frames[0].normal).argmax())


@dataclass(eq=False)
class Series:
    """The images with one series UID and one image plane. Only one header is stored, to limit memory use."""

    header: Header
    file_names: dict[Path, list[str]] = field(default_factory=dict)  # by directory
    slices: list[Slice] = field(default_factory=list)
    slice_files: list[tuple[Path, str]] = field(default_factory=list)  # the directory and name for each of `slices`
    directory_by_location: dict[float, Path] = field(default_factory=dict)  # by slice location along the normal, in mm
    inferior_mm: float = math.inf
    superior_mm: float = -math.inf
    damaged_files: list[Path] = field(default_factory=list)  # unusable files that may belong to this series
    acquisition_name: str = ""  # set if this is one of several stacks with the same series UID
    is_expiratory: bool = False
    notes: list[str] = field(default_factory=list)  # messages for the user that apply if the series is selected

    def __post_init__(self) -> None:
        self.is_expiratory = self.header.is_expiratory

    def add_image(self, header: Header) -> None:
        """Record the file and the slices of `header`."""
        slices = [Slice.from_frame(frame, header.size) for frame in header.frames]
        self.add_file(header.path.parent, header.path.name, slices)

    def add_file(self, directory: Path, name: str, slices: list[Slice]) -> None:
        """Record the file `name` in `directory`, and its `slices`."""
        self.file_names.setdefault(directory, []).append(name)
        for item in slices:
            self.slices.append(item)
            self.slice_files.append((directory, name))
            self.directory_by_location.setdefault(item.location_mm, directory)
            self.inferior_mm, self.superior_mm = min(self.inferior_mm, item.z_mm), max(self.superior_mm, item.z_mm)

    def split_acquisitions(self) -> list["Series"]:
        """Return one series per pass through the body. `read_dicom` splits multi-frame files, frame by frame."""
        if not self.is_ct_volume:
            return [self]
        stacks, file_count = split_acquisitions(self.slices), len(set(self.slice_files))
        if file_count < len(self.slices):
            stack_files = [{self.slice_files[index] for index in stack.indices} for stack in stacks]
            if len(stacks) == 1 or sum(map(len, stack_files)) > file_count:
                return [self]
        return [self._extract_stack(stack, is_named=len(stacks) > 1) for stack in stacks]

    def _extract_stack(self, stack: Stack, *, is_named: bool) -> "Series":
        slices_by_file: dict[tuple[Path, str], list[Slice]] = {}
        for index in sorted(stack.indices):
            slices_by_file.setdefault(self.slice_files[index], []).append(self.slices[index])
        header = read_header(Path(*next(iter(slices_by_file)))) if is_named else None
        series = Series(header or self.header, damaged_files=self.damaged_files, notes=stack.describe_join())
        series.acquisition_name = stack.name if is_named else ""
        for (directory, name), slices in slices_by_file.items():
            series.add_file(directory, name, slices)
        return series

    @property
    def sorted_paths(self) -> list[Path]:
        """The file of each slice, by location."""
        order = np.argsort([item.location_mm for item in self.slices])
        return [Path(*self.slice_files[index]) for index in order]

    @property
    def paths(self) -> list[Path]:
        """The intact files."""
        return [directory / name for directory, names in self.file_names.items() for name in names]

    @property
    def intact_slice_count(self) -> int:
        """The number of distinct slice locations."""
        return len(self.directory_by_location)

    @property
    def slice_count(self) -> int:
        """The number of intact slices and damaged files."""
        return self.intact_slice_count + len(self.damaged_files)

    @property
    def is_ct_volume(self) -> bool:
        """Whether the series has at least two CT slices."""
        return self.header.modality == "CT" and get_image_plane(self.header) is not None and self.intact_slice_count > 1

    @property
    def is_usable(self) -> bool:
        """Whether the series is worth segmenting if the better ones do not show the trachea."""
        return self.is_ct_volume and self.header.is_hu and self.slice_count >= MIN_SLICES and not self.is_projection

    @property
    def is_projection(self) -> bool:
        """Whether the images are intensity projections."""
        return any(term in self.header.image_type for term in PROJECTION_IMAGE_TYPES)

    @property
    def is_derived(self) -> bool:
        """Whether the images were computed from other images, as a reformat or a virtual non-contrast image is."""
        return "DERIVED" in self.header.image_type

    @property
    def resolution_mm(self) -> float:
        """The slice spacing or the slice thickness, whichever is larger."""
        return max(self.slice_spacing_mm, self.header.frames[0].thickness_mm)

    @property
    def slice_spacing_mm(self) -> float:
        """The median distance between adjacent slices."""
        return round(float(np.median(np.diff(sorted(self.directory_by_location)))), 2)

    @property
    def length_mm(self) -> float:
        """The extent along the slice normal, or 0 if the series is not a CT volume."""
        return self.slice_count * self.slice_spacing_mm if self.is_ct_volume else 0

    def has_body_part(self, body_parts: tuple[str, ...]) -> bool:
        """Return whether `BodyPartExamined` contains one of `body_parts`."""
        return any(body_part in self.header.body_part for body_part in body_parts)

    def contains_chest(self, study: list["Series"]) -> bool:
        """Return whether the series is likely to show the chest.

        `BodyPartExamined` is often absent or describes the whole study, so the position relative to the other series
        of `study` is used too.
        """
        torso_series = [series for series in study if series.length_mm >= 4 * CHEST_LENGTH_MM]
        if self.has_body_part(CHEST_BODY_PARTS) or any(series is self for series in torso_series):
            return True
        if self.has_body_part(OTHER_BODY_PARTS):
            body_part = self.header.body_part
            return any(self.overlaps_chest(series) for series in torso_series if series.header.body_part == body_part)
        chest_series = [
            series
            for series in study
            if series.has_body_part(CHEST_BODY_PARTS) and series.superior_mm - series.inferior_mm >= CHEST_LENGTH_MM
        ]
        return not chest_series or any(map(self.overlaps_chest, chest_series))

    def overlaps_chest(self, other: "Series") -> bool:
        """Return whether the series covers `CHEST_LENGTH_MM` of `other` (of the upper half, if `other` is long)."""
        midpoint_mm = (other.superior_mm + other.inferior_mm) / 2
        chest_base_mm = max(other.inferior_mm, min(other.superior_mm - 2 * CHEST_LENGTH_MM, midpoint_mm))
        return min(self.superior_mm, other.superior_mm) - max(self.inferior_mm, chest_base_mm) >= CHEST_LENGTH_MM

    def score_content(self, study: list["Series"]) -> tuple[float, ...]:
        """Return a lexicographic sort key for what the series shows; greater is better."""
        header = self.header
        if not self.is_ct_volume:
            return (False, self.intact_slice_count)
        return (
            True,
            header.is_hu,
            self.slice_count >= MIN_SLICES,
            not self.is_projection,
            self.contains_chest(study),
            get_image_plane(header) == AXIAL,
            self.length_mm >= CHEST_LENGTH_MM,
            max(header.frames[0].spacing_mm * header.size) > CHEST_WIDTH_MM,
            self.resolution_mm <= MAX_ROUTINE_SLICE_MM,
        )

    def score_quality(self) -> tuple[float, ...]:
        """Return the sort key that breaks ties in `score_content`."""
        if not self.is_ct_volume:
            return ()
        return (
            not self.is_expiratory,
            not self.is_derived,
            -self.resolution_mm,
            -self.slice_spacing_mm,
            self.slice_count,
        )

    def could_outrank_if_intact(self, other: "Series") -> bool:
        """Return whether the series is too damaged to score, but has enough files to be thinner than `other`."""
        may_be_axial_ct = (
            self.header.modality in ("CT", "") and self.header.is_hu and get_image_plane(self.header) in (AXIAL, None)
        )
        is_mostly_damaged = len(self.damaged_files) >= self.intact_slice_count and self.slice_count >= MIN_SLICES
        return is_mostly_damaged and 2 * self.slice_count > other.slice_count and may_be_axial_ct

    def __str__(self) -> str:
        # `SeriesDescription` is omitted: it is free text and may contain a patient name or a date.
        number = self.header.series_number
        name = "an unnumbered series" if number is None else f"series {number}"
        if self.acquisition_name:
            name = f"{self.acquisition_name} of {name}"
        if self.damaged_files:
            return f"{name} (unusable files: {len(self.damaged_files)})"
        if not self.is_ct_volume:
            return f"{name} (not a CT volume)"
        plane = ("sagittal", "coronal", "axial")[get_image_plane(self.header) or 0]
        traits = {"spectral map": not self.header.is_hu, "derived": self.is_derived, "expiratory": self.is_expiratory}
        traits_text = "".join(f", {trait}" for trait, is_present in traits.items() if is_present)
        return f"{name} ({self.intact_slice_count} {plane} slices, {self.slice_spacing_mm:g} mm apart{traits_text})"
