"""Checks of training. On a GPU the patches and batches have each config's own size, and precision is mixed."""

import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from scripts import bundle_root
from scripts.api.inputs import load_config
from scripts.handlers.checkpoints import MODEL_FILE
from scripts.utils.config import get_config_path

from .inputs import Inputs, Outcome

SHIPPED_WEIGHTS = Path(bundle_root(), "models", MODEL_FILE)
GPU_SCHEDULE = {"epochs": 2, "steps_per_epoch": 15}  # the gradient scaler may skip the first steps
CPU_SCHEDULE = {"epochs": 1, "steps_per_epoch": 2, "patch_size": 16, "batch_size": 2, "workers": 0}
MAX_LOSS_RATIO, MAX_VOLUME_ERROR = 0.75, 0.1
TORCHRUN_TIMEOUT_SECONDS = 120


def check_training(inputs: Inputs) -> Iterator[Outcome]:
    """Train the default network from scratch on the simulator, until its loss has fallen."""
    cpu_options = {"epochs": 2, "steps_per_epoch": 20, "patch_size": 24, "batch_size": 4}
    options = {"epochs": 3, "steps_per_epoch": 50} if inputs.is_gpu else cpu_options
    inputs.run_bundle("train", **_get_schedule(inputs) | options)
    first_loss, *_, last_loss = _parse_losses(inputs)
    result = f"the loss fell from {first_loss:.2f} to {last_loss:.2f} (at most {MAX_LOSS_RATIO} of it)"
    workload = "`train.json`" + ", mixed precision" * inputs.is_gpu
    yield Outcome(workload, result, last_loss <= MAX_LOSS_RATIO * first_loss)


def check_teacher_student(inputs: Inputs) -> Iterator[Outcome]:
    """Fine-tune the shipped weights with `semi_supervised.json`."""
    yield from _check_self_training(inputs, "semi_supervised")


def check_replay_buffer(inputs: Inputs) -> Iterator[Outcome]:
    """Fine-tune the shipped weights with `replay_buffer.json` and small buffers. On a GPU, the network is compiled."""
    patch_count = 16 if inputs.is_gpu else 2
    options: dict[str, Any] = {"buffer_capacities": dict.fromkeys(("simulated", "scan"), 4 * patch_count)}
    options |= {"min_buffered_patches": patch_count, "batch_size": patch_count, "chunk_size": 2}
    if not inputs.is_gpu:
        options |= {"buffered_patch_size": 20, "teacher_labeler::zooms": [], "inferer::dense": False}
    yield from _check_self_training(inputs, "replay_buffer", **options)


def check_paper_overlay(inputs: Inputs, overlay: str) -> Iterator[Outcome]:
    """Train a paper's network with its loss and optimizer, from random weights."""
    torch.manual_seed(0)
    network = load_config("inference", [get_config_path(overlay)]).get_parsed_content("network_def")
    torch.save(network.state_dict(), weights_path := inputs.cache_directory / f"{overlay}.pt")
    inputs.run_bundle("train", overlay, **_get_schedule(inputs), weights=weights_path)
    yield _check_weights(inputs, f"`{overlay}.json`", weights_path)


def check_torchrun(inputs: Inputs, process_count: int) -> Iterator[Outcome]:
    """Fine-tune the shipped weights under `torchrun`, which uses NCCL only if each process has its own GPU."""
    options = inputs.build_options("train", "multi_gpu_train", **_get_schedule(inputs), weights=SHIPPED_WEIGHTS)
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv_backend=c10d", "--rdzv_conf=store_type=file"]
    command += [f"--nproc_per_node={process_count}", "-m", "monai.bundle", "run"]
    command += [f"--{name}={value}" for name, value in options.items()]
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with subprocess.Popen(command, cwd=bundle_root(), env=env) as process:
        try:
            if status := process.wait(TORCHRUN_TIMEOUT_SECONDS):
                raise RuntimeError(f"torchrun exited with status {status}")
        finally:
            process.terminate()  # torchrun forwards SIGTERM to its workers
    yield _check_weights(inputs, f"`torchrun --nproc_per_node {process_count}`", SHIPPED_WEIGHTS)


def _check_self_training(inputs: Inputs, overlay: str, **options: object) -> Iterator[Outcome]:
    scan, label_path = inputs.get_simulated_case()
    inputs.run_bundle("train", overlay, **_get_schedule(inputs) | options, dataset_dir=scan)
    label = nib.Nifti1Image.from_filename(label_path)
    true_ml = np.count_nonzero(label.dataobj) * math.prod(label.header.get_zooms()) / 1000
    volume_ml = float(re.findall(r"The teacher labelled .*: ([\d.]+) ml", inputs.log_path.read_text())[0])
    result = f"a pseudo-label of {volume_ml:.1f} ml (within {MAX_VOLUME_ERROR:.0%} of {true_ml:.1f})"
    yield Outcome(f"`{overlay}.json`, teacher", result, bool(abs(volume_ml / true_ml - 1) <= MAX_VOLUME_ERROR))
    yield _check_weights(inputs, f"`{overlay}.json`, student", SHIPPED_WEIGHTS)


def _check_weights(inputs: Inputs, workload: str, initial_path: Path) -> Outcome:
    """Check that the loss and the weights are finite, and that the optimizer has changed every kernel."""
    initial_weights, weights = torch.load(initial_path), torch.load(inputs.output_directory / MODEL_FILE)
    is_changed = [not tensor.equal(initial_weights[name]) for name, tensor in weights.items() if tensor.ndim == 5]
    loss = _parse_losses(inputs)[-1]
    is_finite = math.isfinite(loss) and all(tensor.isfinite().all() for tensor in weights.values())
    result = f"loss {loss:.2f}; {sum(is_changed)} of {len(is_changed)} kernels changed"
    return Outcome(workload, result, is_finite and all(is_changed))


def _get_schedule(inputs: Inputs) -> dict[str, Any]:
    return {"val_interval": 0} | (GPU_SCHEDULE if inputs.is_gpu else CPU_SCHEDULE)


def _parse_losses(inputs: Inputs) -> list[float]:
    return [float(loss) for loss in re.findall(r"epoch \d+/\d+: loss (\S+),", inputs.log_path.read_text())]
