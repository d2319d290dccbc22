"""Invalid input and failing cases in a batch."""

import errno
import io
import os
import subprocess
import sys
import weakref
from contextlib import redirect_stdout

import pytest
import torch
from bundle import run_bundle
from scan_files import build_phantom_slices, write_dicom, write_metaimage
from small_chest import build_command, run_inference, save_scan
from workflow_helpers import get_column, list_mask_cases

from scripts.results import writer
from scripts.transforms import CheckQualityd


def test_full_disk_and_exception_fail_one_case_each_until_rerun(scan_dir, output_dir, monkeypatch):
    for name in ("exception", "full_disk", "valid"):
        save_scan(scan_dir / f"{name}.nii")
    check_quality, save_nifti, volume_references = CheckQualityd.__call__, writer.save_nifti, []

    def check_quality_or_raise(self, data):
        assert not any(volume() is not None for volume in volume_references), "an earlier scan is still in memory"
        volume_references.extend([weakref.ref(data["image"]), weakref.ref(data["scan"])])
        return 1 / 0 if data["case"] == "exception" else check_quality(self, data)

    def save_nifti_or_raise(voxels, affine, path, comments):
        save_nifti(voxels, affine, path, comments)
        if "full_disk" in path.parent.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(CheckQualityd, "__call__", check_quality_or_raise)
        patch.setattr(writer, "save_nifti", save_nifti_or_raise)
        errors, rows = run_inference(scan_dir, output_dir)
    assert get_column(rows, "status") == {"exception": "failed", "full_disk": "failed", "valid": "segmented"}
    assert (
        "ZeroDivisionError" in errors[0] and f"{output_dir / 'full_disk'} cannot be written (No space left" in errors[1]
    )
    assert list_mask_cases(output_dir) == ["valid"]
    errors, rows = run_inference(scan_dir, output_dir)
    assert not errors and get_column(rows, "kept") == {"exception": "no", "full_disk": "no", "valid": "yes"}


def test_case_name_outside_console_encoding_is_escaped(scan_dir, output_dir):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as console:
        run_inference(save_scan(scan_dir / "é.nii"), output_dir)
    assert b"[1/1] \\xe9" in console.buffer.getvalue()


@pytest.mark.parametrize("option", ["series", "hu_offset"])
def test_numeric_option_without_value_is_rejected(option, scan_dir, output_dir):
    with pytest.raises(SystemExit, match=f"{option}: must be a number .* not True"):
        run_bundle("inference", dataset_dir=scan_dir, output_dir=output_dir, **{option: True})


def test_refusal_reports_selected_series(scan_dir, output_dir, capsys):
    write_dicom(scan_dir, build_phantom_slices(SeriesNumber=2) + build_phantom_slices(SeriesNumber=3)[:5])
    assert "no trachea" in run_inference(scan_dir, output_dir)[0][0] and "Selected series 2" in capsys.readouterr().out


class DirectoryCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_weights_executes_no_code(scan_dir, output_dir):
    torch.save(
        {"weight": DirectoryCreatingPickle(output_dir.parent / "created_by_pickle")},
        output_dir.parent / "executable_pickle.pt",
    )
    with pytest.raises(SystemExit, match="not a weights file"):
        run_bundle(
            "inference",
            dataset_dir=save_scan(scan_dir / "a.nii"),
            output_dir=output_dir,
            weights=output_dir.parent / "executable_pickle.pt",
        )
    assert not (output_dir.parent / "created_by_pickle").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_oversized_volume_is_refused_from_header_under_memory_limit(scan_dir, output_dir):
    import resource

    scan_dir.mkdir()
    oversized_path = write_metaimage(scan_dir / "huge.mha", b"", DimSize="4096 4096 4096")
    os.truncate(oversized_path, 2 * 4096**3 + 1000)  # sparse
    process = subprocess.run(
        **build_command(oversized_path, output_dir),
        capture_output=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30)),
    )
    assert process.returncode == 1 and "huge.mha: is too large" in process.stderr.splitlines()[-1]
