"""`make gpu-check`, in its CPU form."""

import re
from functools import partial

import pytest

from benchmarks.gpu.__main__ import PARTS, main


def read_statuses(stdout):
    return re.findall(r"\| (passed|\*\*failed\*\*) \|", stdout)


@pytest.mark.slow
def test_every_part_passes_on_cpu_after_failed_part(tmp_path, monkeypatch, capsys):
    part_names = [name for name in PARTS if name != "torchrun_1"]  # it differs from torchrun_2 only on a GPU
    monkeypatch.setitem(PARTS, "broken", partial(PARTS["wang"], overlay="missing_overlay"))
    with pytest.raises(SystemExit, match=r"^failed: broken$"):
        main([str(tmp_path), "--device", "cpu", "--parts", "broken", *part_names])
    assert read_statuses(capsys.readouterr().out) == ["**failed**"] + ["passed"] * 14
    assert "missing_overlay.json" in (tmp_path / "broken.log").read_text()
    assert re.search(r"add: --weights \S+/training/model.pt\n", (tmp_path / "training.log").read_text())


@pytest.mark.slow
def test_missing_gpu_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="no usable GPU"):
        main([str(tmp_path)])
