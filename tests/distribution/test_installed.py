"""The pip package in a new environment, used from a directory that has a `scripts` package of its own."""

import json
import os
import shlex
import signal
import subprocess
import zipfile
from email import message_from_bytes
from pathlib import Path

import numpy as np
import pytest
from bundle import ROOT, compute_dice, get_config_file, read_result, read_summary
from small_chest import get_true_lumen, save_scan

from scripts import __version__

pytestmark = pytest.mark.slow
RUNNER_COMMAND = ("python", "-m", "monai.bundle", "run", "--config_file")
SHORT_TRAINING_OPTIONS = {
    "patch_size": 16,
    "batch_size": 2,
    "steps_per_epoch": 2,
    "val_interval": 0,
    "learning_rate": 1e-6,
}
SHORT_FLAGS = [f"--{name}={value}" for name, value in SHORT_TRAINING_OPTIONS.items()]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "__init__.py").write_text("raise RuntimeError('the user has scripts too')")
    monkeypatch.chdir(tmp_path)


def test_wheel_contains_one_package_with_data_and_licenses(wheel, checkout):
    with zipfile.ZipFile(wheel) as archive:
        member_names, dist_info = set(archive.namelist()), f"airway_ct-{__version__}.dist-info"
        metadata = message_from_bytes(archive.read(f"{dist_info}/METADATA"))
    tracked_files = subprocess.check_output(["git", "-C", checkout, "ls-files"], text=True).splitlines()
    expected_names = {name.replace("scripts", "airway_ct", 1) for name in tracked_files if name.startswith("scripts/")}
    expected_names |= {f"airway_ct/bundle/{name}" for name in tracked_files if name.startswith(("configs/", "models/"))}
    assert {name for name in member_names if not name.startswith(dist_info)} == expected_names - {
        "airway_ct/export/report/vendor/rebuild.sh"
    }
    assert {
        f"{dist_info}/licenses/LICENSE",
        f"{dist_info}/licenses/docs/data_license.txt",
        "airway_ct/py.typed",
    } <= member_names
    assert set(metadata.get_all("Provides-Extra")) == {"itk", "tensorboard", "dicom-seg", "onnx"}
    assert not [line for line in metadata.get_all("Requires-Dist") if "==" in line.partition(";")[0]]


def test_installed_cli_matches_runner_which_reuses_its_results(environment, hilum_file):
    target = "--targets=RAS:-37,-22,-45"
    output = environment.run_program("airway-ct", "segment", hilum_file, "-o", "cli", target)
    assert "[1/1] chest" in output and "Warning" not in output and "INFO" not in output
    working_dir = Path.cwd()
    for name in ("cli", "runner"):
        environment.run_program(
            *RUNNER_COMMAND,
            get_config_file("inference"),
            "--dataset_dir",
            hilum_file,
            "--output_dir",
            working_dir / name,
            target,
            cwd=ROOT,
        )
    assert read_summary(working_dir / "cli")["chest"]["kept"] == "yes"
    cli_files, runner_files = (
        {path.name: path.read_bytes() for path in Path(name, "chest").iterdir()} for name in ("cli", "runner")
    )
    assert cli_files == runner_files
    assert {"airway.nii.gz", "tree.json", "routes.json", "report.html"} <= cli_files.keys()

    code = "import airway_ct, sys; airway_ct.Segmenter().segment(sys.argv[1], tree=False).save('api', ['mask'])"
    environment.run_program("python", "-c", code, hilum_file)
    assert compute_dice(read_result(working_dir / "api")[0], read_result(working_dir / "cli" / "chest")[0]) == 1


def test_roadmap_and_score_run_and_missing_extra_is_reported(environment):
    save_scan(Path("mask.nii"), get_true_lumen().astype(np.uint8))
    environment.run_program(
        "python", "-m", "airway_ct", "roadmap", "mask.nii", "-o", "$out#1", "--outputs", "tree,stl,glb,labels,curves"
    )
    environment.run_program("airway-ct", "score", "$out#1", "mask.nii", "-o", "1.10")
    assert Path("1.10", "scores.csv").exists()
    Path("a.mha").write_text("TransformMatrix = 1 0 0 0 1 0 0 0 1\nElementSpacing = 1 1 1\nElementDataFile = LOCAL\n")
    [line] = environment.run_program("airway-ct", "score", "a.mha", "a.mha", expect_failure=True).splitlines()[-1:]
    assert line.startswith("error: ") and line.endswith('pip install "itk-io<6"')


def test_training_resumes_alternately_in_package_and_bundle(environment, chest_file):
    """Uses spawned workers, as on Windows and macOS, and dilations that need an overlay with `scripts.` targets."""
    run_dir, weights = Path("run").absolute(), Path("run", "model.pt").absolute()
    dilations_override, spawn_override = (
        "network_def::dilations=[0,2,3]",
        "train::dataloader::multiprocessing_context=spawn",
    )
    cli_arguments = [
        "train",
        "--fine-tune",
        "-o",
        run_dir,
        *SHORT_FLAGS,
        "--workers",
        1,
        "--set",
        dilations_override,
        "--set",
        spawn_override,
    ]
    output = environment.run_program("airway-ct", *cli_arguments, "--epochs", 1)
    assert "pip install tensorboard" in output
    suggested_flags = shlex.split(output.partition("add: ")[2].splitlines()[0])
    assert suggested_flags == ["--weights", str(weights), "--overlay", str(run_dir / "overlay.json")]
    overlay_text = (run_dir / "overlay.json").read_text()

    runner_arguments = [
        f"--output_dir={run_dir}",
        f"--weights={ROOT / 'models' / 'model.pt'}",
        *SHORT_FLAGS,
        "--workers=0",
        f"--{dilations_override}",
    ]
    output = environment.run_program(
        *RUNNER_COMMAND, get_config_file("train"), *runner_arguments, "--epochs=2", "--resume=True", cwd=ROOT
    )
    assert "Resuming after epoch 1" in output and (run_dir / "overlay.json").read_text() == overlay_text
    assert "Resuming after epoch 2" in environment.run_program(
        "airway-ct",
        *cli_arguments,
        "--epochs",
        3,
        "--workers",
        0,
        "--resume",
        "--set",
        spawn_override.replace("spawn", "null"),
    )

    segment_arguments = ["segment", chest_file, "--outputs", "mask"]
    assert f"add --overlay {run_dir / 'overlay.json'}" in environment.run_program(
        "airway-ct", *segment_arguments, *suggested_flags[:2], expect_failure=True
    )
    environment.run_program("airway-ct", *segment_arguments, *suggested_flags)
    options = [
        f"--dataset_dir={chest_file}",
        f"--output_dir={run_dir.parent / 'output'}",
        "--outputs=mask",
        *suggested_flags[:2],
    ]
    environment.run_program(
        *RUNNER_COMMAND, json.dumps([get_config_file("inference"), suggested_flags[3]]), *options, cwd=ROOT
    )
    assert read_summary(Path("output"))["chest"]["kept"] == "yes"


@pytest.mark.skipif(os.name == "nt", reason="signals a process group")
def test_sigint_stops_training_and_workers_without_traceback(environment):
    with subprocess.Popen(
        [environment.bin_dir / "airway-ct", "train", *SHORT_FLAGS, "--workers=1", "--epochs=50"],
        env=environment.env_vars,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs inherit SIG_IGN
    ) as process:
        next(line for line in process.stdout if "loss" in line)
        os.killpg(process.pid, signal.SIGINT)
        remaining_output = process.stdout.read()
    assert process.returncode == 130 and "Traceback" not in remaining_output and "interrupted" in remaining_output


@pytest.mark.parametrize("source", ["git", "editable"])
def test_git_and_editable_installs_include_configs_and_weights(source, environment, checkout, wheel, hilum_file):
    reinstall_flags = ("--no-deps", "--force-reinstall")
    environment.install_packages(
        *reinstall_flags, *([f"git+{checkout.as_uri()}"] if source == "git" else ["-e", checkout])
    )
    try:
        code = "import airway_ct, importlib.util as u; print(airway_ct.bundle_root(), *map(u.find_spec, %r))"
        root, *specs = environment.run_program(
            "python", "-I", "-c", code % ["scripts", "configs", "models", "tests"]
        ).rsplit(maxsplit=4)
        assert specs == ["None"] * 4 and Path(root).is_relative_to(
            environment.bin_dir.parent if source == "git" else checkout
        )
        assert environment.run_program("airway-ct", "--version") == f"airway-ct {__version__}\n"
        environment.run_program("airway-ct", "segment", hilum_file, "-o", "out")
        assert Path("out", "chest", "report.html").exists()
    finally:
        environment.install_packages(*reinstall_flags, wheel)
