"""The readers against nibabel and ITK on real scans."""

import tarfile
import tracemalloc
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from scripts.io.scan import read_scan

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="the real scans in ../shared are absent"),
]


@pytest.mark.parametrize("path", sorted(DATA_DIRECTORY.glob("ct/*.nii.gz")), ids=lambda path: path.name)
def test_real_nifti_matches_nibabel_without_extra_copy(path):
    tracemalloc.start()
    scan = read_scan(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    image = nib.load(path)
    assert peak_bytes < 1.3 * scan.hu.nbytes and scan.notes == []
    np.testing.assert_array_equal(scan.affine, image.affine)
    np.testing.assert_array_equal(scan.hu[:, :, 60], image.dataobj[:, :, 60])


def test_real_dicom_matches_itk(tmp_path):
    import itk

    with tarfile.open(DATA_DIRECTORY / "dicom" / "lungdx-a0001.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    scan = read_scan(tmp_path)
    image = itk.imread(str(tmp_path / "lungdx-a0001"), itk.SS)
    itk.imwrite(image, str(tmp_path / "converted.nii"))
    converted_image = nib.load(tmp_path / "converted.nii")
    np.testing.assert_allclose(scan.affine, converted_image.affine, atol=1e-4)
    np.testing.assert_array_equal(scan.hu, np.clip(converted_image.dataobj, -1024, 3071))
