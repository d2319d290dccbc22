"""Reading NRRD and MetaImage scans: geometry, compression and damaged files."""

import gzip
import os
import sys
import zlib

import numpy as np
import pytest
from scan_files import (
    PHANTOM_BYTES,
    assert_is_phantom,
    assert_refused,
    create_marker_phantom,
    truncate_file,
    write_metaimage,
    write_nrrd,
)

from scripts.io.scan import read_scan


def write_compressed_metaimage(path):
    data = zlib.compress(PHANTOM_BYTES)
    return write_metaimage(path, data, CompressedData="True", CompressedDataSize=len(data))


def write_compressed_nrrd(path):
    return write_nrrd(path, gzip.compress(PHANTOM_BYTES), encoding="gzip")


WRITERS = [
    (write_nrrd, "a.nrrd"),
    (write_compressed_nrrd, "é [1].NRRD"),
    (write_metaimage, "a.mha"),
    (write_compressed_metaimage, "é [1].MHA"),
]


@pytest.mark.parametrize(("write_file", "name"), WRITERS)
def test_formats_give_same_scan(tmp_path, write_file, name):
    assert_is_phantom(read_scan(write_file(tmp_path / name)))


def test_float_nrrd_with_singleton_fourth_axis_is_read(tmp_path):
    data = create_marker_phantom().astype("<f4").tobytes(order="F")
    axes = "none (-0.7,0,0) (0,-0.9,0) (0,0,1.5)"
    options = {"dimension": 4, "sizes": "1 28 24 12", "space_directions": axes, "kinds": "list domain domain domain"}
    assert_is_phantom(read_scan(write_nrrd(tmp_path / "a.nrrd", data, type="float", **options)))


def test_permuted_metaimage_with_singleton_fourth_axis_keeps_directions(tmp_path):
    path = write_metaimage(
        tmp_path / "a.mha",
        NDims=4,
        TransformMatrix="0 1 0 0  0 0 -1 0  1 0 0 0  0 0 0 1",
        Offset="-11 -23 -40 0",
        ElementSpacing="0.7 0.9 1.5 1",
        DimSize="28 24 12 1",
    )
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.hu, create_marker_phantom())
    np.testing.assert_allclose(scan.affine[:3], [[0, 0, -1.5, 11], [-0.7, 0, 0, 23], [0, -0.9, 0, -40]])


def test_detached_header_requires_data_file(tmp_path):
    headers = (
        write_metaimage(tmp_path / "a.mhd", b"", "a.raw"),
        write_nrrd(tmp_path / "a.nhdr", b"", data_file="a.raw"),
    )
    for header in headers:
        assert_refused(header, "data file is missing")
    (tmp_path / "a.raw").write_bytes(PHANTOM_BYTES)
    for header in headers:
        assert_is_phantom(read_scan(header))


@pytest.mark.parametrize("keep_bytes", [0, 3000, -20])
@pytest.mark.parametrize(("write_file", "name"), WRITERS)
def test_truncated_file_is_refused_without_printing(tmp_path, capfd, write_file, name, keep_bytes):
    truncate_file(write_file(tmp_path / name), keep_bytes)
    assert_refused(tmp_path / name, "truncated")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("write_file", "name"), WRITERS[1::2])
@pytest.mark.parametrize("offset", [2000, 4000, 6000])
def test_damaged_compressed_data_is_refused(tmp_path, write_file, name, offset):
    data = bytearray(write_file(tmp_path / name).read_bytes())
    data[offset] ^= 1
    (tmp_path / name).write_bytes(data)
    assert_refused(tmp_path / name, "damaged")


@pytest.mark.parametrize(
    ("write_file", "name", "overrides", "cause"),
    [
        (write_nrrd, "a.nrrd", {"space": "3D-right-handed"}, "no orientation"),
        (write_nrrd, "a.nrrd", {"space": None, "space_directions": None, "space_origin": None}, "no orientation"),
        (write_nrrd, "a.nrrd", {"sizes": "9000 9000 9000"}, "too large"),
        (write_metaimage, "a.mha", {"TransformMatrix": None}, "no orientation"),
        (write_metaimage, "a.mha", {"ElementSpacing": "0.7 0.9 0"}, "invalid spacing"),
        (write_metaimage, "a.mha", {"ElementNumberOfChannels": 3}, "several channels"),
        (write_nrrd, "a.nrrd", {"space_units": '"cm" "cm" "cm"'}, "unit is cm"),
        (write_metaimage, "a.mha", {"DistanceUnits": "cm"}, "unit is cm"),
        (write_metaimage, "LISTA.mhd", {"data_file": "LISTA.zraw"}, "starts with LIST"),
        (write_metaimage, "50%.mhd", {"data_file": "50%.raw"}, "contains %"),
    ],
)
def test_unusable_header_is_refused(tmp_path, write_file, name, overrides, cause):
    assert_refused(write_file(tmp_path / name, **overrides), cause)


def test_explicit_millimeter_units_are_accepted(tmp_path):
    assert_is_phantom(read_scan(write_nrrd(tmp_path / "a.nrrd", space_units='"mm" "mm" "mm"')))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require valid UTF-8 file names")
def test_non_utf8_file_name_is_refused(tmp_path):
    assert_refused(write_nrrd(tmp_path / os.fsdecode(b"M\xfcller.nrrd")), "not valid UTF-8")
