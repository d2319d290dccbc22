"""Inference with the shipped weights on real scans: DICOM input, cautions, padding and gantry tilt."""

import tarfile

import nibabel as nib
import numpy as np
import pydicom
import pytest
from bundle import SHARED_DATA, build_component, read_result, read_summary, run_bundle
from monai.data import MetaTensor
from scan_files import write_nifti
from scipy import ndimage
from small_chest import compute_agreement

from scripts.io.masks import Mask
from scripts.io.oriented_scan import orient_scan
from scripts.io.scan import Scan
from scripts.results.findings import Findings
from scripts.transforms.base import convert_mask_to_tensor

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SHARED_DATA.is_dir(), reason=f"the real scans are not in {SHARED_DATA}"),
]
THIN_SLICE_CASES = ["lidc-0002", "lidc-0004", "lungx-ct004", "nsclcrg-r01-001", "rider-1225316081"]
THICK_SLICE_CASES = ["lidc-0001", "qin-0003"]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """The masks of the thin-slice and thick-slice cases."""
    scans, output_directory = tmp_path_factory.mktemp("scans"), tmp_path_factory.mktemp("real")
    for case in THIN_SLICE_CASES + THICK_SLICE_CASES:
        (scans / f"{case}.nii.gz").symlink_to(SHARED_DATA / "ct" / f"{case}.nii.gz")
    run_bundle("inference", dataset_dir=scans, output_dir=output_directory, outputs="mask")
    return output_directory


def test_real_dicom_matches_its_nifti_conversion_and_leaks_no_patient_data(tmp_path, capsys):
    import itk

    scans, output_directory = tmp_path / "scans", tmp_path / "out"
    with tarfile.open(SHARED_DATA / "dicom" / "lungdx-a0001.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    scans.mkdir()
    series = (tmp_path / "lungdx-a0001").rename(scans / "series")
    itk.imwrite(itk.imread(str(series), itk.SS), str(scans / "converted.nii"))
    run_bundle("inference", dataset_dir=scans, output_dir=output_directory, outputs="mask")
    mask, image, _ = read_result(output_directory / "converted")
    assert compute_agreement(output_directory / "series", mask, image.affine) > 0.999
    assert "thick_slices" in read_summary(output_directory)["series"]["cautions"]

    header = pydicom.dcmread(next(series.glob("*.dcm")))
    output_text = "".join(
        [
            *capsys.readouterr(),
            (output_directory / "series/airway.json").read_text(),
            (output_directory / "summary.csv").read_text(),
        ]
    )
    assert not [tag for tag in ("PatientName", "PatientID", "StudyDate") if str(header[tag].value) in output_text]


def test_complete_trees_get_no_false_caution(output_directory):
    caution_kinds = {
        case: set(row["cautions"].split("; ")) - {"", "leak_stopped"}
        for case, row in read_summary(output_directory).items()
    }
    assert {case: caution_kinds.pop(case) for case in THIN_SLICE_CASES} == {case: set() for case in THIN_SLICE_CASES}
    assert {case: case_kinds - {"short_tree"} for case, case_kinds in caution_kinds.items()} == {
        "lidc-0001": {"thick_slices"},
        "qin-0003": {"thick_slices"},
    }


@pytest.mark.parametrize("case", THIN_SLICE_CASES)
def test_missing_lower_lobe_and_cropped_lung_bases_add_cautions(output_directory, case):
    scan = nib.as_closest_canonical(nib.load(SHARED_DATA / "ct" / f"{case}.nii.gz"))
    hu = np.asarray(scan.dataobj)
    mask = np.asarray(nib.as_closest_canonical(read_result(output_directory / case)[1]).dataobj)
    x, _, z = np.argwhere(mask).T
    mask_without_lobe = mask.copy()
    mask_without_lobe[: x[z.argmax()], :, : int(np.percentile(z, 35))] = 0
    first_slice = int(np.percentile(z, 5))
    assert "missing_lobe" in compute_caution_kinds(hu, mask_without_lobe, scan.affine)
    assert "lung_cut_off" in compute_caution_kinds(hu[:, :, first_slice:], mask[:, :, first_slice:], scan.affine)


def compute_caution_kinds(hu, mask, affine):
    scan, pred = orient_scan(Scan(hu.copy(), affine)), convert_mask_to_tensor(Mask(mask > 0, affine))
    image = MetaTensor(scan.hu[None], affine=scan.affine)
    data = build_component("cautions")({"scan": scan, "image": image, "pred": pred, "findings": Findings()})
    return [caution["kind"] for caution in data["findings"].cautions]


def test_padding_and_gantry_tilt_preserve_real_mask(output_directory, tmp_path):
    scan = nib.as_closest_canonical(nib.load(SHARED_DATA / "ct" / "nsclcrg-r01-001.nii.gz"))
    hu, rows_per_slice, shear = np.asarray(scan.dataobj).astype(np.int16), 0.3, np.eye(4)
    padded_hu = np.pad(hu, ((7, 3), (101, 4), (0, 0)), constant_values=-2000)
    affine = scan.affine @ nib.affines.from_matvec(np.eye(3), (-7, -101, 0))
    planes = [
        ndimage.shift(plane.clip(-1024), (0, -rows_per_slice * k), cval=-1024)
        for k, plane in enumerate(np.moveaxis(padded_hu, 2, 0))
    ]
    shear[1, 2] = rows_per_slice
    write_nifti(tmp_path / "scans" / "padded.nii", padded_hu, sform=affine, qform=None)
    write_nifti(tmp_path / "scans" / "tilted.nii", np.stack(planes, 2), sform=affine @ shear, qform=None)
    run_bundle("inference", dataset_dir=tmp_path / "scans", output_dir=tmp_path / "out", outputs="mask")
    mask, image, _ = read_result(output_directory / "nsclcrg-r01-001")
    agreements = [compute_agreement(tmp_path / "out" / case, mask, image.affine) for case in ("padded", "tilted")]
    assert min(agreements) >= 0.98
