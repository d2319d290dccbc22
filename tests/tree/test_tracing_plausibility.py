"""Errors and warnings of `Tracer` for invalid parameters, and for masks that are not a plausible airway tree."""

from dataclasses import fields

import numpy as np
import pytest
from scipy import ndimage

from benchmarks.tube_phantoms import BIFURCATION, BIFURCATION_BRANCHES, TubePhantom, create_central_airways, fill_region
from scripts.errors import InputError
from scripts.io.masks import Mask
from scripts.tree import Tracer

X, Y, Z = np.ogrid[-30:30, -30:30, -30:30]
NOISE = np.random.default_rng(0).normal(size=(60, 60, 60))
SPACING_MM = (1.0, 1.0, 1.0)


def create_sphere_predicate(center, radius_mm):
    return lambda x, y, z: (x - center[0]) ** 2 + (y - center[1]) ** 2 + (z - center[2]) ** 2 < radius_mm**2


@pytest.mark.parametrize(
    ("voxels", "spacing_mm", "message"),
    [
        (NOISE > 99, 1, "empty"),
        (X**2 + Y**2 + Z**2 < 15**2, 1, "does not branch"),
        (X**2 + Y**2 + Z**2 < 25**2, 2.4, "maximum 1000 ml|solid"),
        ((abs(X) < 15) & (abs(Y) < 6) & (abs(Z) < 25), 1, "does not branch"),
        (((X - 0.5) ** 2 + (Y - 0.5) ** 2 < 36) & (abs(Z) < 28), 1, "does not branch"),
        (((abs(X) - 14) ** 2 + Y**2 < 12**2) & (abs(Z) < 25), 6, r"maximum 1000 ml\); it may be a lung mask"),
        (NOISE > 2, 1, "components.*min_tree_fraction=0.7"),
        (NOISE > 0.9, 1, "noise"),
        (ndimage.gaussian_filter(NOISE, 1.2) > 0, 1, "porous"),
        (ndimage.gaussian_filter(NOISE, 3) > 0, 1, "not an airway tree"),
    ],
)
def test_non_tree_mask_is_rejected(voxels, spacing_mm, message):
    with pytest.raises(InputError, match=message):
        Tracer()(Mask(voxels, np.diag([spacing_mm] * 3 + [1.0])))


@pytest.mark.parametrize("phantom", [BIFURCATION, create_central_airways()])
def test_inverted_tree_is_rejected(phantom):
    with pytest.raises(InputError, match="upside down"):
        Tracer()(phantom.rotate((0, 180, 0)).rasterize(SPACING_MM))


def test_horizontal_tree_is_traced_with_orientation_warning():
    result = Tracer().trace(BIFURCATION.rotate((90, 0, 0)).rasterize(SPACING_MM))
    assert result.tree.branches[0].length_mm == pytest.approx(60, rel=0.05)
    assert "orientation" in result.notes[0]


def test_tree_without_trachea_is_rejected():
    mask = fill_region(create_central_airways().rasterize(SPACING_MM), False, lambda x, y, z: (z > 0) & (abs(x) < 20))
    with pytest.raises(InputError, match="no trachea"):
        Tracer()(mask)


def test_fragmented_tree_is_rejected():
    with pytest.raises(InputError, match=r"components.*min_tree_fraction=0.7"):
        Tracer()(fill_region(BIFURCATION.rasterize(SPACING_MM), False, lambda x, y, z: z % 20 < 2))


def test_disconnected_components_are_removed_and_counted():
    tree_mask = BIFURCATION.rasterize(SPACING_MM)
    mask = fill_region(tree_mask, True, create_sphere_predicate((20, 0, 40), 3))
    mask = fill_region(mask, True, create_sphere_predicate((-20, 0, 40), 3))
    result = Tracer().trace(mask)
    assert len(result.tree.branches) == 3
    assert (result.mask.voxels == tree_mask.voxels).all()
    (note,) = result.notes
    assert "2 disconnected components" in note
    assert "0.186 ml" in note  # each sphere has 93 voxels


def test_single_lung_is_accepted_and_disconnected_lung_gets_warning():
    mask = fill_region(create_central_airways().rasterize(SPACING_MM), False, lambda x, y, z: (x > 9) & (x < 30))
    assert "a lobe or a lung" in Tracer().trace(mask).notes[1]
    single_lung_result = Tracer().trace(fill_region(mask, False, lambda x, y, z: x > 9))
    assert single_lung_result.notes == []
    assert single_lung_result.tree.branches[0].points[0, 2] == pytest.approx(135, abs=1)


def test_porous_leak_is_removed_and_solid_leak_gets_warning():
    branches = *BIFURCATION_BRANCHES, (2, (30, 0, -50), 2), (2, (80, 0, -40), 2)
    mask = TubePhantom.from_branches((0, 0, 60), *branches).rasterize(SPACING_MM, padding_mm=16)
    solid_leak = fill_region(mask, True, create_sphere_predicate((80, 0, -40), 20))
    porosity_mask = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=mask.voxels.shape), 1) > 0
    porous_result = Tracer().trace(Mask(mask.voxels | solid_leak.voxels & porosity_mask, mask.affine))
    assert len(porous_result.tree.branches) == 5
    assert any("parenchymal leak" in note for note in porous_result.notes)
    assert (porous_result.mask.voxels & ~mask.voxels).sum() < 100
    solid_result = Tracer().trace(solid_leak)
    assert len(solid_result.tree.branches) == 5
    assert "a leak" in solid_result.notes[0]


@pytest.mark.parametrize("name", [field.name for field in fields(Tracer)])
@pytest.mark.parametrize("value", [-1, "2", True, None, float("nan")])
def test_invalid_parameter_is_rejected(name, value):
    with pytest.raises(InputError, match=f"{name}.*{value!r}"):
        Tracer(**{name: value})


def test_min_tree_fraction_above_one_is_rejected():
    with pytest.raises(InputError, match=r"min_tree_fraction.*70"):
        Tracer(min_tree_fraction=70)
