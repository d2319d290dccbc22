"""The commands and code in the docs, run verbatim in a new environment."""

import os
import re
import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest
from bundle import HILUM_BOUNDS_MM, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND_PATTERN = re.compile(
    r"^(?: {4})?((?:python|airway-ct|\w+=1 torchrun|make|pip|export|cp) (?:.*\\\n)*.*)$", re.MULTILINE
)
TRAINING_PATTERN = re.compile(r"airway-ct train|configs/train\.json(?!.*evaluate)", re.DOTALL)
SHORT_TRAINING_FLAGS = (
    " --epochs 1 --steps_per_epoch 2 --batch_size 2 --patch_size 16 --val_interval 0 --learning_rate 1e-6"
)
# Maps each command pattern to the test that covers it, or to the reason why it cannot be tested.
SKIPPED_COMMANDS = {
    r"^make test": "this suite",
    r"^make demo": "test_real_scans.py",
    r"^make monai-label": "test_monai_label.py",
    r"^make benchmark": "test_real_scans.py, without the timings",
    r"^make gpu-check": "test_gpu_check.py, on a CPU",
    r"^make release": "test_release.py",
    r"^airway-ct view": "test_viewer_in_browser.py; it runs until it is interrupted",
    r"^pip install": "test_installed.py",
    r"onnx_export": "test_zoo.py, with the extra",
    r"naviairway\.json": "test_papers.py, at a size that a CPU can train",
    r"replay_buffer\.json": "test_replay_buffer.py, with small buffers",
    r"^cp runs/final/": "it copies the result of a `replay_buffer.json` run",
    r"verify_metadata": "it needs the zoo's schema from the network",
}


def find_commands(page):
    """Return the shell commands in the code blocks of `page`, except `SKIPPED_COMMANDS`."""
    text = page.read_text(encoding="utf-8")
    blocks = "\n".join(re.findall(r"^```\n.*?^```|^ {4}[^\n]*", text, re.MULTILINE | re.DOTALL))
    commands = COMMAND_PATTERN.findall(blocks)
    return [command for command in commands if not any(re.search(pattern, command) for pattern in SKIPPED_COMMANDS)]


def test_every_link_has_existing_file_and_heading():
    for page in PAGES:
        for relative_path, heading in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            target = page.parent / relative_path if relative_path else page
            assert target.exists(), f"{page.name} links to {relative_path}"
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.fixture(scope="module")
def placeholder_directory(simulate_once, tmp_path_factory):
    """A file or directory for each placeholder in the docs."""
    directory = tmp_path_factory.mktemp("inputs")
    for name, seed in (("chest", 3_000_000), ("other", 3_000_001)):
        scan = simulate_once(seed, HILUM_BOUNDS_MM)
        scan_placeholders, label_placeholders = (
            ("SCAN", "SCANS", "LABELLED/images", "TEST_SET/images"),
            ("MASK", "LABELS", "P", "R"),
        )
        volumes = {
            scan_placeholders: scan.hu,
            (*label_placeholders, "LABELLED/labels", "TEST_SET/labels"): scan.label.astype(np.uint8),
        }
        for names, voxels in (volumes if name == "chest" else {("UNLABELLED",): scan.hu}).items():
            for subdirectory in names:
                (directory / subdirectory).mkdir(parents=True)
                nib.save(nib.Nifti1Image(voxels, scan.affine), directory / subdirectory / f"{name}.nii")
    nib.save(nib.load(directory / "SCAN" / "chest.nii"), directory / "scan.nii.gz")
    return directory


@pytest.fixture
def run_shell(environment, checkout, placeholder_directory, tmp_path):
    """A function that runs a shell command in a copy of the checkout, asserts success, and returns its stdout."""
    clone = shutil.copytree(checkout, tmp_path / "clone", ignore=shutil.ignore_patterns(".git"))
    shutil.copytree(placeholder_directory, clone, dirs_exist_ok=True)
    env_vars = environment.env_vars | {"PATH": os.pathsep.join([str(environment.bin_dir), os.environ["PATH"]])}

    def run_command(command):
        process = subprocess.run(["bash", "-c", command], cwd=clone, env=env_vars, capture_output=True, text=True)
        assert process.returncode == 0, f"{command}\n{process.stdout}{process.stderr}"
        return process.stdout

    run_command.directory = clone
    return run_command


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if find_commands(page)], ids=lambda page: page.name)
def test_commands_on_page_run_in_order(page, run_shell):
    (run_shell.directory / "runs" / "mine").mkdir(parents=True)
    if page.name == "scoring.md":  # its commands evaluate the run that training.md creates
        shutil.copy(ROOT / "models" / "model.pt", run_shell.directory / "runs" / "mine")
    for command in find_commands(page):
        if "-m benchmarks." in command:  # a full benchmark can take hours
            assert "usage:" in run_shell(re.match(r"python -m \S+", command)[0] + " --help")
        elif TRAINING_PATTERN.search(command):
            # A few steps from scratch would give a teacher that predicts no foreground.
            weights_flag = "" if re.search("--weights|--fine-tune", command) else " --weights models/model.pt"
            if not re.search("--output_dir| -o ", command):
                default_run_name = "teacher-student" if "semi_supervised" in command else "simulation"
                shutil.rmtree(run_shell.directory / "runs" / default_run_name, ignore_errors=True)
            assert "Training is done" in run_shell(command + SHORT_TRAINING_FLAGS + weights_flag)
        else:
            run_shell(command)


@pytest.mark.slow
def test_python_example_runs(run_shell):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.DOTALL)
    (run_shell.directory / "example.py").write_text(code)
    output = run_shell("python example.py")
    assert "RMB" in output and "Start in the trachea" in output
    assert (run_shell.directory / "results" / "scan" / "report.html").exists()
