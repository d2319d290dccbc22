"""All exports, on real masks and on a real DICOM series."""

import tarfile

import numpy as np
import pytest
from asymmetric_phantom import build_asymmetric_phantom
from bundle import SHARED_DATA
from export_checks import check_curves, check_dicom_seg_file, check_label_map, check_meshes

from scripts.export.case_data import CaseData
from scripts.export.curves import write_curves
from scripts.export.dicom_seg import write_dicom_seg
from scripts.export.label_maps import write_label_maps
from scripts.export.meshes import write_glb, write_stl
from scripts.io.masks import Mask, read_mask
from scripts.io.scan import read_scan
from scripts.planning.routes import Planner
from scripts.planning.targets.target import Target
from scripts.tree.extraction.tracer import Tracer
from scripts.tree.labeling.namer import Namer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SHARED_DATA.is_dir(), reason=f"the real scans are not in {SHARED_DATA}"),
]
MASK_PATHS = [*sorted(SHARED_DATA.glob("peer/*.nii.gz")), SHARED_DATA / "labels" / "aeropath-1.nii.gz"]


@pytest.mark.parametrize("path", MASK_PATHS, ids=lambda path: path.name)
def test_exports_align_with_real_mask(path, tmp_path):
    mask = read_mask(path)
    tree = Namer()(Tracer()(mask))
    plan = Planner()(tree, [Target("lesion", tuple(tree.branches[-1].points[-1] + 3))])
    case_data = CaseData({}, mask, tree, plan)
    for write_export in (write_label_maps, write_stl, write_glb, write_curves):
        write_export(case_data, tmp_path)
    check_meshes(tmp_path, case_data)
    check_label_map(tmp_path / "generations.nii.gz", mask)
    lobe_labels = set(np.unique(check_label_map(tmp_path / "lobes.nii.gz", mask)[mask.voxels])) - {7}
    assert lobe_labels == {1, 2, 3, 4, 5, 6} - ({1} if "rider" in path.name else set())  # RIDER has no RUL
    assert len(check_curves(tmp_path / "centrelines.mrk.json", mask)) == len(tree.branches)
    assert len(check_curves(tmp_path / "routes.mrk.json", mask)) > 1


def test_dicom_seg_aligns_with_real_series(tmp_path):
    pytest.importorskip("highdicom")
    with tarfile.open(SHARED_DATA / "dicom" / "lungdx-a0001.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    files = [str(path) for path in (tmp_path / "lungdx-a0001").iterdir()]
    scan = read_scan(files)
    bone_mask = Mask(scan.hu > 400, scan.affine)
    write_dicom_seg(CaseData({}, bone_mask, build_asymmetric_phantom().tree, dicom_files=files), tmp_path)
    check_dicom_seg_file(tmp_path / "airway.dcm", files, bone_mask)
