"""The config's stages, called as MONAI Deploy's bundle operator calls them. `test_zoo_python.py` runs the real one."""

import numpy as np
import pytest
import torch
from bundle import build_component
from monai.data import MetaTensor
from small_chest import AFFINE, create_small_chest

from scripts.errors import InputError, unwrap_expected_errors


def preprocess_deploy_image(affine, space="RAS"):
    meta = {"nifti_affine_transform": affine, "original_affine": affine, "affine": affine, "space": space}
    image = MetaTensor.ensure_torch_and_prune_meta(torch.tensor(create_small_chest()), meta)
    with unwrap_expected_errors():
        return build_component("preprocessing")({"image": image})["image"]


def test_affine_is_ras_even_if_space_is_lps():
    np.testing.assert_allclose(preprocess_deploy_image(AFFINE, "LPS").affine, AFFINE)


def test_gantry_tilt_is_rejected():
    tilted_affine = AFFINE.copy()
    tilted_affine[1, 2] = 0.4
    with pytest.raises(InputError, match="tilted"):
        preprocess_deploy_image(tilted_affine)


def test_writer_is_the_only_step_that_deploy_removes():
    steps = build_component("postprocessing").transforms
    [removed_step] = [step for step in steps if "SaveImage" in type(step).__name__]
    assert type(removed_step) is type(build_component("writer"))
