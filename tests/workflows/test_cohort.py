"""The measurements of a result, and the cohort tables of an output directory."""

import csv
import json
import multiprocessing
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pytest
from bundle import read_result, read_summary
from small_chest import AFFINE, build_command, create_small_chest, get_true_lumen, run_inference, save_scan
from workflow_helpers import create_occluded_chest, read_files, read_json, run_roadmap, save_mask

from scripts.api import read_cohort, roadmap
from scripts.errors import InputError
from scripts.io.digest import hash_file
from scripts.io.masks import Mask
from scripts.io.oriented_scan import OrientedScan
from scripts.io.tables import read_table
from scripts.measurements.case_lungs import measure_lungs
from scripts.results import cohort, cohort_updates, writer
from scripts.results.case_directory import CaseDirectory
from scripts.results.cohort import CohortTables
from scripts.results.summary import Summary
from scripts.segmentation.lung_segmentation import Lungs
from scripts.utils.coordinates import Grid

TABLES = ("cohort.csv", "cohort_branches.csv", "index.html")
STORED_CASE = next((Path(__file__).parent.parent / "stored").rglob("airway.nii.gz")).parent
CHROMIUM = shutil.which("chromium")
INJECTION_NAME = "=1+1 <img src=x onerror=alert(1)>#?%20\"',$script"


@pytest.fixture(scope="module")
def measured_dir(tmp_path_factory):
    """The results of `../scans`: `a`, which has one occlusion, and `bad`, which is refused."""
    directory = tmp_path_factory.mktemp("cohort")
    save_scan(directory / "scans" / "a.nii", create_occluded_chest())
    (directory / "scans" / "bad.nii").write_text("not a scan")
    errors, _ = run_inference(directory / "scans", directory / "out", outputs="measurements,report")
    assert len(errors) == 1
    return directory / "out"


@pytest.fixture
def cohort_dir(measured_dir, tmp_path):
    return shutil.copytree(measured_dir, tmp_path / "out")


def read_cases(directory):
    return {row["case"]: row for row in read_table(directory / "cohort.csv")}


def read_lines(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def write_lines(path, lines):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(lines)


def copy_case(directory, name, **figures):
    """Copy the result `a` to `name`, with other `figures`."""
    path = shutil.copytree(directory / "a", directory / name)
    document, record = read_json(path / "measurements.json"), read_json(path / "airway.json")
    (path / "measurements.json").write_text(json.dumps(document | {"case": document["case"] | figures}))
    record["files_sha256"]["measurements.json"] = hash_file(path / "measurements.json")
    (path / "airway.json").write_text(json.dumps(record | {"input": {"path": f"{name}.nii", "digest": name}}))


def test_figures_match_phantom_and_unsupported_ones_are_null_with_caution(measured_dir):
    (case, refused), branches = read_cohort(measured_dir)
    assert (refused["case"], refused["status"], refused["airway_count"]) == ("bad", "refused", None)
    assert (case["airway_count"], case["occlusion_count"], case["pixel_mm"], case["slice_mm"]) == (13, 1, 2, 1)
    assert case["trachea_diameter_mm"] == pytest.approx(16, abs=0.5)
    assert case["lung_volume_ml"] == pytest.approx(2 * 80 * 78 * 164 / 1000, rel=0.03)
    is_low = (create_occluded_chest() < -950) & (read_result(measured_dir / "a")[0] == 0)  # lumen that the mask lacks
    assert case["laa950_percent"] == pytest.approx(100 * is_low[np.r_[4:44, 66:106]].sum() / (80 * 78 * 82), abs=0.05)
    assert case["noise_hu"] == pytest.approx(24 / 12**0.5, rel=0.2)  # uniform over 24 HU
    assert case["pi10_mm"] is case["wall_area_percent"] is case["airway_lung_ratio"] is None
    assert {"walls_not_measured", "thick_slices"} <= set(case["cautions"].split("; "))
    totals = read_json(measured_dir / "a" / "tree.json")["totals"]["tree"]
    assert case["total_length_mm"] == pytest.approx(totals["length_mm"] - totals["bridged_mm"], abs=0.1)
    assert 0.1 < read_result(measured_dir / "a")[2]["volume_ml"] - case["lumen_volume_ml"] < 1.5
    for name, records in (("cohort.csv", [case, refused]), ("cohort_branches.csv", branches)):
        expected = [{key: "" if value is None else str(value) for key, value in row.items()} for row in records]
        assert read_table(measured_dir / name) == expected


@pytest.mark.filterwarnings("ignore::scripts.api.CautionWarning")
def test_api_measures_with_ct_and_save_updates_tables(cohort_dir, tmp_path):
    mask = save_mask(tmp_path / "mask.nii", get_true_lumen()[:, :, 8:])
    result = roadmap(mask, ct=save_scan(tmp_path / "ct.nii", create_small_chest()[:, :, 8:]))
    figures = result.measurements["case"]
    assert figures["lung_volume_ml"] is figures["laa950_percent"] is figures["airway_lung_ratio"] is None
    result.save(cohort_dir / "cut", ["measurements"])
    assert read_json(cohort_dir / "cut" / "measurements.json") == result.measurements
    assert "lung_cut_off" in read_cases(cohort_dir)["cut"]["cautions"]
    with pytest.raises(InputError, match="no results"):
        read_cohort(tmp_path / "missing")
    with pytest.raises(SystemExit, match="measurements needs the mask's scan"):
        run_roadmap(mask, tmp_path / "other", outputs="measurements")


def test_slow_updates_are_coalesced_and_include_every_case(cohort_dir, monkeypatch):
    monkeypatch.setattr(cohort_updates, "MAX_IMMEDIATE_S", 0)
    is_due, updater = threading.Event(), cohort_updates.get_cohort_updater(cohort_dir)
    monkeypatch.setattr(threading.main_thread(), "join", lambda _: is_due.wait(60))
    for name in "bcd":
        copy_case(cohort_dir, name)
        assert not updater.request_update()
    thread, names = updater.waiting_thread, list(read_cases(cohort_dir))
    is_due.set()
    thread.join()
    assert names == ["a", "b", "bad"] and list(read_cases(cohort_dir)) == ["a", "b", "bad", "c", "d"]


@pytest.mark.skipif(sys.platform != "linux", reason="the test uses fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("uses_pool", [False, True])
def test_last_update_is_not_lost_when_process_ends(uses_pool, cohort_dir, monkeypatch):
    monkeypatch.setattr(cohort_updates, "DELAY_FACTOR", 1000)
    updater, context = cohort_updates.get_cohort_updater(cohort_dir), multiprocessing.get_context("fork")
    updater.duration_s = 1
    copy_case(cohort_dir, "b")
    if uses_pool:
        with context.Pool(1) as pool:  # terminates its workers
            pool.apply(updater.request_update)
    else:
        (process := context.Process(target=updater.request_update)).start()
        process.join(30)
    assert "b" in read_cases(cohort_dir)


def test_user_branch_cells_survive_update_while_case_is_recomputed(cohort_dir, measured_dir):
    header, first, *others = read_lines(path := cohort_dir / "cohort_branches.csv")
    write_lines(path, [[*header, "note"], [*first, "stenosis"], *others])
    expected = read_table(path)[0]
    with Summary(cohort_dir).edit_rows() as rows:
        rows["a"]["status"] = "pending"
    CaseDirectory(cohort_dir, "a").archive_result()
    assert not CohortTables(cohort_dir).update_files()
    shutil.copytree(measured_dir / "a", cohort_dir / "a")
    assert not CohortTables(cohort_dir).update_files()
    assert read_table(path)[0] == expected and len(read_table(path)) == 1 + len(others)


def test_replan_with_failed_measurements_reports_result_as_kept(cohort_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "measure_case", lambda *_: 1 / 0)
    files, scan = read_files(cohort_dir / "a"), save_scan(tmp_path / "other.nii")
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        run_roadmap(cohort_dir / "a", cohort_dir, outputs="measurements", ct=scan)
    assert read_files(cohort_dir / "a") == files and read_summary(cohort_dir)["a"]["kept"] == "yes"


@pytest.mark.slow
def test_failed_measurements_keep_other_outputs_and_are_retried(tmp_path, monkeypatch):
    scan, output_dir = save_scan(tmp_path / "a.nii"), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(writer, "measure_case", lambda *_: 1 / 0)
        (error,), _ = run_inference(scan, output_dir, outputs="measurements,report")
    assert "ZeroDivisionError" in error and read_summary(output_dir)["a"]["kept"] == "no"
    names = {file.name for file in (output_dir / "a").iterdir()}
    assert names == {"airway.nii.gz", "airway.json", "tree.json", "branches.csv", "report.html"}
    assert not run_inference(scan, output_dir, outputs="measurements,report")[0]
    assert read_cases(output_dir)["a"]["airway_count"]


@pytest.mark.parametrize(("lung_hu", "noise_hu", "expected_kinds"), [(-850, 100, ["noisy_laa950"]), (-955, 10, [])])
def test_low_attenuation_has_caution_only_if_noise_causes_it(lung_hu, noise_hu, expected_kinds):
    hu, lumen = create_small_chest().copy(), get_true_lumen() > 0
    is_lung = (hu > -940) & (hu < -600)
    hu[is_lung] = np.random.default_rng(0).normal(lung_hu, noise_hu, is_lung.sum())
    scan = OrientedScan(hu.astype(np.int16), AFFINE, Grid(hu.shape, AFFINE), 0)
    figures, cautions = measure_lungs(Lungs(scan, Mask(lumen, AFFINE)), 1)
    assert figures["laa950_percent"] > 10 and [kind for kind, _ in cautions] == expected_kinds


def test_corrected_name_updates_tables_without_ct(cohort_dir):
    before, tree = read_cases(cohort_dir)["a"], read_json(cohort_dir / "a" / "tree.json")
    branch = next(branch for branch in tree["branches"] if branch["name"] == "LB3")
    branch["name"] = "LB5"
    (cohort_dir / "a" / "tree.json").write_text(json.dumps(tree))
    run_roadmap(cohort_dir / "a", cohort_dir)
    assert before["LB3_diameter_mm"]
    moved_cells = {"LB3_diameter_mm": "", "LB5_diameter_mm": before["LB3_diameter_mm"]}
    assert read_cases(cohort_dir)["a"] == before | moved_cells
    assert read_table(cohort_dir / "cohort_branches.csv")[branch["id"]]["name"] == "LB5"


def test_edited_mask_has_no_figures_until_it_is_measured_again(cohort_dir, measured_dir):
    before, mask = read_cases(cohort_dir)["a"], read_result(cohort_dir / "a")[0]
    mask[:, :, :20] = 0
    save_scan(cohort_dir / "a" / "airway.nii.gz", mask)
    assert read_cohort(cohort_dir).cases[0]["total_length_mm"] is None
    run_roadmap(cohort_dir / "a", cohort_dir, outputs="tree")
    row = read_cases(cohort_dir)["a"]
    assert not row["total_length_mm"] and "not_measured" in row["cautions"]
    assert not read_table(cohort_dir / "cohort_branches.csv")
    run_roadmap(cohort_dir / "a", cohort_dir, outputs="measurements", ct=measured_dir.parent / "scans" / "a.nii")
    assert float(read_cases(cohort_dir)["a"]["total_length_mm"]) < float(before["total_length_mm"]) - 30


@pytest.mark.slow
def test_replanning_keeps_measurements_unless_ct_is_given(cohort_dir, tmp_path):
    expected = read_json(cohort_dir / "a" / "measurements.json")
    run_roadmap(cohort_dir / "a", tmp_path / "copy")
    assert read_json(tmp_path / "copy" / "a" / "measurements.json") == expected
    darker_scan = save_scan(tmp_path / "a.nii", np.where((hu := create_occluded_chest()) < -600, hu - 270, hu))
    run_roadmap(cohort_dir / "a", cohort_dir, ct=darker_scan)
    assert float(read_cases(cohort_dir)["a"]["laa950_percent"]) > 90


def test_user_columns_follow_their_rows_after_spreadsheet_changes_names(cohort_dir):
    for name in ("0042", "1.1", "1.10"):
        copy_case(cohort_dir, name)
    assert not CohortTables(cohort_dir).update_files()
    cells = {"0042": "-1.5", "1.1": "=A2*2", "1.10": 'a, "b"\nc', "a": "'x", "bad": ""}
    for name in TABLES[:2]:
        header, *rows = read_lines(cohort_dir / name)
        rows = [[str(float(row[0])) if row[0][0].isdigit() else row[0], *row[1:], cells[row[0]]] for row in rows]
        rows = rows if name == "cohort.csv" else [row for row in rows if row[0] != "1.1"]
        write_lines(cohort_dir / name, [[*header, "remark"], ["mean", *[""] * (len(header) - 1), "7"], *rows[::-1]])
    edited_files = {f"{name}.1": (cohort_dir / name).read_bytes() for name in TABLES[:2]}
    copy_case(cohort_dir, "later")
    for _ in range(2):
        assert not CohortTables(cohort_dir).update_files()
    assert {row[0]: row[-1] for row in read_lines(cohort_dir / "cohort.csv")[1:]} == cells | {"later": "", "mean": "7"}
    branch_cells = {(row[0], row[-1]) for row in read_lines(cohort_dir / "cohort_branches.csv")[1:]}
    assert branch_cells == {("0042", "-1.5"), ("a", "'x"), ("1.1", ""), ("1.10", ""), ("later", "")}
    assert read_files(cohort_dir / ".replaced") == edited_files


def test_users_own_files_are_not_replaced_and_fail_only_requested_measurements(cohort_dir, measured_dir, capsys):
    for name in ("cohort.csv", "index.html"):
        (cohort_dir / name).write_text("case,age\na,70\n")
    (cohort_dir / "cohort_branches.csv").unlink()
    run_roadmap(cohort_dir / "a", cohort_dir)
    log = "".join(capsys.readouterr())
    assert "index.html: was not written" in log and "All cases" not in log
    with pytest.raises(SystemExit, match=r"(?s)cohort\.csv: was not written.*index\.html: was not written"):
        run_roadmap(cohort_dir / "a", cohort_dir, outputs="measurements", ct=measured_dir.parent / "scans" / "a.nii")
    assert (cohort_dir / "cohort.csv").read_text() == (cohort_dir / "index.html").read_text() == "case,age\na,70\n"
    assert len(read_table(cohort_dir / "cohort_branches.csv")) == 13


def test_table_saved_with_semicolons_is_kept_and_is_an_error(cohort_dir):
    path = cohort_dir / "cohort.csv"
    path.write_text(text := path.read_text().replace(",", ";"))
    (message,) = CohortTables(cohort_dir).update_files()
    assert "not saved with commas" in message and path.read_text() == text


def test_other_results_are_listed_and_unchanged_ones_are_not_read_again(cohort_dir, monkeypatch):
    shutil.copytree(STORED_CASE, cohort_dir / "old")
    copy_case(cohort_dir, INJECTION_NAME)
    copy_case(cohort_dir, "damaged")
    (cohort_dir / "damaged" / "airway.json").write_text("{")
    shutil.rmtree(cohort_dir / "a")
    assert not CohortTables(cohort_dir).update_files()
    rows, expected = read_cases(cohort_dir), [(cohort_dir / name).read_text() for name in TABLES]
    assert (rows["old"]["version"], rows["a"]["status"]) == ("0.4.0", "missing")
    assert "not_measured" in rows["old"]["cautions"] and "not_measured" in rows["damaged"]["cautions"]
    assert [read_lines(cohort_dir / name)[1][0] for name in TABLES[:2]] == ["'" + INJECTION_NAME] * 2
    assert "<img src=x" not in expected[2] and read_summary(cohort_dir)["bad"]["cause"][-20:] in expected[2]
    monkeypatch.setattr(cohort, "read_measured_result", None)
    assert not CohortTables(cohort_dir).update_files()
    assert [(cohort_dir / name).read_text() for name in TABLES] == expected


@pytest.mark.slow
def test_tables_are_whole_after_kill_and_concurrent_reruns(scan_dir, output_dir):
    scans = [save_scan(scan_dir / f"{index}.nii") for index in range(4)]

    def start_run(source):
        command = build_command(source, output_dir)
        return subprocess.Popen(**command | {"args": [*command["args"], "--outputs=measurements"]})

    with start_run(scan_dir) as process:
        while not (output_dir / "1").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    later_scan = shutil.copy(scans[0], scan_dir.parent / "later.nii")
    assert [process.wait() for process in [start_run(scan_dir), start_run(later_scan)]] == [0, 0]
    assert {name: row["airway_count"] for name, row in read_cases(output_dir).items()} == dict.fromkeys(
        [*"0123", "later"], "13"
    )
    assert len(read_table(output_dir / "cohort_branches.csv")) == 5 * 13


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
def test_index_of_1000_cases_sorts_filters_and_marks_outliers_offline(cohort_dir):
    from playwright.sync_api import sync_playwright

    (cohort_dir / "a" / "report.html").write_text("report")
    for index in range(997):
        copy_case(cohort_dir, f"case-{index}", pi10_mm=9 if index == 500 else 2 + index / 1000)
    copy_case(cohort_dir, INJECTION_NAME, pi10_mm=10)
    assert not CohortTables(cohort_dir).update_files()
    tracemalloc.start()
    CohortTables(cohort_dir).update_files()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 12_000 * 1000
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True), []
        page.on("pageerror", lambda error: events.append(error))
        page.on("dialog", lambda dialog: events.append(dialog))
        page.goto((cohort_dir / "index.html").as_uri())
        names = page.locator("tbody tr:not([hidden]) th")
        assert page.locator(".outlier").all_text_contents() == ["10.00", "9.00"]
        for expected in (["case-0", "case-1"], [INJECTION_NAME, "case-500"]):
            page.click("th[title=pi10_mm] button")
            texts = names.all_text_contents()
            assert len(texts) == 1000 and texts[:2] == expected and texts[-2:] == ["a", "bad"]
        link = Path(unquote(urlparse(names.first.locator("a").evaluate("link => link.href")).path))
        assert link == cohort_dir / INJECTION_NAME / "report.html"
        page.wait_for_function("document.querySelector('img').naturalWidth > 0")
        page.fill("#search", "REFUSED")
        assert names.all_text_contents() == ["bad"] and not events
