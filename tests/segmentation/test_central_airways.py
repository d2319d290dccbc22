"""The trachea search, the body scale, air following and seeds, on the small chest and on real scans."""

import json
from itertools import chain

import nibabel as nib
import numpy as np
import pytest
from bundle import SHARED_DATA, count_components, read_result
from small_chest import AFFINE, create_small_chest, get_fast_options, run_inference, save_scan

from benchmarks.chest_phantom import LUMEN_HU, draw_capsule
from scripts import Segmenter
from scripts.cli import main
from scripts.tree.anatomy import SEGMENTS

BLURRED_HU = -760  # air to the eye, but `ThresholdNet` predicts airway only below -800
LEFT_TIP, RIGHT_TIP = (55, 64, 22), (190, 66, 25)  # in the phantom's millimeters
requires_scans = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the real scans in ../shared/data")


def draw_region(start, end, radius_mm):
    """Return a capsule, given in the phantom's millimeters, as a mask on the grid of the small chest."""
    return draw_capsule(start, end, radius_mm)[::2, :, ::2]


def get_index(point_mm):
    return point_mm[0] // 2, point_mm[1], point_mm[2] // 2


def format_seed(point_mm):
    return "RAS:" + ",".join(map(str, AFFINE[:3, 3] + point_mm))


def segment_chest(directory, hu, affine=AFFINE, **options):
    """Return the mask and the record of the inference command."""
    errors, _ = run_inference(save_scan(directory / "chest.nii", hu, affine), directory / "out", **options)
    assert errors == []
    mask, _, record = read_result(directory / "out" / "chest")
    return mask > 0, record


def list_cautions(record):
    return [caution["kind"] for caution in record["cautions"]]


def create_chest_without_trachea():
    return create_small_chest()[:, :, :55]


@pytest.mark.parametrize("scale", [0.35, pytest.param(0.55, marks=pytest.mark.slow)])
def test_child_gets_the_mask_of_an_adult(tmp_path, scale):
    hu = np.pad(create_small_chest(), [(8, 8), (12, 12), (0, 0)], constant_values=20)
    mask, record = segment_chest(tmp_path, hu, np.diag([scale] * 3 + [1]) @ AFFINE)
    lumen = hu < LUMEN_HU + 50
    assert 0.7 * scale < record["body_scale"] <= scale
    assert (mask & lumen).sum() > 0.85 * max(mask.sum(), lumen.sum())
    assert record["volume_ml"] == pytest.approx(lumen.sum() * 4 * scale**3 / 1000, rel=0.15)
    assert (record["missed_lungs"], record["stopped_leaks"]) == ([], [])


def test_tracheal_tube_with_an_opacified_lung_is_segmented(tmp_path):
    hu = create_small_chest().copy()
    hu[:48] = 20
    hu[draw_region((110, 47, 199), (110, 47, 140), 5.5) & ~draw_region((110, 47, 199), (110, 47, 130), 3.5)] = 200
    mask, record = segment_chest(tmp_path, hu)
    assert mask[get_index((110, 47, 190))] and mask[get_index(RIGHT_TIP)]
    assert (record["body_scale"], record["missed_lungs"]) == (1, ["left"])


@pytest.mark.slow
def test_oblique_flattened_trachea_is_proposed_by_the_network(tmp_path):
    hu = create_small_chest().copy()
    hu[44:66, :, 66:] = 20
    for x in range(96, 125, 2):  # 34 x 6 mm, which is not a round column
        hu[draw_region((x, 60, 199), (x, 45, 130), 3)] = LUMEN_HU
    mask, _ = segment_chest(tmp_path, hu)
    assert mask[get_index((110, 58, 190))] and mask[get_index(LEFT_TIP)] and mask[get_index(RIGHT_TIP)]


def test_lung_beyond_a_blurred_main_bronchus_is_found_without_a_bridge(tmp_path):
    hu = create_small_chest().copy()
    is_blurred = (hu < LUMEN_HU + 50) & draw_region((95, 46, 113), (72, 49, 96), 9)
    hu[is_blurred] = BLURRED_HU
    mask, record = segment_chest(tmp_path, hu)
    assert mask[get_index(LEFT_TIP)]
    assert mask[is_blurred & draw_region((110, 45, 125), (58, 50, 85), 1.5)].all()
    assert record["bridged_gaps"] == []


def test_hole_in_the_trachea_is_filled_but_not_the_esophagus_or_a_pneumothorax(tmp_path):
    hu = create_small_chest().copy()
    is_hole = (hu < LUMEN_HU + 50) & draw_region((110, 45, 167), (110, 45, 167), 11)
    esophagus = draw_region((110, 26, 199), (110, 26, 140), 9)
    pneumothorax = np.zeros(hu.shape, bool)
    pneumothorax[30:44, 20:70, 66:85] = True
    hu[is_hole | esophagus | pneumothorax] = BLURRED_HU
    hu[draw_region((102, 45, 142), (86, 45, 142), 2.5) & (hu > BLURRED_HU)] = BLURRED_HU  # a fistula
    mask, _ = segment_chest(tmp_path, hu)
    assert mask[draw_region((110, 45, 150), (110, 45, 185), 6)].all()
    assert not mask[esophagus].any()
    assert mask[pneumothorax & (create_small_chest() > LUMEN_HU + 50)].mean() < 0.01


def test_refusal_offers_seeds_and_a_seed_gives_a_mask_with_a_caution(tmp_path):
    hu = create_chest_without_trachea()
    (error, *_), _ = run_inference(save_scan(tmp_path / "chest.nii", hu), tmp_path / "out")
    assert "no trachea in view" in error and "--seeds LPS:x,y,z" in error
    mask, record = segment_chest(tmp_path, hu, seeds=format_seed((164, 45, 82)))
    assert mask[get_index(RIGHT_TIP)]
    assert "unconfirmed_trachea" in list_cautions(record)


def test_changed_seeds_do_not_reuse_the_saved_result(tmp_path):
    hu, in_lung, in_trachea = create_small_chest(), format_seed((20, 75, 100)), format_seed((110, 45, 160))
    assert "seed_not_reached" not in list_cautions(segment_chest(tmp_path, hu, seeds=in_trachea)[1])
    _, record = segment_chest(tmp_path, hu, seeds=f"{in_trachea};{in_lung}")
    assert list_cautions(record).count("seed_not_reached") == 1
    assert record["settings"]["seeds"] == [[-13, -14, -252], [77, -44, -312]]


@pytest.mark.slow
def test_seed_joins_the_airway_beyond_an_occlusion(tmp_path):
    hu = create_small_chest().copy()
    hu[draw_region((56, 62, 32), (56, 62, 32), 5)] = 20
    assert not segment_chest(tmp_path, hu)[0][get_index(LEFT_TIP)]
    mask, record = segment_chest(tmp_path, hu, seeds=format_seed(LEFT_TIP))
    assert mask[get_index(LEFT_TIP)]
    assert (count_components(mask), len(record["bridged_gaps"])) == (1, 1)


@pytest.mark.parametrize("seeds", ["LPS:1,2", "1,2,3", "points.csv", True, "LPS:900,0,0"])
def test_invalid_seeds_are_rejected(tmp_path, seeds):
    with pytest.raises(SystemExit, match="--seeds"):
        options = [f"--set={id}={json.dumps(value)}" for id, value in get_fast_options(tmp_path).items()]
        main(
            [
                "segment",
                str(save_scan(tmp_path / "chest.nii")),
                "-o",
                str(tmp_path / "out"),
                f"--seeds={seeds}",
                *options,
            ]
        )


def test_seeds_are_rejected_for_several_scans(tmp_path):
    save_scan(tmp_path / "scans" / "a.nii"), save_scan(tmp_path / "scans" / "b.nii")
    with pytest.raises(SystemExit, match=r"--seeds.*2"):
        options = [f"--set={id}={json.dumps(value)}" for id, value in get_fast_options(tmp_path).items()]
        main(["segment", str(tmp_path / "scans"), "-o", str(tmp_path / "out"), "--seeds", "LPS:1,2,3", *options])


def test_api_takes_seeds_as_an_array(tmp_path):
    (overlay := tmp_path / "fast.json").write_text(json.dumps(get_fast_options(tmp_path)))
    image, seeds = nib.Nifti1Image(create_chest_without_trachea(), AFFINE), AFFINE[:3, 3] + [(164, 45, 82)]
    result = Segmenter(overlays=overlay).segment(image, tree=False, seeds=seeds, coordinates="RAS")
    assert "unconfirmed_trachea" in [caution["kind"] for caution in result.cautions]


@pytest.mark.slow
@requires_scans
def test_real_scan_at_an_infants_size_has_all_names_and_no_caution():
    image = nib.load(SHARED_DATA / "ct" / "lidc-0004.nii.gz")
    result = Segmenter().segment(nib.Nifti1Image(image.dataobj, np.diag([0.35] * 3 + [1]) @ image.affine))
    names = {branch.name for branch in result.tree.branches}
    assert names >= {*SEGMENTS, *chain(*SEGMENTS.values())}
    assert result.cautions == []
