"""Precision, oneDNN fallback and threading of `Predictor`."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from bundle import ROOT, build_component
from monai.networks.nets import DynUNet
from phantom import create_phantom, run_inferer

from scripts.errors import InputError, unwrap_expected_errors
from scripts.networks import NaviAirwayNet, onednn
from scripts.networks.onednn import FloatConvolution, Int8Convolution, is_onednn_available
from scripts.networks.predictor import Predictor, disable_cudnn_tf32

requires_onednn = pytest.mark.skipif(not is_onednn_available(), reason="oneDNN's int8 operators are unavailable")


class CustomNet(torch.nn.Module):
    """Batches its input with a flipped copy, stores activations in an attribute, and upsamples with `output_size`."""

    def __init__(self, callback=lambda: None):
        super().__init__()
        self.first, self.callback = torch.nn.Conv3d(2, 16, 3, padding=1), callback
        self.down = torch.nn.Sequential(torch.nn.Conv3d(16, 16, 3, 2, 1), torch.nn.ReLU())
        self.up = torch.nn.ConvTranspose3d(16, 2, 3, 2, 1)

    def forward(self, windows):
        self.activations = self.first(torch.cat([windows, windows.flip(2)]))
        self.callback()
        original, flipped = self.up(self.down(self.activations), output_size=self.activations.shape[2:]).chunk(2)
        return original + flipped.flip(2)


NETWORKS = {
    "custom": CustomNet,
    "compact": lambda: NaviAirwayNet(2, (16, 24), 2, "batch", compact=True),
    "paper": lambda: NaviAirwayNet(2, (32, 32)),
    "recurrent": lambda: NaviAirwayNet(2, (16, 32), 0, "batch", recurrent=True),
    "dynunet": lambda: DynUNet(3, 2, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[4, 8, 8]),
}


def create_window(seed=0):
    return torch.rand(2, 16, 8, 24, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def build_network(name):
    """Build a seeded network whose batch-norm statistics come from one window, so that activations do not vanish."""
    torch.manual_seed(0)
    network = NETWORKS[name]()
    for layer in network.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        network(create_window()[None])
    return network.eval()


def compute_relative_error(network, *, reduced_precision):
    """Return the RMS error of the predicted probability, divided by the expected probability's standard deviation."""
    with torch.no_grad():
        expected = network(create_window()[None]).softmax(1)[:, 1]
    actual = Predictor(network, reduced_precision=reduced_precision)([create_window()])
    return ((actual - expected).square().mean().sqrt() / expected.std()).item()


def get_layer_types(predictor):
    return {type(layer) for layer in predictor.network.modules()}


@pytest.mark.parametrize("name", NETWORKS)
def test_probability_matches_eager_network(name):
    assert compute_relative_error(build_network(name), reduced_precision=False) < 1e-4
    assert compute_relative_error(build_network(name), reduced_precision=True) < 0.1


def test_batch_norm_folding_preserves_shipped_network_output():
    network = build_component("network_def")
    network.load_state_dict(torch.load(ROOT / "models" / "model.pt"))
    hu = build_component("window_sampler").scale_intensity(
        torch.from_numpy(create_phantom()[94:126, 29:61, 110:142]).float()
    )
    with torch.no_grad():
        expected = network.eval()(hu[None]).softmax(1)[:, 1]
    assert torch.allclose(Predictor(network, reduced_precision=False)([hu]), expected, atol=1e-3)


@requires_onednn
def test_int8_error_is_independent_of_channel_scale():
    network = build_network("compact")
    scales, extractor = torch.logspace(-2, 2, 16), network.encoders[0]
    extractor.context = None
    original_error = compute_relative_error(network, reduced_precision=True)
    with torch.no_grad():  # rescale the channels without changing the network's function
        extractor.first[1].weight *= scales
        extractor.last[0].weight /= scales[:, None, None, None]
    assert 1e-3 < compute_relative_error(network, reduced_precision=True) < 1.5 * original_error


def test_probability_is_independent_of_earlier_windows():
    predictor = Predictor(build_network("compact"), reduced_precision=True)
    predictor([create_window(1) * 5])
    assert torch.equal(
        predictor([create_window()]), Predictor(build_network("compact"), reduced_precision=True)([create_window()])
    )


@requires_onednn
@pytest.mark.parametrize("value", [0.0, -3.0, 2.0, torch.nan])
def test_int8_pads_with_zeros_for_any_input_range(value):
    weight, features = torch.ones(4, 16, 3, 3, 3), torch.full((1, 16, 4, 4, 4), value)
    output = Int8Convolution(weight, torch.ones(4), ([1] * 3, [1] * 3, [1] * 3), 63)(features)
    expected = torch.tensor([8, 27]) * 16 * value + 1
    assert torch.allclose(output[0, 0, :2, :2, :2].flatten()[[0, -1]], expected, rtol=0.01, equal_nan=True)


@requires_onednn
@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", ["AVX2", "AVX512_CORE"])
def test_int8_does_not_saturate_without_vnni(instruction_set):
    command = [sys.executable, "-m", "pytest", __file__, "-k", "matches_eager_network or channel_scale"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"ONEDNN_MAX_CPU_ISA": instruction_set}, check=True)


def test_worker_threads_preserve_result_and_global_thread_count():
    original_thread_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            predictor = Predictor(build_network("compact"), reduced_precision=True, cpu_batch_size=4)
            with predictor.open_worker_map() as map_batches:
                results.append(torch.cat(list(map_batches(predictor, [[create_window(seed)] for seed in range(5)]))))
            with ThreadPoolExecutor() as executor:
                assert torch.get_num_threads() == executor.submit(torch.get_num_threads).result() == thread_count
    finally:
        torch.set_num_threads(original_thread_count)
    assert torch.allclose(*results, atol=1e-3)


@requires_onednn
def test_concurrent_workers_isolate_activations_and_thread_counts():
    original_thread_count, barrier = torch.get_num_threads(), threading.Barrier(2, timeout=60)
    network, batches = CustomNet(lambda: barrier.wait()), [[create_window(0)], [create_window(1)]]
    try:
        torch.set_num_threads(2)
        predictor = Predictor(network, reduced_precision=True, cpu_batch_size=2)
        with predictor.open_worker_map() as map_batches, ThreadPoolExecutor() as executor:
            probabilities = list(map_batches(predictor, batches))
            assert executor.submit(torch.get_num_threads).result() == 2
            assert set(map_batches(lambda _: torch.get_num_threads(), range(4))) == {1}
    finally:
        torch.set_num_threads(original_thread_count)
    network.callback = lambda: None
    for batch, probability in zip(batches, probabilities, strict=True):
        assert torch.allclose(probability, Predictor(network, reduced_precision=True)(batch), atol=1e-5)


@requires_onednn
def test_only_reduced_precision_uses_onednn_convolutions():
    network = build_network("compact")
    assert get_layer_types(Predictor(network, reduced_precision=True)) >= {FloatConvolution, Int8Convolution}
    assert get_layer_types(Predictor(network, reduced_precision=False)).isdisjoint({FloatConvolution, Int8Convolution})


@pytest.mark.parametrize("namespace", onednn.REQUIRED_OPERATORS)
def test_missing_operator_falls_back_to_float32(namespace, monkeypatch):
    monkeypatch.setitem(onednn.REQUIRED_OPERATORS, namespace, ("missing_operator",))
    network = build_network("compact")
    predictor = Predictor(network, reduced_precision=True, cpu_batch_size=3)
    assert get_layer_types(predictor).isdisjoint({FloatConvolution, Int8Convolution})
    assert (predictor.batch_size, predictor.thread_count) == (3, 1)
    assert torch.equal(predictor([create_window()]), Predictor(network, reduced_precision=False)([create_window()]))


@requires_onednn
@pytest.mark.parametrize("cpu_batch_size", [1, 4])
def test_single_float32_window_avoids_slow_convolution_kernel(cpu_batch_size):
    predictor = Predictor(build_network("compact"), reduced_precision=False, cpu_batch_size=cpu_batch_size)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        probability = predictor([create_window()])
    operators = {event.name for event in profiler.events()}
    assert probability.shape == (1, 16, 8, 24)
    assert "aten::mkldnn_convolution" in operators
    assert not [name for name in operators if "slow_conv" in name]


@pytest.mark.parametrize(("reduced_precision", "expected"), [(False, "ieee"), (True, "tf32")])
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_full_precision_on_cuda_disables_tf32_during_forward_only(reduced_precision, expected):
    cudnn_settings, precisions = torch.backends.cudnn.conv, []
    network = CustomNet(lambda: precisions.append(cudnn_settings.fp32_precision))
    network.parameters = lambda: iter([Mock(device=torch.device("cuda"))])  # reports a GPU, but runs on the CPU
    Predictor(network, reduced_precision=reduced_precision)([create_window()])
    assert precisions == [expected]
    assert cudnn_settings.fp32_precision == "tf32"


def test_tf32_setting_is_restored_after_error():
    with pytest.raises(ZeroDivisionError), disable_cudnn_tf32():
        raise ZeroDivisionError
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert torch.backends.cudnn.allow_tf32


def test_unknown_precision_raises_input_error():
    with pytest.raises(InputError, match=r"precision.*'int4'"), unwrap_expected_errors():
        run_inferer(create_phantom(), precision="int4")
