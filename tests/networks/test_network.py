"""Size, output shape and voxel layout of `NaviAirwayNet`."""

import pytest
import torch

from scripts.networks.naviairway import NaviAirwayNet, SubVoxelHead


def test_default_parameter_count_matches_paper():
    assert sum(parameter.numel() for parameter in NaviAirwayNet().parameters()) == 10_764_916


@pytest.mark.parametrize("norm", ["batch", "group"])
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("widths", [(16, 16), (16, 16, 32)])
def test_output_keeps_spatial_shape_and_all_parameters_get_gradients(norm, compact, widths):
    network = NaviAirwayNet(2, widths, norm=norm, compact=compact)
    logits = network(torch.randn(2, 2, 16, 8, 24))
    logits.square().sum().backward()
    assert logits.shape == (2, 2, 16, 8, 24)
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_subvoxel_head_maps_each_cell_to_its_eight_voxels():
    features = torch.zeros(1, 4, 3, 3, 3)
    head = SubVoxelHead(4)
    original_logits = head(features)
    features[0, :, 2, 0, 1] = 1
    changed_voxels = (head(features) != original_logits)[0, 1].nonzero()
    assert len(changed_voxels) == 8
    assert (changed_voxels // 2 == torch.tensor([2, 0, 1])).all()
