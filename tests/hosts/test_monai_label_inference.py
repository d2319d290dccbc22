"""`inference.json` as MONAI Label 0.8.5 runs it, emulated so that the server need not be installed."""

import sys

import numpy as np
import pytest
from bundle import compute_dice, read_result
from monai.bundle import ConfigParser
from monai.transforms import Compose
from small_chest import AFFINE, LEFT_BRANCHES, create_small_chest, get_fast_options, run_inference, save_scan

from monai_label.serve import copy_bundle


@pytest.fixture
def parser(served_bundle_dir, tmp_path):
    """The inference config of the served bundle."""
    parser = ConfigParser()
    parser.read_config(served_bundle_dir / "configs" / "inference.json")
    parser.update(get_fast_options(tmp_path) | {"bundle_root": str(served_bundle_dir), "outputs": parser["outputs"]})
    return parser


def read_files(directory):
    """Return the content of each file under `directory` by path, except for bytecode."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def unload_scripts():
    """Remove `scripts` and its submodules from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "scripts"}


def build_stage(parser, *config_ids):
    """Instantiate the last of `config_ids` that exists, from a fresh import of `scripts` that is then unloaded."""
    original_modules = unload_scripts()
    sys.path.insert(0, parser["bundle_root"])
    try:
        stage = [parser.get_parsed_content(config_id) for config_id in config_ids if parser.get(config_id)][-1]
    finally:
        del sys.path[0]
        unload_scripts()
        sys.modules.update(original_modules)
    return stage.transforms if isinstance(stage, Compose) else stage


def run_request(parser, scan_path, threshold=0.5):
    """Return the data dictionary that the server passes to its writer."""
    parser["displayable_configs"].update(threshold=threshold)
    parser.parse()
    data = {"image": str(scan_path), "image_path": str(scan_path), "threshold": threshold}
    for transform in build_stage(parser, "preprocessing", "pre_transforms"):
        data = transform(data)
    data["pred"] = build_stage(parser, "inferer")(data["image"][None], build_stage(parser, "network_def"))[0]
    for transform in build_stage(parser, "postprocessing", "post_transforms"):
        data = transform(data)
    return data


def test_request_returns_same_mask_and_record_as_command_and_writes_no_files(parser, tmp_path):
    hu = create_small_chest(omitted_branches=tuple(LEFT_BRANCHES[1:])).transpose(2, 0, 1)[::-1]
    scan_path = save_scan(tmp_path / "reoriented.nii", hu, AFFINE[:, [2, 0, 1, 3]] @ np.diag([-1, 1, 1, 1]))
    original_files = read_files(tmp_path)
    data = run_request(parser, scan_path)
    assert read_files(tmp_path) == original_files
    assert "tree" not in data

    run_inference(scan_path, tmp_path / "output")
    mask, image, record = read_result(tmp_path / "output" / "reoriented")
    assert np.array_equal(data["pred"][0], mask)
    # The server compares the mask with `spatial_shape` by `np.not_equal`, and saves it with `original_affine`.
    meta = data["image"].meta
    assert not np.any(np.not_equal(mask.shape, meta["spatial_shape"]))
    assert np.allclose(meta["original_affine"], image.affine)
    assert data["result"].items() <= record.items()
    assert data["result"]["cautions"] and "bridged_gaps" in data["result"]


def test_threshold_is_validated_and_applies_to_one_request(parser, tmp_path):
    scan_path = save_scan(tmp_path / "chest.nii")
    default_data, high_threshold_data = run_request(parser, scan_path), run_request(parser, scan_path, 0.99)
    assert high_threshold_data["result"]["volume_ml"] < default_data["result"]["volume_ml"]
    # Each stage reimports `scripts`, so its `InputError` is not the class that this module would import.
    with pytest.raises(Exception, match=r"^threshold: must be a number from 0\.1 to 0\.99, not 0$"):
        run_request(parser, scan_path, 0)
    assert compute_dice(run_request(parser, scan_path)["pred"].numpy(), default_data["pred"].numpy()) == 1


def test_copy_bundle_updates_code_and_shipped_weights_but_keeps_trained_weights(tmp_path):
    def install_version(version):
        source = tmp_path / str(version)
        for relative_path in (f"scripts/{version}.py", "configs/train.json", "models/model.pt"):
            (source / relative_path).parent.mkdir(parents=True)
            (source / relative_path).write_text(str(version))
        copy_bundle(source, tmp_path / "copy")
        return {path.name: content for path, content in read_files(tmp_path / "copy").items()}

    install_version(1)
    assert install_version(2) == dict.fromkeys(["2.py", "train.json", "model.pt", "shipped.pt"], b"2")
    (tmp_path / "copy" / "models" / "model.pt").write_text("trained")
    for version in (3, 4):
        updated_files = dict.fromkeys([f"{version}.py", "train.json", "shipped.pt"], str(version).encode())
        assert install_version(version) == updated_files | {"model.pt": b"trained"}
