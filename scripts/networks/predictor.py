"""Runs a network for inference, with folded batch norms, optional reduced precision and worker threads."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from copy import deepcopy

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from ..utils.threads import limit_to_one_thread, set_local_thread_count
from .calibrated import CalibratedNetwork
from .calibration import load_calibration
from .onednn import FloatConvolution, Int8Convolution, detect_max_int8_weight, is_onednn_available

# Narrower convolutions gain little from int8, and the input layer must resolve small differences in HU.
MIN_INT8_CHANNELS = 16
_TF32_LOCK = threading.RLock()


class Predictor:
    """Maps windows to airway probabilities, using a copy of the network that is taken at construction.

    Args:
        network: maps (B, C, X, Y, Z) windows to (B, 2, X, Y, Z) logits of background and airway.
        reduced_precision: convolve in float16 on a GPU, and in int8 on a CPU where `is_onednn_available`. In every
            other case, and for TorchScript on a CPU, the network's own modules run in float32.
        cpu_batch_size: number of windows evaluated concurrently on a CPU.
        gpu_batch_size: batch size on a GPU.

    Attributes:
        device: the network's device, on which the windows must be.
        batch_size: maximum number of windows per call.
    """

    def __init__(
        self, network: nn.Module, *, reduced_precision: bool, cpu_batch_size: int = 1, gpu_batch_size: int = 1
    ) -> None:
        self.device = next(network.parameters(), torch.empty(0)).device
        is_cpu, is_cuda = self.device.type == "cpu", self.device.type == "cuda"
        has_replaceable_layers = not isinstance(network, torch.jit.ScriptModule)
        uses_int8 = is_cpu and reduced_precision and has_replaceable_layers and is_onednn_available()
        with limit_to_one_thread():
            self.network = deepcopy(network).eval()
            if has_replaceable_layers:
                _fold_batch_norms(self.network.requires_grad_(False))
            if uses_int8:
                max_weight = detect_max_int8_weight()
                if (calibration := load_calibration(network)) is not None:
                    self.network = CalibratedNetwork(self.network, calibration, max_weight)
                _quantize_convolutions(self.network, max_weight)
        self._thread_local = threading.local()
        self._uses_float16 = is_cuda and reduced_precision
        self._disables_tf32 = is_cuda and not reduced_precision
        if uses_int8:
            # With one window per core, each stays in that core's cache and no core waits for Python between layers.
            self.batch_size, self.thread_count = 1, min(cpu_batch_size, torch.get_num_threads())
            self._duplicates_single_window = False
        else:
            self.batch_size, self.thread_count = (cpu_batch_size if is_cpu else gpu_batch_size), 1
            # For a batch of one, `nn.Conv3d` on a CPU dispatches to a kernel that is ten times slower than oneDNN's.
            self._duplicates_single_window = is_cpu and torch.backends.mkldnn.is_available()

    def __call__(self, windows: list[torch.Tensor]) -> torch.Tensor:
        """Return (N, X, Y, Z) float32 airway probabilities for N <= `batch_size` windows of shape (C, X, Y, Z)."""
        if isinstance(self.network, CalibratedNetwork):
            (window,) = windows
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return self.network(window)[None]
        batch = torch.stack(windows * 2 if self._duplicates_single_window and len(windows) == 1 else windows)
        network = getattr(self._thread_local, "network", self.network)
        with (
            torch.no_grad(),
            torch.autocast("cuda", enabled=self._uses_float16),
            disable_cudnn_tf32() if self._disables_tf32 else nullcontext(),
        ):
            logits = network(batch)[: len(windows)].float()
        return (logits[:, 1] - logits[:, 0]).sigmoid_()

    @contextmanager
    def open_worker_map(self) -> Iterator[Callable]:
        """Yield an order-preserving `map` that runs on `thread_count` threads, each of which may call the predictor."""
        if self.thread_count == 1:
            yield map
            return
        core_count = torch.get_num_threads()
        pool = ThreadPoolExecutor(self.thread_count, initializer=self._initialize_worker, initargs=(core_count,))
        try:
            with limit_to_one_thread():  # the workers occupy the cores
                yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)

    def _initialize_worker(self, core_count: int) -> None:
        set_local_thread_count(max(core_count // self.thread_count, 1), core_count)
        # A network may store activations in its attributes, so each worker gets a copy. The oneDNN convolutions store
        # none and are shared.
        shared_modules = {
            id(module): module
            for module in self.network.modules()
            if isinstance(module, FloatConvolution | Int8Convolution | CalibratedNetwork)
        }
        self._thread_local.network = deepcopy(self.network, shared_modules)


@contextmanager
def disable_cudnn_tf32() -> Iterator[None]:
    """Run cuDNN convolutions in IEEE float32, and restore the previous setting on exit.

    By default cuDNN rounds float32 inputs to TF32, which has a 10-bit mantissa.
    """
    cudnn = torch.backends.cudnn
    # PyTorch 2.8 has only `allow_tf32`. Later releases refuse to read it once an application has set `fp32_precision`.
    settings, name, value = (
        (cudnn.conv, "fp32_precision", "ieee") if hasattr(cudnn, "conv") else (cudnn, "allow_tf32", False)
    )
    with _TF32_LOCK:  # the setting is process-wide, so overlapping calls could restore each other's value
        previous_value = getattr(settings, name)
        setattr(settings, name, value)
        try:
            yield
        finally:
            setattr(settings, name, previous_value)


def _fold_batch_norms(network: nn.Module) -> None:
    for block in list(network.modules()):
        if isinstance(block, nn.Sequential) and [type(layer) for layer in block][:2] == [nn.Conv3d, nn.BatchNorm3d]:
            block[0], block[1] = fuse_conv_bn_eval(block[0], block[1]), nn.Identity()  # type: ignore[type-var, arg-type]


def _quantize_convolutions(network: nn.Module, max_weight: int) -> None:
    """Replace convolutions in place: by `Int8Convolution` where a ReLU follows, otherwise by `FloatConvolution`.

    The output layer has no ReLU, so the logits are computed in float32.
    """
    for block in list(network.modules()):
        layers = [(name, layer) for name, layer in block.named_children() if type(layer) is not nn.Identity]
        for index, (name, layer) in enumerate(layers):
            if not _is_plain_convolution(layer):
                continue
            assert isinstance(layer, nn.Conv3d | nn.ConvTranspose3d)
            next_types = [type(next_layer) for _, next_layer in layers[index + 1 : index + 2]]
            precedes_relu = isinstance(block, nn.Sequential) and next_types == [nn.ReLU]
            if precedes_relu and not layer.transposed and layer.groups == 1 and layer.in_channels >= MIN_INT8_CHANNELS:
                geometry = layer.stride, layer.padding, layer.dilation
                setattr(block, name, Int8Convolution(layer.weight, layer.bias, geometry, max_weight))
            else:
                setattr(block, name, FloatConvolution(layer))


def _is_plain_convolution(layer: nn.Module) -> bool:
    """Return whether `layer` is safe to replace. Subclasses and hooks, such as weight norm, may change its result."""
    return (
        type(layer) in (nn.Conv3d, nn.ConvTranspose3d)
        and layer.padding_mode == "zeros"
        and isinstance(layer.padding, tuple)
        and not (layer._forward_hooks or layer._forward_pre_hooks)
    )
