"""Calibrated int8 inference with the sparse decoder, against the float32 network."""

import pytest
import torch
from bundle import ROOT, build_component
from phantom import create_phantom

from scripts.networks.calibrated import CalibratedNetwork
from scripts.networks.onednn import Encoding, StaticInt8Convolution, is_onednn_available
from scripts.networks.predictor import Predictor

pytestmark = pytest.mark.skipif(not is_onednn_available(), reason="oneDNN's int8 operators are unavailable")


@pytest.fixture
def network():
    network = build_component("network_def")
    network.load_state_dict(torch.load(ROOT / "models" / "model.pt"))
    return network.eval()


def test_shipped_weights_are_calibrated_and_match_float32(network):
    """The window is not a cube, and airways cross its faces. If the weights changed, run `release.calibrate`."""
    hu = torch.from_numpy(create_phantom()[86:134, 29:61, 104:144]).float()
    window = build_component("window_sampler").scale_intensity(hu)
    predictor = Predictor(network, reduced_precision=True)
    assert isinstance(predictor.network, CalibratedNetwork)
    with torch.no_grad():
        expected = network(window[None]).softmax(1)[:, 1]
    actual = predictor([window])
    assert (expected > 0.5).sum() > 500
    assert (actual - expected)[expected > 0.5].abs().max() < 0.15
    assert ((actual > 0.5) != (expected > 0.5)).sum() < 0.02 * (expected > 0.5).sum()
    with torch.autocast("cpu"):
        assert torch.equal(predictor([window]), actual)
    assert predictor([torch.ones_like(window)]).max() < 0.02  # bone, where the gate selects no cell


@pytest.mark.parametrize("change", ["weight", "dilation", "hook"])
def test_calibration_is_not_applied_to_another_network(network, change):
    if change == "weight":
        network.head.logits.bias.data[0] += 1e-3
    elif change == "dilation":
        network.encoders[1].context[0][0].dilation = (1, 1, 1)
    else:
        network.head.register_forward_hook(lambda *_: None)
    assert not isinstance(Predictor(network, reduced_precision=True).network, CalibratedNetwork)


def test_static_convolution_applies_zero_points_and_saturates():
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(8, 16, 3, 3, 3, generator=generator) / 20, torch.randn(8, generator=generator) / 4
    values = torch.rand(5, 6, 7, 16, generator=generator) * 3 - torch.linspace(0, 2, 16)
    input_encoding = Encoding.from_range(values.amin((0, 1, 2)), values.amax((0, 1, 2)))
    output_encoding = Encoding.from_range(torch.zeros(8), torch.ones(8))
    geometry = ([1] * 3, [0] * 3, [1] * 3)
    convolution = StaticInt8Convolution(weight, bias, geometry, 63, input_encoding, output_encoding)
    expected = torch.conv3d(values.movedim(-1, 0), weight, bias).movedim(0, -1).clamp(0, 1)
    assert {0, 1} < set(expected.flatten().tolist())
    assert convolution(input_encoding.encode_values(values)) / 255 == pytest.approx(expected.numpy(), abs=0.08)
