"""One inference run on a directory with one phantom in every supported encoding, and every kind of invalid scan."""

import gzip
import io
import shutil
import socket
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from copy import deepcopy
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from bundle import read_result
from pydicom import encaps, uid
from pydicom.fileset import FileSet
from scan_files import (
    ENCODERS,
    build_phantom_slices,
    compress_dataset,
    merge_into_enhanced,
    truncate_file,
    write_dicom,
    write_metaimage,
    write_nifti,
    write_nrrd,
)
from small_chest import (
    AFFINE,
    build_command,
    compute_agreement,
    create_small_chest,
    get_true_lumen,
    run_inference,
    save_scan,
)

PATIENT_IDENTIFIERS = ("secret", "19310704", "20190823")
RAS_TO_LPS = np.diag([-1, -1, 1, 1])
TILT_ROTATION = nib.affines.from_matvec(nib.eulerangles.euler2mat(x=np.arctan(0.5)))
OBLIQUE_ROTATION = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.1, -0.2))
ROTATIONS = {"oblique": OBLIQUE_ROTATION, "tilted": TILT_ROTATION}  # of the phantom in patient coordinates, by case


def reorient_phantom(*orientation):
    """Return the phantom's voxels and affine in a nibabel `orientation`, by default LPS."""
    image = nib.Nifti1Image(create_small_chest(), AFFINE).as_reoriented(orientation or [[0, -1], [1, -1], [2, 1]])
    return np.asarray(image.dataobj), image.affine


def write_chest_nifti(path, hu=None, affine=AFFINE, **options):
    return write_nifti(path, create_small_chest() if hu is None else hu, **{"sform": affine, "qform": affine} | options)


def build_series(hu=None, affine=None, **tags):
    if hu is None:
        hu, affine = reorient_phantom()
    lps_affine = RAS_TO_LPS @ affine
    spacing_mm = np.linalg.norm(lps_affine[:3, :2], axis=0)
    geometry = {
        "ImageOrientationPatient": (lps_affine[:3, :2] / spacing_mm).T.ravel().round(6).tolist(),
        "PixelSpacing": spacing_mm[::-1].round(6).tolist(),
    }
    tags = {"StudyInstanceUID": uid.generate_uid()} | geometry | tags
    return build_phantom_slices(hu, step_mm=lps_affine[:3, 2], origin_mm=lps_affine[:3, 3], **tags)


def build_short_series(slice_count=5, **tags):
    hu, affine = reorient_phantom()
    return build_series(hu[:, :, 40 : 40 + slice_count], affine, **tags)


def write_volumes(root):
    hu = create_small_chest()
    write_chest_nifti(root / "nifti2.nii.gz", image_class=nib.Nifti2Image, sform=None)
    write_chest_nifti(root / "permuted.nii", *reorient_phantom([2, -1], [0, 1], [1, -1]), qform=None)
    write_chest_nifti(root / "oblique.nii", hu, OBLIQUE_ROTATION @ AFFINE)
    write_chest_nifti(root / "site é [1]" / "Scan #2.NII.GZ", hu.astype(np.float32)[..., None] + 0.2)
    # To store float32 values as uint16, nibabel sets `scl_slope` and `scl_inter`.
    scaled_image = nib.Nifti1Image(hu.astype(np.float32), AFFINE, dtype=np.uint16)
    scaled_image.to_filename(root / "1.10.nii")
    padding_shift = nib.affines.from_matvec(np.eye(3), (-5, -7, 0))
    write_chest_nifti(
        root / "0042.nii", np.pad(hu, ((5, 3), (7, 6), (0, 0)), constant_values=-3024), AFFINE @ padding_shift
    )
    write_chest_nifti(
        root / "padded.nii", np.pad(hu, ((5, 3), (7, 6), (0, 0)), constant_values=-2000), AFFINE @ padding_shift
    )
    write_with_itk(root, *reorient_phantom([1, 1], [2, -1], [0, -1]))


def write_with_itk(root, hu, affine):
    import itk

    lps_affine = RAS_TO_LPS @ affine
    spacing_mm = np.linalg.norm(lps_affine[:3, :3], axis=0)
    image = itk.image_from_array(np.ascontiguousarray(hu.T))
    image.SetSpacing(spacing_mm.tolist())
    image.SetOrigin(lps_affine[:3, 3].tolist())
    image.SetDirection(itk.matrix_from_array(lps_affine[:3, :3] / spacing_mm))
    for extension in ("nrrd", "mha", "mhd"):
        itk.imwrite(image, str(root / f"{extension}.{extension}"), compression=extension != "mha")


def write_series(root):
    """Files have shuffled names, no extension and per-slice rescales. `InstanceNumber` is absent unless given."""
    # `SliceThickness` exceeds the 2 mm spacing, so the slices overlap.
    feet_first_slices = build_series(*reorient_phantom([0, 1], [1, -1], [2, -1]), SliceThickness=3)
    write_dicom(root / "feet first", feet_first_slices)
    prone_slices = build_series(*reorient_phantom([0, 1], [1, 1], [2, 1]))
    for number, dataset in zip(np.random.default_rng(2).permutation(len(prone_slices)), prone_slices, strict=True):
        dataset.InstanceNumber = int(number)
    write_dicom(root / "prone", prone_slices)
    write_dicom(root / "enhanced", [merge_into_enhanced(build_series()[::-1])])
    for name, syntax in {
        "jpeg": uid.JPEGLosslessSV1,
        "jpeg-ls": uid.JPEGLSLossless,
        "jpeg2000": uid.JPEG2000Lossless,
    }.items():
        write_dicom(root / name, [compress_dataset(dataset, syntax) for dataset in build_series()])
    rle_slices = build_series()
    for dataset in rle_slices:
        dataset.compress(uid.RLELossless)
    write_dicom(root / "rle", rle_slices)

    # The table moves along z while the image planes are tilted, so the phantom shifts by one row per slice.
    hu, affine = reorient_phantom()
    slice_count = hu.shape[2]
    sheared_hu = np.stack([np.pad(hu[:, :, k], ((0, 0), (k, slice_count - k))) for k in range(slice_count)], 2)
    shear = np.eye(4)
    shear[1, 2] = -1
    write_dicom(root / "tilted", build_series(sheared_hu, TILT_ROTATION @ affine @ shear))

    write_file_set(root / "disc")
    write_dicom(root / "two patients", build_series(StudyInstanceUID="1.2.7"), "a")
    write_dicom(root / "two patients", build_series(StudyInstanceUID="1.2.7", PatientID="secret-other"), "b")


def write_file_set(directory):
    """Write a DICOMDIR file set: a thick and a thin series, a scout, a dose report, an RTSTRUCT and unrelated files."""
    hu, affine = reorient_phantom()
    study_tags = {"StudyInstanceUID": "1.2.8", "StudyID": "1", "StudyTime": "1200", "InstanceNumber": 1}
    scout_slices = build_short_series(1, SeriesNumber=1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **study_tags)
    thick_slices = build_series(hu[:, :, ::2], affine @ np.diag([1, 1, 2, 1]), SeriesNumber=2, **study_tags)
    file_set = FileSet()
    for dataset in scout_slices + thick_slices + build_series(SeriesNumber=3, **study_tags):
        file_set.add(dataset)
    file_set.write(directory)
    thin_directory = sorted(directory.glob("*/*/*"))[-1]
    shutil.copy(next(thin_directory.iterdir()), thin_directory / "duplicate")
    for modality, storage in {"SR": uid.XRayRadiationDoseSRStorage, "RTSTRUCT": uid.RTStructureSetStorage}.items():
        (report,) = build_short_series(1, SOPClassUID=storage, Modality=modality, **study_tags)
        del report.PixelData
        report.save_as(thin_directory / f"{modality}.dcm")
    (thin_directory / "Thumbs.db").write_bytes(bytes(range(256)))
    (directory / "README.TXT").write_text("not DICOM")


VALID_CASES = [
    *("nifti2", "permuted", "oblique", "site é [1]/Scan #2", "1.10", "0042", "padded"),
    *("nrrd", "mha", "mhd", "feet first", "prone"),
    *("enhanced/IM0", "jpeg", "jpeg-ls", "jpeg2000", "rle", "tilted", "disc/PT000000/ST000000"),
    *("two patients", "two patients-2"),
]


def write_invalid_scans(root):
    hu = create_small_chest()
    truncate_file(write_chest_nifti(root / "truncated.nii.gz"), -5000)
    truncate_file(write_nrrd(root / "truncated nrrd.nrrd"), -20)
    truncate_file(write_metaimage(root / "truncated mha.mha"), -20)
    truncate_file(write_dicom(root / "truncated slice", build_short_series())[-1], -100)
    write_dicom(root / "gap", build_short_series(9))[4].unlink()
    write_dicom(root / "mr", build_short_series(Modality="MR", SOPClassUID=uid.MRImageStorage))
    write_dicom(root / "pet", build_short_series(Modality="PT", SOPClassUID=uid.PositronEmissionTomographyImageStorage))
    write_dicom(root / "single", build_short_series(1))
    first_phase = build_short_series()
    second_phase = deepcopy(first_phase)
    for dataset in second_phase:
        dataset.RescaleIntercept += 5
    write_dicom(root / "phases", first_phase + second_phase)
    write_dicom(root / "no geometry", build_short_series(ImageOrientationPatient=None))
    write_chest_nifti(root / "4d.nii", np.stack([hu, hu], 3))
    write_chest_nifti(root / "8-bit.nii", ((hu + 1024) // 8).astype(np.uint8))
    write_chest_nifti(root / "normalized.nii", hu / np.float32(1000))
    write_chest_nifti(root / "offset.nii", hu + 1024)
    write_chest_nifti(root / "nan.nii", np.where(hu == hu[9, 9, 9], np.float32("nan"), hu))
    write_chest_nifti(root / "no forms.nii", affine=None)
    write_chest_nifti(root / "contradictory forms.nii", qform=np.diag([-1, 1, 1, 1]) @ AFFINE)
    write_chest_nifti(root / "microns.nii", affine=np.diag([0.001, 0.001, 0.001, 1]))
    write_chest_nifti(root / "lung bases.nii", hu[:, :, :40])
    write_nrrd(root / "oversized.nrrd", sizes="9000 9000 9000")


INVALID_CASES = {
    "truncated": "truncated",
    "truncated nrrd": "truncated",
    "truncated mha": "truncated",
    "truncated slice": "truncated",
    "gap": "slices are missing",
    "mr": "is MR, not CT",
    "pet": "is PET, not CT",
    "single/IM0": "single slice",
    "phases": "time series",
    "no geometry": "no orientation",
    "4d": "time series",
    "8-bit": "8-bit",
    "normalized": "normalized",
    "offset": "set hu_offset to -1024",
    "nan": "NaN",
    "no forms": "no orientation",
    "contradictory forms": "contradictory orientation",
    "microns": "invalid spacing",
    "lung bases": "no trachea",
    "oversized": "too large",
}


@pytest.fixture(scope="module")
def batch_run(tmp_path_factory):
    """The inputs, outputs, console text and socket calls of one run on all cases."""
    root = tmp_path_factory.mktemp("mixed_batch")
    scans, output_directory, console, socket_calls = root / "scans", root / "out", io.StringIO(), []
    save_scan(scans / "reference.nii")
    for write_cases in (write_volumes, write_series, write_invalid_scans):
        write_cases(scans)
    with redirect_stdout(console), redirect_stderr(console), pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "__init__", lambda *arguments, **options: socket_calls.append(arguments))
        errors, rows = run_inference(scans, output_directory)
    reference_mask = read_result(output_directory / "reference")[0]
    return SimpleNamespace(
        scans=scans,
        output_directory=output_directory,
        errors=errors,
        rows=rows,
        reference_mask=reference_mask,
        console=console.getvalue(),
        socket_calls=socket_calls,
    )


def test_reference_mask_matches_lumen_and_differs_from_its_mirror_images(batch_run):
    assert compute_agreement(batch_run.output_directory / "reference", get_true_lumen(), AFFINE) > 0.8
    for axis in range(3):
        mirrored_mask = np.flip(batch_run.reference_mask, axis)
        assert compute_agreement(batch_run.output_directory / "reference", mirrored_mask, AFFINE) < 0.6


@pytest.mark.parametrize("case", VALID_CASES)
def test_every_encoding_gives_reference_mask_in_patient_coordinates(batch_run, case):
    assert batch_run.rows[case]["status"] == "segmented"
    expected_affine = ROTATIONS.get(case, np.eye(4)) @ AFFINE
    assert compute_agreement(batch_run.output_directory / case, batch_run.reference_mask, expected_affine) >= 0.98


@pytest.mark.parametrize("case", INVALID_CASES)
def test_invalid_scan_gives_one_error_line_and_no_output(batch_run, case):
    (line,) = [line for line in batch_run.errors if line.startswith(f"error: {case}: ")]
    scan_path, _, cause = line.removeprefix(f"error: {case}: ").partition(": ")
    assert scan_path.startswith(str(batch_run.scans / case)) and INVALID_CASES[case] in cause
    assert (batch_run.rows[case]["status"], batch_run.rows[case]["cause"]) == ("refused", f"{scan_path}: {cause}")
    assert not (batch_run.output_directory / case).exists()


def test_summary_lists_every_input_and_console_has_progress_bar_without_traceback(batch_run):
    assert sorted(batch_run.rows) == sorted(["reference", *VALID_CASES, *INVALID_CASES])
    assert all(float(row["seconds"]) >= 0 for row in batch_run.rows.values())
    assert len(batch_run.errors) == len(INVALID_CASES)
    assert "Scans: 100%" in batch_run.console and "Traceback" not in batch_run.console


def test_tilted_series_adds_note_and_mask_geometry_agrees_in_itk_and_nibabel(batch_run):
    import itk

    mask, image, record = read_result(batch_run.output_directory / "tilted")
    assert "tilted by 26.6 degrees" in record["notes"][0] and record["notes"][0] in batch_run.console
    itk_mask = itk.imread(str(batch_run.output_directory / "tilted" / "airway.nii.gz"))
    for voxel in np.argwhere(mask)[::500].tolist():
        lps_mm = itk_mask.TransformIndexToPhysicalPoint(voxel)
        assert np.allclose(lps_mm, nib.affines.apply_affine(RAS_TO_LPS @ image.affine, voxel), atol=0.01)
        assert itk_mask.GetPixel(voxel) == 1


def test_series_selection_adds_note_and_series_option_overrides_it(batch_run, tmp_path):
    note = read_result(batch_run.output_directory / "disc/PT000000/ST000000")[2]["notes"][0]
    assert note.startswith("Selected series 3 (100 axial slices, 2 mm apart); skipped ") and note in batch_run.console
    output_directory = shutil.copytree(batch_run.output_directory / "disc", tmp_path / "out")
    errors, rows = run_inference(batch_run.scans / "disc", output_directory, series=2)
    assert not errors and list(rows) == ["PT000000/ST000000"]
    assert read_result(output_directory / "PT000000/ST000000")[0].shape[2] == 50
    (error,), _ = run_inference(batch_run.scans / "disc", output_directory, series=9)
    assert "the study has no series 9, only series 1" in error


def test_thick_slices_caution_uses_thickness_of_overlapping_slices(batch_run):
    assert (batch_run.rows["feet first"]["cautions"], batch_run.rows["prone"]["cautions"]) == ("thick_slices", "")


def test_hu_offset_restores_reference_mask(batch_run, tmp_path):
    run_inference(batch_run.scans / "offset.nii", tmp_path / "out", hu_offset=-1024)
    assert compute_agreement(tmp_path / "out" / "offset", batch_run.reference_mask, AFFINE) == 1


def test_outputs_contain_no_patient_identifiers(batch_run):
    files = [file for file in batch_run.output_directory.rglob("*") if file.is_file()]
    contents = [gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes() for file in files]
    all_output = b"".join([*contents, f"{files}{batch_run.console}{batch_run.errors}".encode()]).lower()
    assert len(files) > 2 * len(VALID_CASES)
    assert not [identifier for identifier in PATIENT_IDENTIFIERS if identifier.encode() in all_output]


def test_itk_and_gdcm_print_no_patient_identifiers(batch_run, tmp_path):
    shutil.copytree(batch_run.scans / "jpeg", tmp_path / "scans" / "jpeg")
    for number, syntax in enumerate(ENCODERS):
        slices = [compress_dataset(dataset, syntax) for dataset in build_short_series()]
        slices[2].PixelData = encaps.encapsulate([slices[2].PixelData[20:900] + b"\xff\xd9"])
        write_dicom(tmp_path / "scans" / f"corrupt{number}", slices)
    truncate_file(write_nrrd(tmp_path / "scans" / "truncated.nrrd", content="Secret^Name"), -20)
    process = subprocess.run(**build_command(tmp_path / "scans", tmp_path / "out"), capture_output=True, check=False)
    assert "1 of 5 scans segmented" in process.stdout and "Traceback" not in process.stderr
    console = (process.stdout + process.stderr).lower()
    assert not [identifier for identifier in PATIENT_IDENTIFIERS if identifier in console]


def test_inference_opens_no_socket(batch_run):
    assert batch_run.socket_calls == []
