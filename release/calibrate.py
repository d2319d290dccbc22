"""Calibrate `models/model.pt` for int8 inference, on the windows that segmenting some scans evaluates."""

import argparse
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from scripts.api.inputs import load_config
from scripts.inferers import SegmentationPipeline
from scripts.networks import NaviAirwayNet
from scripts.networks.calibration import CALIBRATION_PATH, Calibration, hash_network
from scripts.networks.weights import read_torch_file

AIRWAY_PROBABILITY = 0.15  # the gate learns to find cells with a voxel above this probability
RECALL = 0.93  # of the cells with a voxel above 0.5; the decoder reaches the others from their neighbors
SAMPLED_FRACTION, GATE_WIDTH, STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 0.1, 24, 4000, 4096, 0.02


def record_features(
    pipeline: SegmentationPipeline, scans: list[Path]
) -> tuple[dict[str, torch.Tensor], torch.Tensor, torch.Tensor]:
    """Return the ranges of the feature maps, the (n, C) "merged" features of random cells, and their probabilities."""
    network = pipeline.network
    assert isinstance(network, NaviAirwayNet)
    ranges: dict[str, torch.Tensor] = {}
    outputs: dict[str, torch.Tensor] = {}
    samples = []

    def record_window(_: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        merged, skip = inputs[0], outputs.pop("skip")
        # The summands of "merged" are encoded with its scales, so its range must contain both.
        for name, features in [*outputs.items(), ("merged", merged - skip), ("merged", skip), ("merged", merged)]:
            rows = features.movedim(1, -1).flatten(0, 3)
            ranges[name] = measure_range(torch.cat([measure_range(rows), ranges.get(name, rows[:0])]))
        probabilities = nn.functional.max_pool3d(network.head(output).softmax(1)[:, 1:], 2)[:, 0]
        is_sampled = torch.rand(probabilities.shape) < SAMPLED_FRACTION
        samples.append((merged.movedim(1, -1)[is_sampled], probabilities[is_sampled]))

    layers = {
        "encoder_hidden": "encoders.0.first",
        "skip": "encoders.0",
        "coarse": f"decoders.{len(network.decoders) - 2}",
        "decoder_hidden": f"decoders.{len(network.decoders) - 1}.first",
    }
    with ExitStack() as hooks:
        for name, target in layers.items():
            layer = network.get_submodule(target)
            hooks.enter_context(layer.register_forward_hook(lambda *args, name=name: outputs.update({name: args[2]})))
        hooks.enter_context(network.decoders[-1].register_forward_hook(record_window))
        for scan in scans:
            pipeline.inferer(pipeline.preprocessing({"image": str(scan)})["image"][None], network)
    features, probabilities = zip(*samples, strict=True)
    return ranges, torch.cat(features), torch.cat(probabilities)


def measure_range(rows: torch.Tensor) -> torch.Tensor:
    """Return the (2, C) lowest and highest value of (n, C) `rows`."""
    return torch.stack([rows.amin(0), rows.amax(0)])


def fit_gate(features: torch.Tensor, probabilities: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return the layers of a gate whose score is positive for `RECALL` of the confident cells."""
    mean, deviation = features.mean(0), features.std(0)
    features = (features - mean) / deviation
    gate = nn.Sequential(first := nn.Linear(len(mean), GATE_WIDTH), nn.ReLU(), last := nn.Linear(GATE_WIDTH, 1))
    optimizer = torch.optim.Adam(gate.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEP_COUNT)
    for _ in range(STEP_COUNT):
        rows = torch.randint(len(features), (BATCH_SIZE,))
        targets = (probabilities[rows] > AIRWAY_PROBABILITY).float()
        weights = 1 + 20 * targets * probabilities[rows]
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(gate(features[rows])[:, 0], targets, weights).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        weight, threshold = first.weight / deviation, gate(features[probabilities > 0.5]).quantile(1 - RECALL)
        return [(weight, first.bias - weight @ mean), (last.weight.clone(), last.bias - threshold)]


def main() -> None:
    """Replace the shipped calibration."""
    parser = argparse.ArgumentParser(prog="python -m release.calibrate", description=__doc__)
    parser.add_argument("scans", nargs="+", type=Path, help="CT scans that are not held out")
    scans = parser.parse_args().scans
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the hooks record one window at a time
    config = load_config("inference", ())
    pipeline = config.get_parsed_content("pipeline")
    pipeline.network.load_state_dict(read_torch_file(Path(config.get_parsed_content("weights"))))
    ranges, features, probabilities = record_features(pipeline, scans)
    gate = fit_gate(features, probabilities)
    ranges["gate_hidden"] = measure_range(nn.functional.linear(features, *gate[0]).relu_())
    torch.save(Calibration(network_sha256=hash_network(pipeline.network), ranges=ranges, gate=gate), CALIBRATION_PATH)


if __name__ == "__main__":
    main()
