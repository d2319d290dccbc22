"""A prefetched scan is used only for the file and `hu_offset` that it was read with."""

import pytest
from bundle import read_result
from scan_files import assert_is_phantom, create_marker_phantom, write_nifti
from small_chest import run_inference, save_scan

from scripts.io.prefetch import pop_prefetched_scan, start_prefetch
from scripts.transforms import loading


def test_prefetched_scan_is_returned_once(tmp_path):
    path = write_nifti(tmp_path / "a.nii")
    start_prefetch(str(path), 0)
    assert_is_phantom(pop_prefetched_scan(str(path), 0))
    assert pop_prefetched_scan(str(path), 0) is None


def test_prefetched_scan_is_discarded_if_content_or_offset_differs(tmp_path):
    path, other_path = write_nifti(tmp_path / "a.nii"), write_nifti(tmp_path / "b.nii", create_marker_phantom()[::-1])
    for requested_path, hu_offset in ((other_path, 0), (path, 10)):
        start_prefetch(str(path), 0)
        assert pop_prefetched_scan(str(requested_path), hu_offset) is None
    start_prefetch(str(path), 0)
    other_path.replace(path)
    assert pop_prefetched_scan(str(path), 0) is None


def test_inference_uses_prefetched_scan(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "load_scan", lambda *_: pytest.fail("the scan was read again"))
    start_prefetch(str(path := save_scan(tmp_path / "a.nii")), 0)
    assert not run_inference(path, tmp_path / "out")[0] and read_result(tmp_path / "out" / "a")[0].any()
