"""Blending of overlapping windows in `SparsePatchAggregator`, and reuse of its predictor."""

import numpy as np
import pytest
import torch
from bundle import build_component
from phantom import ThresholdNet

from scripts.errors import InputError
from scripts.inferers.patch_aggregator import SparsePatchAggregator
from scripts.inferers.predictor_cache import acquire_predictor
from scripts.networks.predictor import Predictor
from scripts.utils.sparse_voxels import decode_voxels


class ConstantNet(torch.nn.Module):
    """Predicts a probability of 0.5 everywhere."""

    def forward(self, windows):
        return torch.zeros_like(windows)


class BorderArtifactNet(torch.nn.Module):
    """Predicts airway everywhere except in the outer two voxels of each window."""

    def forward(self, windows):
        logits = torch.zeros_like(windows)
        logits[:, 1] = -9
        logits[:, 1, 2:-2, 2:-2, 2:-2] = 9
        return logits


def predict_volume(network, overlap=12, size=64):
    """Return the dense probability map blended from every window of a blank scan."""
    predictor, sampler = Predictor(network, reduced_precision=True), build_component("window_sampler")
    aggregator = SparsePatchAggregator(
        torch.zeros(100, 70, 40), np.ones(3), predictor, sampler, size, overlap, anchor=np.array([7, 90, 33])
    )
    for window in aggregator.list_pending_windows():
        aggregator.add_batch(aggregator.predict_batch([window], 0.5))
    volume = np.zeros(aggregator.grid_shape)
    voxels, probabilities = aggregator.blend_predictions()
    volume[tuple(voxels.T)] = probabilities
    return volume


@pytest.mark.parametrize("overlap", [0, 12, 32])
def test_blending_weights_sum_to_one(overlap):
    assert np.allclose(predict_volume(ConstantNet(), overlap), 0.5, atol=1e-6)


def test_blending_suppresses_window_border_artifacts():
    assert predict_volume(BorderArtifactNet()).min() > 0.88


@pytest.mark.parametrize("order", ["C", "F"])
def test_batches_reproduce_voxelwise_prediction_and_its_cells(order):
    hu = np.asarray(np.random.default_rng(0).choice([-1000, 0], (37, 30, 21), p=(0.1, 0.9)), np.int16, order=order)
    predictor = Predictor(ThresholdNet(), reduced_precision=False, cpu_batch_size=5)
    aggregator = SparsePatchAggregator(
        torch.from_numpy(hu),
        np.full(3, 0.7),
        predictor,
        build_component("window_sampler"),
        (24, 16, 20),
        4,
        np.full(3, 5),
    )
    windows = aggregator.list_pending_windows()
    for start in range(0, len(windows), 5):
        aggregator.add_batch(aggregator.predict_batch(windows[start : start + 5], 0.5))
    expected_voxels = np.argwhere(hu < 0)
    assert np.array_equal(aggregator.blend_predictions(0.5)[0], expected_voxels)
    assert np.array_equal(
        decode_voxels(aggregator.collect_foreground_cells()[0]), np.unique(expected_voxels // 4, axis=0)
    )
    assert aggregator.estimate_foreground_ml() == pytest.approx(len(expected_voxels) * 0.7**3 / 1000)


def test_output_that_is_smaller_than_window_is_rejected():
    """A strided network drops the last voxel of an odd window, which would misalign every row of its prediction."""
    network = torch.nn.Sequential(torch.nn.Conv3d(2, 2, 2, stride=2), torch.nn.Upsample(scale_factor=2))
    with pytest.raises(InputError, match=r"\(33, 33, 33\) voxels, the network outputs \(32, 32, 32\)"):
        predict_volume(network, size=33)


def test_predictor_is_reused_only_if_idle_and_weights_are_unchanged():
    network = torch.nn.Conv3d(1, 2, 1)
    with acquire_predictor(network, reduced_precision=False) as first:
        pass
    with (
        acquire_predictor(network, reduced_precision=False) as second,
        acquire_predictor(network, reduced_precision=False) as concurrent,
    ):
        assert second is first and concurrent is not first
    network.bias.data.copy_(torch.tensor([0.0, 50.0]))
    with acquire_predictor(network, reduced_precision=False) as predictor:
        assert predictor([torch.zeros(1, 2, 2, 2)]).min() == 1
