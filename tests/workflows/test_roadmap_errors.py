"""Invalid input to `roadmap.json`."""

import json

import numpy as np
import pytest
from bundle import run_bundle
from small_chest import get_true_lumen, save_scan
from workflow_helpers import read_json, save_mask


def modify_saved_tree(edit_document):
    """Return an options builder whose input is the saved `tree.json` after `edit_document`."""

    def build_options(directory, case_dir):
        (directory / "edited_tree.json").write_text(json.dumps(edit_document(read_json(case_dir / "tree.json"))))
        return {"dataset_dir": directory / "edited_tree.json"}

    return build_options


def modify_saved_branch(**fields):
    """Return an options builder for the saved tree's first two branches, with `fields` set on the second."""
    return modify_saved_tree(lambda tree: tree | {"branches": [tree["branches"][0], tree["branches"][1] | fields]})


INVALID_OPTIONS = {
    "dataset_dir: is needed": lambda directory, case_dir: {"dataset_dir": None},
    "No such file": lambda directory, case_dir: {"dataset_dir": directory / "missing"},
    "no mask found": lambda directory, case_dir: {"dataset_dir": directory},
    "looks like a CT": lambda directory, case_dir: {"dataset_dir": save_scan(directory / "ct.nii")},
    "connected components": lambda directory, case_dir: {
        "dataset_dir": save_mask(directory / "mask.nii", get_true_lumen() * (np.arange(100) % 6 > 1))
    },
    "not an airway tree": lambda directory, case_dir: {
        "dataset_dir": save_mask(directory / "mask.nii", np.ones((30, 60, 30)))
    },
    "needs the mask's scan": lambda directory, case_dir: {"outputs": "preview"},
    "did you mean --targets": lambda directory, case_dir: {"target": "LPS:1,2,3"},
    "LPS or RAS": lambda directory, case_dir: {"targets": [1, 2, 3], "coordinates": "xyz"},
    "scope_mm": lambda directory, case_dir: {"scope_mm": -1},
    "lacks": lambda directory, case_dir: {"dataset_dir": case_dir / "routes.json"},
    "not a saved airway tree": modify_saved_tree(lambda tree: [tree]),
    "format version 2": modify_saved_tree(lambda tree: tree | {"format_version": 2}),
    "not in LPS": modify_saved_tree(lambda tree: tree | {"coordinate_system": "RAS"}),
    "out of order": modify_saved_branch(parent=1),
    "two or more points": modify_saved_branch(points=[]),
    "more than one branch is named": modify_saved_branch(name="trachea"),
    "a case's own directory": lambda directory, case_dir: {"output_dir": case_dir},
    "needs a point": lambda directory, case_dir: {"targets": True},
    "unknown name": modify_saved_branch(name="=cmd()"),
}


@pytest.mark.parametrize("cause", INVALID_OPTIONS)
def test_invalid_input_gives_one_line_error_and_no_result(cause, inference_dir, tmp_path):
    options = {"dataset_dir": inference_dir / "a", "output_dir": tmp_path / "out"}
    with pytest.raises(SystemExit, match=cause) as error:
        run_bundle("roadmap", **options | INVALID_OPTIONS[cause](tmp_path, inference_dir / "a"))
    assert "\n" not in error.value.code
    assert not list(tmp_path.glob("out/*/*.json"))
