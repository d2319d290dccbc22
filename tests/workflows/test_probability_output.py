"""`--outputs probability` and `Result.probability`."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from bundle import compute_dice, read_result, run_bundle
from phantom import LUNG_HU
from scipy import ndimage, special
from small_chest import AFFINE, create_small_chest, get_fast_options, get_true_lumen, run_inference, save_scan
from workflow_helpers import (
    LEFT_UPPER_MM,
    RIGHT_LOWER_MM,
    convert_to_lps,
    create_fast_segmenter,
    format_target,
    get_column,
    list_file_names,
    read_json,
    run_roadmap,
    save_mask,
)

from scripts.api import roadmap
from scripts.errors import InputError
from scripts.io.tables import read_table

PROBABILITY_FILE, OUTPUTS = "probability.nii.gz", "tree,probability"
ORIENTATIONS = {
    "flipped": [[0, -1], [1, -1], [2, -1]],
    "permuted": [[1, 1], [2, 1], [0, 1]],
    "flipped_and_permuted": [[2, -1], [0, -1], [1, 1]],
}


@pytest.fixture(scope="module")
def saved_case(tmp_path_factory):
    """The directory `out/a`, written for the scan `a.nii` next to `out`."""
    directory = tmp_path_factory.mktemp("probability")
    scan, target = save_scan(directory / "a.nii"), format_target(LEFT_UPPER_MM)
    assert not run_inference(scan, directory / "out", outputs=OUTPUTS, targets=target)[0]
    return directory / "out" / "a"


@pytest.fixture
def copied_case(saved_case, output_dir):
    return shutil.copytree(saved_case.parent, output_dir) / "a"


def read_probability(directory):
    return np.asarray(nib.load(directory / PROBABILITY_FILE).dataobj)


def test_probability_matches_lumen_and_is_zero_far_from_it(saved_case):
    probability, lumen = read_probability(saved_case), get_true_lumen()
    assert probability.dtype == np.float32 and probability.min() == 0 and probability.max() <= 1
    assert probability[ndimage.binary_erosion(lumen, np.ones((3, 3, 3)))].min() > 0.99
    is_far = ndimage.distance_transform_edt(~lumen, sampling=(2, 1, 2)) > 15
    # Interpolation overshoots at the lung's boundary, where ThresholdNet then predicts small probabilities.
    near_lung = ndimage.binary_dilation(create_small_chest() < -100, np.ones((3, 3, 3)), iterations=3)
    assert probability[is_far].max() < 0.2 and probability[is_far & ~near_lung].max() == 0


@pytest.mark.parametrize("threshold", [0.3, 0.7])
def test_thresholded_probability_agrees_with_mask(threshold, scan_dir, output_dir):
    run_inference(save_scan(scan_dir / "a.nii"), output_dir, outputs="probability", threshold=threshold)
    assert compute_dice(read_probability(output_dir / "a") > threshold, read_result(output_dir / "a")[0]) > 0.99


@pytest.mark.parametrize("orientation", ORIENTATIONS.values(), ids=ORIENTATIONS)
def test_file_and_api_use_grid_of_input(orientation, saved_case, scan_dir, output_dir, tmp_path):
    scan = nib.Nifti1Image(create_small_chest(), AFFINE).as_reoriented(orientation)
    path = save_scan(scan_dir / "a.nii", np.asarray(scan.dataobj), scan.affine)
    assert not run_inference(path, output_dir, outputs="probability")[0]
    expected = nib.orientations.apply_orientation(read_probability(saved_case), orientation)
    result = create_fast_segmenter(tmp_path).segment(path, tree=False)
    for image in (nib.load(output_dir / "a" / PROBABILITY_FILE), result.probability):
        assert image.get_data_dtype() == np.float32 and image.shape == scan.shape
        assert np.array_equal(image.affine, scan.affine)
        np.testing.assert_allclose(np.asarray(image.dataobj), expected, atol=1e-5)
    result.save(tmp_path / "saved", ["probability"])
    assert (tmp_path / "saved" / PROBABILITY_FILE).read_bytes() == (output_dir / "a" / PROBABILITY_FILE).read_bytes()


def test_sliding_window_gives_network_output_outside_tree(scan_dir, output_dir, tmp_path):
    options = {
        config_id: value
        for config_id, value in get_fast_options(tmp_path).items()
        if not config_id.startswith("inferer")
    }
    options |= {"dataset_dir": save_scan(scan_dir / "a.nii"), "output_dir": output_dir, "outputs": "probability"}
    run_bundle("inference", "sliding_window", **options)
    # Cubic interpolation rings near the walls.
    in_lung = ndimage.binary_erosion(np.abs(create_small_chest() - LUNG_HU) < 20, iterations=6)
    expected = special.expit(-12 * (LUNG_HU + 800) / 250)  # ThresholdNet's logit on the range -1050 to -550 HU
    assert np.median(read_probability(output_dir / "a")[in_lung]) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("command", ["inference", "roadmap"])
def test_replanning_keeps_probability(command, saved_case, copied_case, output_dir):
    target = format_target(RIGHT_LOWER_MM)
    if command == "roadmap":
        run_roadmap(output_dir, output_dir, targets=target)
    else:
        _, rows = run_inference(saved_case.parents[1] / "a.nii", output_dir, outputs=OUTPUTS, targets=target)
        assert get_column(rows, "kept") == {"a": "yes"}
    assert read_json(copied_case / "routes.json")["targets"][0]["point"] == convert_to_lps(RIGHT_LOWER_MM)
    assert (copied_case / PROBABILITY_FILE).read_bytes() == (saved_case / PROBABILITY_FILE).read_bytes()
    assert PROBABILITY_FILE in read_json(copied_case / "airway.json")["files_sha256"]


def test_tracing_edited_mask_archives_probability_and_reports_it(copied_case, output_dir, capsys):
    mask = read_result(copied_case)[0]
    mask[:, :, :25] = 0
    save_mask(copied_case / "airway.nii.gz", mask)
    run_roadmap(output_dir, output_dir)
    assert PROBABILITY_FILE not in list_file_names(copied_case)
    assert (output_dir / ".replaced" / "a" / f"{PROBABILITY_FILE}.1").exists()
    assert "inference: probability." in capsys.readouterr().out


def test_probability_from_mask_is_rejected(tmp_path, output_dir):
    mask = save_mask(tmp_path / "a.nii")
    with pytest.raises(SystemExit, match=r"outputs: probability .*inference"):
        run_roadmap(mask, output_dir, outputs="probability")
    result = roadmap(mask)
    for call in (lambda: result.probability, lambda: result.save(output_dir / "a", ["probability"])):
        with pytest.raises(InputError, match=r"probability .*inference"):
            call()
    assert not (output_dir / "a").exists()


def test_probability_file_is_not_treated_as_scan_or_mask(copied_case, output_dir, tmp_path):
    save_scan(tmp_path / "b.nii")
    errors, rows = run_inference(tmp_path, tmp_path / "from_scans")
    assert not errors and list(rows) == ["b"]

    run_roadmap(output_dir, tmp_path / "from_masks", outputs="tree")
    assert [row["case"] for row in read_table(tmp_path / "from_masks" / "summary.csv")] == ["a"]

    reference = save_mask(tmp_path / "labels" / "a.nii", read_result(copied_case)[0]).parent
    run_bundle("score", prediction=output_dir, reference=reference, output_dir=tmp_path / "scores")
    row = read_table(tmp_path / "scores" / "scores.csv")[0]
    assert (row["case"], float(row["dsc"])) == ("a", 100)
