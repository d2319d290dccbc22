"""Assertions that each export is aligned with the mask. Readers are independent of the libraries that write."""

import json

import numpy as np
import pydicom
from mesh_checks import assert_is_one_closed_manifold, compute_mesh_volume, is_inside_mesh, read_glb, read_stl
from scipy import ndimage
from scipy.spatial import KDTree


def convert_to_lps(voxels, mask):
    """Convert (N, 3) voxel indices of `mask` to LPS mm."""
    return (voxels @ mask.affine[:3, :3].T + mask.affine[:3, 3]) * [-1, -1, 1]


def convert_to_voxels(points, mask):
    """Convert (N, 3) points in LPS mm to fractional voxel indices of `mask`."""
    return (np.multiply(points, [-1, -1, 1]) - mask.affine[:3, 3]) @ np.linalg.inv(mask.affine[:3, :3]).T


def sample_at_points(points, array, mask):
    """Return the nearest-neighbor values of `array`, which is on the grid of `mask`, at LPS points."""
    return ndimage.map_coordinates(array, convert_to_voxels(points, mask).T, order=0, mode="grid-constant")


def assert_points_match_mask(points, mask):
    """Assert that LPS `points` are the centers of the mask's foreground voxels, each exactly once."""
    voxels = convert_to_voxels(points, mask)
    assert np.abs(voxels - np.rint(voxels)).max() < 0.02
    assert np.array_equal(np.unique(np.rint(voxels), axis=0), np.argwhere(mask.voxels))
    assert len(points) == np.count_nonzero(mask.voxels)


def check_label_map(path, mask):
    """Assert that a label map, read with ITK, is uint8 and non-zero exactly on `mask`. Return its voxels."""
    import itk

    image = itk.imread(path)
    labels = itk.array_from_image(image).T
    axes = itk.array_from_matrix(image.GetDirection()) * np.array(image.GetSpacing())
    assert labels.dtype == np.uint8 and np.array_equal(labels > 0, mask.voxels)
    assert_points_match_mask(np.argwhere(labels) @ axes.T + np.array(image.GetOrigin()), mask)
    return labels


def check_surface(vertices, faces, case_data):
    """Assert that a mesh is a closed manifold that matches the mask's volume and encloses every centerline."""
    mask = case_data.mask
    assert_is_one_closed_manifold(vertices, faces)
    assert (
        abs(compute_mesh_volume(vertices, faces) / abs(np.linalg.det(mask.affine)) / np.count_nonzero(mask.voxels) - 1)
        < 0.03
    )
    assert KDTree(np.argwhere(mask.voxels)).query(convert_to_voxels(vertices, mask), p=np.inf)[0].max() < 1.5
    assert is_inside_mesh(vertices, faces, np.concatenate([branch.points for branch in case_data.tree.branches])).all()


def check_meshes(directory, case_data):
    """Apply `check_surface` to the STL and the GLB in `directory`."""
    check_surface(*read_stl(directory / "airway.stl"), case_data)
    _, attributes, faces = read_glb(directory / "airway.glb")
    check_surface(attributes["POSITION"], faces, case_data)


def check_curves(path, mask):
    """Assert that a markups file's curves lie inside `mask`. Return the control points by markup name."""
    document = json.loads(path.read_text(encoding="utf-8"))
    assert document["@schema"].endswith("/markups-schema-v1.0.3.json#")
    points_by_name = {}
    for markup in document["markups"]:
        assert (markup["coordinateSystem"], markup["coordinateUnits"]) == ("LPS", "mm")
        points = points_by_name[markup["name"]] = np.array([point["position"] for point in markup["controlPoints"]])
        if markup["type"] != "Fiducial":
            assert markup["type"] == "Curve" and len(points) > 1 and sample_at_points(points, mask.voxels, mask).all()
    assert len(points_by_name) == len(document["markups"])
    return points_by_name


def check_dicom_seg_file(path, files, mask):
    """Assert that a DICOM-SEG matches `mask` and the geometry of the slices that it references. Return its dataset."""
    seg = pydicom.dcmread(path)
    sources = {image.SOPInstanceUID: image for image in (pydicom.dcmread(file, force=True) for file in files)}
    [shared_groups] = seg.SharedFunctionalGroupsSequence
    axes = np.reshape(shared_groups.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))[::-1]
    pixel_steps = axes * np.array(shared_groups.PixelMeasuresSequence[0].PixelSpacing)[:, None]
    points = []
    for frame, groups in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        position = groups.PlanePositionSequence[0].ImagePositionPatient
        [reference] = groups.DerivationImageSequence[0].SourceImageSequence
        source = position_item = sources[reference.ReferencedSOPInstanceUID]
        if "NumberOfFrames" in source:
            [position_item] = source.PerFrameFunctionalGroupsSequence[
                reference.ReferencedFrameNumber - 1
            ].PlanePositionSequence
        np.testing.assert_allclose(position, position_item.ImagePositionPatient, atol=1e-6)
        assert frame.shape == (source.Rows, source.Columns) and reference.SpatialLocationsPreserved == "YES"
        points.append(np.argwhere(frame) @ pixel_steps + np.array(position))
    assert_points_match_mask(np.concatenate(points), mask)
    assert (seg.StudyInstanceUID, seg.FrameOfReferenceUID) == (source.StudyInstanceUID, source.FrameOfReferenceUID)
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == source.SeriesInstanceUID != seg.SeriesInstanceUID
    return seg
