"""The preference for original, inspiratory images over thinner ones."""

from pathlib import Path

import numpy as np
import pytest
from scan_files import assert_refused, build_phantom_slices, create_marker_phantom, write_dicom

from scripts.io.cases import find_cases


def select_series(directory, thin_tags, thick_tags, thin_lung_rise_hu=0):
    """Write a series of 2 mm and one of 3 mm with the same length. Returns "thin" or "thick", and the first note."""
    for name, step_mm, tags in (("thin", 2, thin_tags), ("thick", 3, thick_tags)):
        hu = create_marker_phantom(30 // step_mm)
        hu[5:11, 8:16, 2:] += thin_lung_rise_hu * (name == "thin")
        write_dicom(directory / name, build_phantom_slices(hu, **{"step_mm": (0, 0, step_mm)} | tags))
    (case,) = find_cases(directory)
    return Path(case["image"][0]).parent.name, case["notes"][0]


@pytest.mark.parametrize(
    ("thin_tags", "expected_trait"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "MAT_SPECIFIC"], "RescaleType": "HU"}, "spectral map"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_REMOVED"]}, "derived"),
        ({"SeriesDescription": "Thorax Exsp. 1.0 B70f"}, "expiratory"),
        ({"SeriesDescription": "COPD_EXP_B31f", "ProtocolName": "Chest Insp/Exp"}, "expiratory"),
        ({"SeriesDescription": "ChestExpiration"}, "expiratory"),
        ({"ImageComments": "RV"}, "expiratory"),
    ],
)
def test_thicker_series_is_preferred_to_spectral_derived_or_expiratory_series(tmp_path, thin_tags, expected_trait):
    selected_name, note = select_series(tmp_path, thin_tags, {})
    assert selected_name == "thick" and note.endswith(f"{expected_trait}).")


@pytest.mark.parametrize(
    ("thin_tags", "thick_tags"),
    [
        ({"SeriesDescription": "Export, low exposure, respiratory clinic", "ProtocolName": "Insp+Exp"}, {}),
        ({"SeriesDescription": "Expiration"}, {"step_mm": (0, 0, 10)}),
    ],
    ids=["not expiratory", "the alternative is too sparse"],
)
def test_thinner_series_is_kept(tmp_path, thin_tags, thick_tags):
    assert select_series(tmp_path, thin_tags, thick_tags)[0] == "thin"


@pytest.mark.parametrize(("rise_hu", "expected"), [(np.int16(130), "thick"), (np.int16(30), "thin")])
def test_unlabeled_expiration_is_recognized_by_lung_density(tmp_path, rise_hu, expected):
    assert select_series(tmp_path, {}, {}, rise_hu)[0] == expected


def test_lung_density_decides_if_protocol_name_marks_every_series_as_expiratory(tmp_path):
    tags = {"ProtocolName": "HRCT with expiration"}
    selected_name, note = select_series(tmp_path, tags, tags, np.int16(130))
    assert selected_name == "thick" and note.count("expiratory") == 1


def test_material_map_alone_is_refused(tmp_path):
    write_dicom(tmp_path, build_phantom_slices(ImageType=["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]))
    assert_refused(tmp_path, "spectral map")
