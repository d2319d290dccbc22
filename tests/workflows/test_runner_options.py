"""How options given to MONAI's bundle runner reach the workflow."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from bundle import ROOT, get_config_file, run_bundle
from small_chest import save_scan
from workflow_helpers import RIGHT_LOWER_MM, format_target, read_json, run_roadmap, save_mask


def resolve_under_runner(*config_names, reference="@context", **options):
    """Run the configs with a stub workflow, and return the value that `reference` gives it."""
    values = []

    class RecordingWorkflow:
        def __init__(self, value):
            self.value = value

        def run(self):
            values.append(self.value)

    run_bundle(*config_names, workflow={"_target_": RecordingWorkflow, "value": reference}, **options)
    return values[0]


@pytest.fixture
def print_path_options(monkeypatch, capsys):
    """A function that runs `python -m monai.bundle` in this process, and returns the resolved paths as printed."""

    def run_command(*arguments, entry_point="run"):
        paths = "[@dataset_dir, @output_dir + '/x', @weights, @targets]"
        workflow = {"_target_": "types.SimpleNamespace", "run": f"$lambda: print({paths})"}
        command = [entry_point, "--config_file", get_config_file("inference"), "--workflow", repr(workflow), *arguments]
        monkeypatch.setattr(sys, "argv", ["monai.bundle", *command])
        runpy.run_module("monai.bundle", run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1]

    return run_command


@pytest.mark.parametrize("path", ["scan#2", "/data/scan#2", "1.10", "2024_01", "None", "a,b", "[1]", "é (x)", "a::b"])
def test_path_option_reaches_components_verbatim(path, print_path_options):
    options = ["--dataset_dir", path, f"--output-dir={path}", "--weights", path]
    assert print_path_options(*options) == str([path, path + "/x", path, None])


@pytest.mark.parametrize(
    ("text", "expected"), [("t#2.csv", "t#2.csv"), ("1.10", "1.10"), ("LPS:1,2,3", "LPS:1,2,3"), ("[1,2,3]", [1, 2, 3])]
)
def test_targets_are_verbatim_unless_they_are_a_list(text, expected, print_path_options):
    assert print_path_options("--targets", text).endswith(f", {expected!r}]")


def test_run_workflow_entry_point_also_keeps_paths_verbatim(print_path_options):
    assert "'scan#2'" in print_path_options("--dataset_dir", "scan#2", entry_point="run_workflow")


def test_path_option_without_value_is_rejected(print_path_options):
    with pytest.raises(SystemExit, match="--output_dir: needs a path"):
        print_path_options("--output_dir")


def test_path_from_python_is_verbatim_and_expression_is_evaluated():
    options = {"dataset_dir": "/data/scan#2", "output_dir": "$@dataset_dir + '/out'"}
    paths = resolve_under_runner("inference", reference=["@dataset_dir", "@output_dir"], **options)
    assert paths == ["/data/scan#2", "/data/scan#2/out"]


@pytest.mark.parametrize(
    ("config_names", "option", "message"),
    [
        (["inference"], "treshold", "--treshold: no such option; did you mean --threshold?"),
        (["inference"], "output", "--output: no such option; did you mean --outputs?"),
        (["inference"], "qqq", "--qqq: no such option"),
        (["inference"], "inferer#windw", "--inferer::windw: no such option; did you mean --inferer::window?"),
        (["inference"], "inferer::dens", "did you mean --inferer::dense?"),
        (["inference"], "inferer::leak_guard::neck_search", "did you mean --inferer::leak_guard::neck_search_mm?"),
        (["inference"], "connectivity::gap_cots", "did you mean --connectivity::gap_cost?"),
        (["inference"], "displayable_configs::thresh", "did you mean --displayable_configs::threshold?"),
        (["inference"], "namer::segment_margn", "did you mean --namer::segment_margin?"),
        (["roadmap"], "planner::max_route", "did you mean --planner::max_routes?"),
        (["train", "semi_supervised"], "epoch", "did you mean --epochs?"),
    ],
)
def test_misspelled_option_is_rejected_with_closest_name(config_names, option, message):
    with pytest.raises(SystemExit) as error:
        resolve_under_runner(*config_names, **{option: 1})
    assert error.value.code.endswith(message) and "\n" not in error.value.code


def test_misspelled_option_in_args_file_is_rejected(tmp_path):
    (tmp_path / "args.json").write_text(json.dumps({"hu_ofset": 1}))
    with pytest.raises(SystemExit, match="did you mean --hu_offset"):
        resolve_under_runner("inference", args_file=tmp_path / "args.json")


def test_valid_options_are_accepted_and_appear_in_run_context():
    options = {
        "inferer#window": 96,
        "evaluator::amp": False,  # a parameter that the config does not list
        "preprocessing::transforms::1::_disabled_": True,
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "dataloader::pin_memory": False,  # accepted through **kwargs
        "custom": 0.7,
        "threshold": "@custom",
        "finalize": [],
        "meta_file": get_config_file("metadata"),
        "workflow_type": "infer",
    }
    context = resolve_under_runner("inference", "dense", **options)
    config = context.config
    assert (config["inferer"]["window"], config["inferer"]["dense"], config["threshold"]) == (96, True, "@custom")
    assert config["network_def"] == read_json(Path(get_config_file("inference")))["network_def"]
    assert context.under_runner


@pytest.mark.parametrize("config_name", ["inference", "roadmap"])
def test_parameters_not_listed_in_config_reach_their_components(config_name):
    options = {"namer::segment_margin": 2, "planner::max_routes": 5}
    transform = resolve_under_runner(config_name, reference="@roadmap", **options)
    assert (transform.namer.segment_margin, transform.planner.max_routes) == (2, 5)


def test_max_routes_override_changes_route_count(tmp_path, output_dir):
    mask, route_counts = save_mask(tmp_path / "a.nii"), []
    for max_routes in (1, 5):
        options = {"planner::max_routes": max_routes, "planner::max_extra_distance_mm": 500}
        run_roadmap(mask, output_dir, outputs="tree", targets=format_target(RIGHT_LOWER_MM), **options)
        route_counts.append(len(read_json(output_dir / "a" / "routes.json")["targets"][0]["routes"]))
    assert route_counts[0] == 1 < route_counts[1]


@pytest.mark.parametrize(
    ("option", "value", "config_id"),
    [
        ("handlers", [], "handlers"),
        ("evaluator::amp", True, "evaluator"),
        ("checkpointloader::path", "other.pt", "checkpointloader"),
        ("dataloader::num_workers", 2, "dataloader"),
        ("dataset::transform", [], "dataset::transform"),
    ],
)
def test_override_of_unused_engine_component_is_rejected(option, value, config_id, scan_dir, output_dir):
    with pytest.raises(SystemExit, match=f"^error: {config_id}: .*`evaluator`.*preprocessing"):
        run_bundle("inference", dataset_dir=save_scan(scan_dir / "a.nii"), output_dir=output_dir, **{option: value})
    assert not output_dir.exists()


@pytest.mark.slow
def test_host_program_still_flushes_its_files_at_exit(tmp_path):
    workflow = {"_target_": "types.SimpleNamespace", "run": "$lambda: None"}
    program = f"""
import monai.bundle
log = open({str(tmp_path / "log")!r}, "w")
def main():
    monai.bundle.run(config_file={get_config_file("inference")!r}, workflow={workflow!r})
    log.write("done")
main()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    assert (tmp_path / "log").read_text() == "done"
