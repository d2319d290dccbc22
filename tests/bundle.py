"""Helpers that run the bundle and read its results."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
from monai.bundle import ConfigParser, run
from scipy import ndimage

from scripts.io.tables import read_table

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
# The RAS box of a simulated chest that contains the trachea, the lobar bronchi and the targets in the docs.
HILUM_BOUNDS_MM = [(-80, -35, -75), (80, 35, 110)]
# The launcher that the docs give, as interpreter arguments and environment variables.
TORCHRUN_ARGUMENTS = ["-m", "torch.distributed.run", "--rdzv_backend=c10d", "--rdzv_conf=store_type=file"]
TORCHRUN_ARGUMENTS += ["--nproc_per_node=2"]
TORCHRUN_VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def get_config_file(config_name):
    """Return the path of `configs/<config_name>.json` as a string."""
    return str(ROOT / "configs" / f"{config_name}.json")


def run_bundle(*config_names, **overrides):
    """Run the merged configs with MONAI's bundle runner in this process."""
    overrides = {key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()}
    run(config_file=[get_config_file(name) for name in config_names], **overrides)


def build_component(config_id, config_name="inference", **overrides):
    """Return the instantiated item `config_id` of a config."""
    parser = ConfigParser()
    parser.read_config(get_config_file(config_name))
    parser.update(overrides)
    return parser.get_parsed_content(config_id)


def read_result(case_directory):
    """Return a case's mask as an array, the same mask as a NIfTI image, and the content of its `airway.json`."""
    image = nib.load(case_directory / "airway.nii.gz")
    return np.asarray(image.dataobj), image, json.loads((case_directory / "airway.json").read_text())


def count_components(mask):
    """Return the number of face-connected components."""
    return ndimage.label(mask)[1]


def compute_dice(mask, other_mask):
    """Return the Dice coefficient of the positive voxels of two arrays."""
    mask, other_mask = mask > 0, other_mask > 0
    return 2 * (mask & other_mask).sum() / (mask.sum() + other_mask.sum())


def read_summary(output_directory):
    """Return the rows of `summary.csv` by case name."""
    return {row["case"]: row for row in read_table(output_directory / "summary.csv")}
