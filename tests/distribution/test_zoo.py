"""MONAI's bundle tools on the unpacked release zip, from another directory, in a new environment."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from bundle import SHARED_DATA, build_component

from release.__main__ import BUNDLE_NAME
from scripts.context import RunContext
from scripts.networks.weights import load_weights

pytestmark = pytest.mark.slow
DYNAMIC_SHAPES = {"dynamic_shapes": {"windows": {0: "batch", 2: "x", 3: "y", 4: "z"}}}


@pytest.fixture
def run_python(environment, bundle_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: environment.run_program("python", *arguments, PYTHONPATH=bundle_dir, TMPDIR=tmp_path)


@pytest.fixture
def run_bundle_tool(run_python, bundle_dir):
    files = [f"--meta_file={bundle_dir}/configs/metadata.json", f"--config_file={bundle_dir}/configs/inference.json"]
    return lambda name, *flags: run_python("-m", "monai.bundle", name, "--net_id=network_def", *files, *flags)


@pytest.fixture(scope="module")
def windows_and_logits(chest_file):
    """A window of inference at the trachea and a batch of another size, each with the eager network's logits."""
    scan = next(SHARED_DATA.glob("ct/lidc-0001.nii.gz"), chest_file)
    network, recorded_windows = build_component("network_def").eval(), []
    load_weights(network, build_component("weights"), RunContext({}))

    class Recorder(torch.nn.Module):
        def forward(self, windows):
            recorded_windows.append(windows[:1].as_subclass(torch.Tensor).clone())
            if len(recorded_windows) == 6:
                raise InterruptedError
            return torch.zeros_like(windows)

    inferer = build_component("inferer")
    inferer.batch_size = 1  # concurrent windows would be recorded in no fixed order
    with pytest.raises(InterruptedError):
        inferer(build_component("preprocessing")({"image": str(scan)})["image"][None], Recorder())
    with torch.no_grad():
        window = max(recorded_windows, key=lambda window: network(window[:, :, 8:56, 16:48]).argmax(1).sum())
        return [(batch, network(batch)) for batch in (window, torch.cat([window, window.flip(2)])[:, :, 8:56, 16:48])]


def assert_same_probabilities(logits, expected):
    assert (expected.argmax(1) == 1).sum() > 500, "the window must contain airway"
    difference = (torch.as_tensor(logits).softmax(1) - expected.softmax(1)).abs().max()
    print(f"largest difference in probability: {difference:.1e}")
    assert difference < 1e-4


def test_network_matches_metadata(run_bundle_tool):
    assert "verified with no error" in run_bundle_tool("verify_net_in_out")


def test_workflows_have_required_properties_and_load_returns_trained_network(
    run_python, bundle_dir, windows_and_logits
):
    torch.save(windows_and_logits[0][0], "window.pt")
    code = f"""
import torch
from monai.bundle import ConfigWorkflow, load
root = {str(bundle_dir)!r}
for name, kind in (("train", "train"), ("inference", "infer")):
    workflow = ConfigWorkflow(f"{{root}}/configs/{{name}}.json", workflow_type=kind)
    workflow.initialize()
    assert workflow.check_properties() == [] and workflow.bundle_root == root
network = load({BUNDLE_NAME!r}, bundle_dir={str(bundle_dir.parent)!r}).eval()
torch.save(network(torch.load("window.pt")).detach(), "logits.pt")
"""
    run_python("-c", code)
    assert_same_probabilities(torch.load("logits.pt"), windows_and_logits[0][1])
    assert not Path("runs").exists() and not Path("output").exists()


def test_torchscript_matches_eager_at_any_size(run_bundle_tool, bundle_dir, windows_and_logits):
    run_bundle_tool("ckpt_export", f"--ckpt_file={bundle_dir}/models/model.pt", "--filepath=model.ts")
    network = torch.jit.load("model.ts", _extra_files=(extra_files := {"metadata.json": ""}))
    assert json.loads(extra_files["metadata.json"]) == json.loads(
        (bundle_dir / "configs" / "metadata.json").read_bytes()
    )
    for windows, expected in windows_and_logits:
        assert_same_probabilities(network(windows).detach(), expected)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_onnx_matches_eager(
    is_dynamic, environment, wheel, run_python, run_bundle_tool, bundle_dir, windows_and_logits
):
    environment.install_packages(f"airway-ct[onnx] @ {wheel.as_uri()}")
    flags = ["--use_trace=True", f"--converter_kwargs={DYNAMIC_SHAPES}"] * is_dynamic
    run_bundle_tool("onnx_export", f"--ckpt_file={bundle_dir}/models/model.pt", "--filepath=model.onnx", *flags)
    for external_data in Path().glob("*.data"):  # the model must not depend on external data
        external_data.unlink()
    code = "import numpy as n, onnxruntime as o; s = o.InferenceSession('model.onnx'); "
    for windows, expected in windows_and_logits[: 1 + is_dynamic]:
        np.save("in.npy", windows.contiguous().numpy())
        run_python("-c", code + "n.save('out.npy', s.run(None, {'windows': n.load('in.npy')})[0])")
        assert_same_probabilities(np.load("out.npy"), expected)
