"""Only the runner's adapter may inspect the call stack. All other modules receive a `RunContext` as an argument."""

import ast

import pytest
from bundle import ROOT

FRAME_NAMES = {
    *("currentframe", "_getframe", "_current_frames", "getouterframes", "walk_stack", "extract_stack"),
    *("f_back", "f_locals", "f_globals", "tb_frame"),
}


def inspects_call_stack(source):
    """Return whether the Python `source` imports or accesses an API for stack frames."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="inspect"), attr="stack" | "trace"):
                return True
            case ast.ImportFrom(module="inspect", names=names) if {"stack", "trace"} & {item.name for item in names}:
                return True
            case ast.Attribute(attr=name) | ast.alias(name=name) if name in FRAME_NAMES:
                return True
    return False


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sys._getframe(1)", True),
        ("inspect.stack()", True),
        ("from inspect import stack", True),
        ("from inspect import currentframe as get_frame", True),
        ("np.stack(inspect.signature(run).parameters)", False),
    ],
)
def test_detector_recognizes_frame_access(source, expected):
    assert inspects_call_stack(source) == expected


def test_only_runner_adapter_inspects_call_stack():
    paths = [path for path in (ROOT / "scripts").rglob("*.py") if inspects_call_stack(path.read_bytes())]
    assert paths == [ROOT / "scripts" / "workflows" / "runner.py"]
