"""The `airway-ct` command, run from the checkout. test_installed.py runs it as pip installs it."""

import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from bundle import ROOT, get_config_file, read_result, read_summary, run_bundle
from monai.bundle import ConfigParser
from small_chest import AFFINE, get_fast_options, get_true_lumen, run_inference, save_scan

import scripts
from scripts import api
from scripts.cli import main, workflow
from scripts.cli.arguments import COMMANDS, FLAGS, parse_arguments
from scripts.errors import MissingDependencyError
from scripts.io.scan import read_scan

TARGET_POINT = "-60,-12,-300"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fast_flags(tmp_path):
    options = get_fast_options(tmp_path)
    flags = [f"--{name}={options.pop(name)}" for name in ("weights", "outputs")]
    return flags + [f"--set={config_id}={json.dumps(value)}" for config_id, value in options.items()]


def get_error_line(capsys, *arguments):
    with pytest.raises(SystemExit) as error:
        main(arguments)
    assert error.value.code
    [line] = (error.value.code if isinstance(error.value.code, str) else capsys.readouterr().err).splitlines()
    return line


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], *([name, "--help"] for name in COMMANDS)])
def test_help_and_version_import_only_standard_library(arguments):
    output = subprocess.check_output([sys.executable, "-S", "-m", "scripts", *arguments], cwd=ROOT, text=True)
    assert ("usage: airway-ct" if "--help" in arguments else f"airway-ct {scripts.__version__}\n") in output


def test_package_exports_api():
    assert set(scripts.__all__) == {*api.__all__, "InputError", "__version__"}
    assert all(hasattr(scripts, name) for name in scripts.__all__) and not hasattr(scripts, "undefined")


@pytest.mark.slow
def test_workflows_package_imports_training_only_on_first_use():
    program = """
import sys
from scripts import workflows
workflows.launch_workflow, workflows.SegmentWorkflow, workflows.Replanner
assert not {"scripts.workflows.train", "scripts.data", "scripts.simulation.scans"} & sys.modules.keys()
assert all(callable(getattr(workflows, name)) for name in workflows.__all__) and not hasattr(workflows, "undefined")
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_sets_config_id(name):
    _, configs, inputs, flags = COMMANDS[name]
    config_ids = {FLAGS[flag].get("dest", flag.replace("-", "_")) for flag in flags.split()} - {"overrides"}
    config_ids = {"weights" if config_id == "fine_tune" else config_id for config_id in config_ids}
    assert {*config_ids, *inputs, "output_dir"} <= ConfigParser.load_config_files(
        list(map(get_config_file, configs))
    ).keys()


def test_cli_and_runner_results_are_identical_and_mutually_reusable(tmp_path, fast_flags, capsys, recwarn):
    scan = save_scan(tmp_path / "chest.nii")
    flags = [
        "--outputs",
        "mask,tree",
        "--targets",
        TARGET_POINT,
        "--coordinates",
        "RAS",
        "--scope_mm",
        "3",
        "--threshold=.6",
    ]
    main(["segment", str(scan), "-o", "cli", *fast_flags, *flags])
    output = capsys.readouterr()
    assert output.out.startswith("[1/1] chest") and "config" not in output.err
    assert not [warning for warning in recwarn if "config" in str(warning.message)]
    options = {
        "outputs": ("mask", "tree"),
        "targets": TARGET_POINT,
        "coordinates": "RAS",
        "scope_mm": 3,
        "threshold": 0.6,
    }
    assert run_inference(scan, tmp_path / "runner", **options)[0] == []
    assert "routes.json" in read_files("cli/chest") and read_files("cli/chest") == read_files("runner/chest")
    assert run_inference(scan, tmp_path / "cli", **options)[1]["chest"]["kept"] == "yes"
    main(["segment", str(scan), "-o", "runner", *fast_flags, *flags])
    assert read_summary(tmp_path / "runner")["chest"]["kept"] == "yes"


def test_roadmap_and_score_match_runner(tmp_path):
    save_scan(tmp_path / "mask.nii", get_true_lumen().astype(np.uint8))
    main(["roadmap", "mask.nii", "-o", "cli", "--outputs", "tree", "--targets", f"RAS:{TARGET_POINT}"])
    run_bundle("roadmap", dataset_dir="mask.nii", output_dir="runner", outputs="tree", targets=f"RAS:{TARGET_POINT}")
    assert "routes.json" in read_files("cli/mask") and read_files("cli/mask") == read_files("runner/mask")
    main(["score", "cli", "mask.nii", "-o", "@cli#1"])
    run_bundle("score", prediction="cli", reference="mask.nii", output_dir="scores")
    assert "scores.csv" in read_files("scores") and read_files("scores") == read_files("@cli#1")


@pytest.mark.parametrize(
    "name", ["1.10", "scan#2", "@x", "$x", "%x", "a,b", "None", "-1", "$'é'+@dataset_dir", "a_b=c"]
)
def test_path_reaches_components_verbatim(name, capsys):
    paths = "[@dataset_dir, @output_dir + '/x', @weights, @targets]"
    workflow_stub = {"_target_": "types.SimpleNamespace", "run": f"$lambda: print({paths})"}
    flags = ["-o", name, "--weights", name, "--targets", name, "--targets", TARGET_POINT]
    main(["segment", *flags, "--set", f"workflow={json.dumps(workflow_stub)}", "--", name])
    assert capsys.readouterr().out == f"{[name, name + '/x', name, [name, TARGET_POINT]]}\n"


def test_paths_with_config_syntax_are_read_and_written(tmp_path, fast_flags):
    save_scan(tmp_path / "$scan#2" / "a.nii")
    (tmp_path / "empty.pt").rename(tmp_path / "@w#1")
    (tmp_path / "$t#.csv").write_text(f"r,a,s\n{TARGET_POINT}\n")
    main(["segment", "$scan#2", "-o", "%1.10#", *fast_flags, "--weights", "@w#1", "--targets", "$t#.csv"])
    assert (tmp_path / "%1.10#" / "a" / "routes.json").exists()


def test_overlays_apply_in_order_before_flags(tmp_path, fast_flags):
    (tmp_path / "custom.yaml").write_text("inferer#batch_size: 3\nthreshold: 0.7\nhu_offset: 5\n")
    overlays = ["--overlay", "dense", "--overlay", "custom.yaml"]
    main(["segment", str(save_scan(tmp_path / "a.nii")), *fast_flags, *overlays, "--hu-offset", "-1"])
    settings = read_result(tmp_path / "output" / "a")[2]["settings"]
    assert (settings["inferer"]["dense"], settings["inferer"]["batch_size"]) == (True, 3)
    assert (settings["threshold"], settings["hu_offset"]) == (0.7, -1)


def test_training_flags_map_to_config_options():
    request = parse_arguments(
        ["train", "--resume", "data", "--fine-tune", "--loss", "dice_loss", "--set", "augment=false"]
    )
    assert request.options == {"resume": True, "dataset_dir": "data", "weights": str(ROOT / "models" / "model.pt")}
    assert request.overrides == {"loss": "@dice_loss", "augment": False}
    assert parse_arguments(["train", "--weights", "custom.pt", "--fine-tune"]).options["weights"] == "custom.pt"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "required: COMMAND"),
        ("segment", "required: SCAN; see airway-ct segment --help"),
        ("segment a b", "unexpected b"),
        ("segment a --treshold 1", "unexpected --treshold"),
        ("segment a --threshold $1", "invalid number"),
        ("segment a --threshold 5", "threshold: must be a number from"),
        ("segment a --scope-mm -1", "scope_mm: must be a diameter"),
        ("segment a --output-dir=", "invalid path"),
        ("segment a --device $1/0", "$1/0 cannot be used"),
        ("segment a --outputs mask,unknown", "'unknown' is not one of"),
        ("segment nonexistent", "nonexistent"),
        ("segment a --set window", "is not ID=VALUE"),
        ("segment a --set inferer#windw=1", "no such option; did you mean --set inferer::window?"),
        ("segment a --set namer::segment_margn=2", "did you mean --set namer::segment_margin?"),
        ("segment a --set handlers=[]", "handlers: applies only to hosts"),
        ("segment a --set inferr::window=1", "--set inferr::window: the config has no such block"),
        ("segment a --set threshold=@nonexistent", "`@nonexistent` is not defined"),
        ("segment a --set network_def::norm=unknown", "norm must be"),
        ("segment a --overlay nonexistent", "no such file"),
        ("segment a --overlay malformed.json", "malformed.json: is not an overlay"),
        ("segment a --overlay evaluate", "evaluate.json: is not an overlay"),
        ("roadmap nonexistent", "nonexistent"),
        ("score nonexistent nonexistent", "nonexistent"),
        ("train --epochs 0", "epochs: must be"),
        ("evaluate nonexistent", "nonexistent"),
    ],
)
def test_invalid_input_gives_one_line_error(arguments, expected, capsys):
    Path("malformed.json").write_text("{")
    line = get_error_line(capsys, *arguments.split())
    assert line.startswith("error: ") and expected in line


def test_keyboard_interrupt_prints_no_traceback(monkeypatch, capsys):
    def raise_interrupt(request, **_):
        raise KeyboardInterrupt

    monkeypatch.setattr(workflow, "run_request", raise_interrupt)
    with pytest.raises(SystemExit) as error:
        main(["train"])
    assert error.value.code == 130 and capsys.readouterr().err.strip() == "interrupted"


def test_missing_itk_fails_case_with_install_command(tmp_path, fast_flags, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "itk", None)
    Path("scans").mkdir()
    Path("scans/a.mha").write_text(
        "TransformMatrix = 1 0 0 0 1 0 0 0 1\nElementSpacing = 1 1 1\nElementDataFile = LOCAL\n"
    )
    save_scan(tmp_path / "scans" / "b.nii")
    assert get_error_line(capsys, "segment", "scans", *fast_flags).endswith('not installed: pip install "itk-io<6"')
    assert [row["status"] for row in read_summary(tmp_path / "output").values()] == ["failed", "segmented"]
    with pytest.raises(MissingDependencyError):
        read_scan("scans/a.mha")
    Path("labels").mkdir()
    nib.save(nib.Nifti1Image(get_true_lumen().astype(np.uint8), AFFINE), "labels/a.nii")
    Path("list.json").write_text(json.dumps({"training": [{"image": "scans/a.mha", "label": "labels/a.nii"}]}))
    with pytest.raises(SystemExit, match="pip install"):  # a missing reader must not give a score of zero
        main(["evaluate", "list.json"])
