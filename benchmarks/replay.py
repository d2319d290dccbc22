"""Time array to mask through the Python API, by stage, with the network's outputs replayed from memory.

    python -m benchmarks.replay SCAN... [--cache DIRECTORY] [--repeats 5]

This is the time that a faster network cannot reduce. The first run on a scan records the outputs. `--cache` stores
them for later runs; delete it if the weights change. Exits with status 1 if nsclcrg-r01-001 misses its target.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nibabel as nib
import numpy as np
import torch

from scripts import Segmenter
from scripts.inferers import TreeFollowingInferer
from scripts.io.formats import strip_extension
from scripts.networks.predictor import Predictor
from scripts.segmentation.tree_search import MIN_STORED_PROBABILITY
from scripts.transforms import CheckQualityd, ReadScand, ReconnectBranchesd, ResampleToNativeGridd

from .checks import Check, exit_if_missed, print_header, print_row

TARGET_CASE, MAX_SECONDS = "nsclcrg-r01-001", 0.4
STAGES = (ReadScand, TreeFollowingInferer, ReconnectBranchesd, ResampleToNativeGridd, CheckQualityd)


@contextmanager
def replay_network(cache_path: Path | None = None) -> Iterator[None]:
    """Make `Predictor` evaluate each distinct window once. `cache_path` keeps the outputs between processes."""
    stored = torch.load(cache_path) if cache_path and cache_path.exists() else {}
    outputs, predict = {key: output.to_dense() for key, output in stored.items()}, Predictor.__call__

    def replay_outputs(predictor: Predictor, windows: list[torch.Tensor]) -> torch.Tensor:
        # A quantized sample identifies a window even if its rounding errors change.
        keys = [(window[-1, 4::11, 4::11, 4::11].numpy() * 31.7).astype(np.int8).tobytes().hex() for window in windows]
        if not all(key in outputs for key in keys):
            outputs.update(zip(keys, predict(predictor, windows), strict=True))
        return torch.stack([outputs[key] for key in keys]) if len(keys) > 1 else outputs[keys[0]][None]

    with patch.object(Predictor, "__call__", replay_outputs):
        yield
    if cache_path and len(outputs) > len(stored):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        sparse_outputs = {key: (value * (value > MIN_STORED_PROBABILITY)).to_sparse() for key, value in outputs.items()}
        torch.save(sparse_outputs, cache_path)


def load_image(path: Path) -> nib.Nifti1Image:
    """Return the NIfTI scan at `path` with its voxels in memory, as int16."""
    image = nib.Nifti1Image.from_filename(path)
    return nib.Nifti1Image(np.asarray(image.dataobj).astype(np.int16), image.affine)


def measure_stages(segmenter: Segmenter, image: nib.Nifti1Image, repeats: int) -> dict[str, np.ndarray]:
    """Return the median elapsed and CPU seconds of each of `STAGES`, and of array to mask as "Total"."""
    samples = defaultdict(list)

    def add_timer(name: str, function: Callable) -> Callable:
        def call_with_timer(*args: Any, **kwargs: Any) -> Any:
            start = np.array([time.perf_counter(), time.process_time()])
            output = function(*args, **kwargs)
            samples[name].append((time.perf_counter(), time.process_time()) - start)
            return output

        return call_with_timer

    with ExitStack() as stack:
        for stage in STAGES:
            stack.enter_context(patch.object(stage, "__call__", add_timer(stage.__name__, stage.__call__)))
        for _ in range(repeats):
            add_timer("Total", lambda: np.asarray(segmenter.segment(image, tree=False).mask.dataobj))()
    return {name: np.median(seconds, 0) for name, seconds in samples.items()}


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan_paths", type=Path, nargs="+", metavar="SCAN")
    parser.add_argument("--cache", type=Path, metavar="DIRECTORY")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, checks = parser.parse_args(), []
    segmenter = Segmenter(device="cpu")
    print_header("Scan", "Stage", "Elapsed, s", "CPU, s")
    for path in arguments.scan_paths:
        case, image = strip_extension(path.name), load_image(path)
        with replay_network(arguments.cache and arguments.cache / f"{case}.pt"):
            segmenter.segment(image, tree=False)
            stages = measure_stages(segmenter, image, max(arguments.repeats, 1))
        for name, seconds in stages.items():
            print_row(case, name, *(f"{value:.3f}" for value in seconds))
        if case == TARGET_CASE:
            checks.append(Check(f"{case}: array to mask <= {MAX_SECONDS} s", stages["Total"][0] <= MAX_SECONDS))
    exit_if_missed(checks)


if __name__ == "__main__":
    main()
