"""End-to-end tests of the report in offline Chromium, with assertions on rendered pixels and text."""

import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from bundle import SHARED_DATA
from PIL import Image, ImageColor
from playwright.sync_api import expect, sync_playwright
from pointer_helpers import (
    POINTER_SCRIPT,
    READ_TRACING_SCRIPT,
    check_route_pointers,
    check_tracing,
    prepare_pointer_recording,
)
from report_helpers import FIDUCIAL_LPS, INJECTION_TEXT, TARGETS, build_case
from scipy import ndimage

from scripts.export.case_data import CaseData
from scripts.export.report.page import REPORT_FILE, write_report
from scripts.io.masks import read_mask
from scripts.measurements.case_columns import BRANCH_COLUMNS
from scripts.planning import Planner
from scripts.planning.targets.lesion import Lesion
from scripts.planning.targets.target import Target
from scripts.tree import Namer, Tracer
from scripts.tree.anatomy import LOBE_COLORS

MISSING_VALUE = "\N{EN DASH}"
CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")]
# Records each text drawn on a canvas with its relative position, and counts the page's animation frame requests.
INSTRUMENTATION_SCRIPT = """
window.frameCount = 0;
const requestFrame = window.requestAnimationFrame;
window.waitForRender = () => new Promise((resolve) => requestFrame(() => requestFrame(resolve)));
window.requestAnimationFrame = (callback) => (frameCount++, requestFrame(callback));
const { fillText } = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
  (this.canvas.texts ??= {})[text] = [x / this.canvas.clientWidth, y / this.canvas.clientHeight];
  fillText.call(this, text, x, y);
};
"""
# Returns the elements whose content is cut off or scrolls sideways, or that cover the virtual bronchoscopy.
FIND_CLIPPED_ELEMENTS_SCRIPT = """() => {
  const select = (selector) => [...document.querySelectorAll(selector)];
  const view = document.getElementById("bronchoscopy-canvas").getBoundingClientRect();
  return [
    ...select("html, .card, .routes, .table-container, td").filter((item) => item.scrollWidth > item.clientWidth + 1),
    ...select("#bronchoscopy, #bronchoscopy :is(div, p)").filter((item) => item.scrollHeight > item.clientHeight + 1),
    ...select("#bronchoscopy p:not(:empty)").filter((item) => item.getBoundingClientRect().top < view.bottom - 1),
  ].map((item) => item.id || item.className || item.tagName);
}"""
# The route turns off at the end of a 4 mm trunk, through which the view leads into the trunk's other child.
SHORT_TRUNK_SPECS = [
    (None, (0, 0, 5), 10, "trachea", None),
    (0, (0, 0, 1), 9, None, None),
    (0, (30, 0, -10), 5, "LMB", None),
    (1, (0, 0, -45), 7, "RB9", "RLL"),
    (1, (-25, 0, -25), 5, "RB8", "RLL"),
]


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium with software WebGL."""
    with sync_playwright() as playwright:
        software_webgl_flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=software_webgl_flags)


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that writes and opens a report. A console error, exception, dialog or request fails the test."""
    page, violations, report_url = browser.new_page(offline=True), [], (tmp_path / REPORT_FILE).as_uri()
    page.set_viewport_size({"width": 1400, "height": 900})
    page.set_default_timeout(120_000)
    page.on("console", lambda message: message.type == "error" and violations.append(message.text))
    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url != report_url and violations.append(request.url))

    def write_and_open(case_data, init_script=""):
        write_report(case_data, tmp_path)
        page.add_init_script(INSTRUMENTATION_SCRIPT + init_script)
        page.goto(report_url)
        page.wait_for_selector("body[data-ready]")
        return page

    yield write_and_open
    page.close()
    assert violations == []


def capture_view(page, view):
    """Return a screenshot of a view's canvas as a float (height, width, 3) array."""
    page.evaluate("() => waitForRender()")
    return np.asarray(Image.open(io.BytesIO(page.locator(f"#{view}-canvas").screenshot())).convert("RGB"), float)


def find_pixels_by_color(rgb, color):
    """Return the (x, y) of the pixels that have `color` at any brightness."""
    expected_rgb = np.array(ImageColor.getrgb(color), float)
    cosine = rgb @ expected_rgb / (np.linalg.norm(rgb, axis=2) * np.linalg.norm(expected_rgb) + 1e-9)
    return np.argwhere((cosine > 0.997) & (rgb.max(2) > 60))[:, ::-1]


def read_orientation_markers(page, view):
    """Return the orientation markers at a view's left, right, top and bottom edges as one string."""
    page.evaluate("() => waitForRender()")
    texts = page.locator(f"#{view}-canvas").evaluate("(canvas) => canvas.texts")
    positions = {text: position for text, position in texts.items() if text in "RLAPSI"}
    return "".join(
        select(positions, key=lambda text: positions[text][axis]) for axis in (0, 1) for select in (min, max)
    )


def read_measurement(page, card, name):
    """Return the text of the measurement labeled `name` in a card."""
    return page.locator(f"#{card} dt:text-is('{name}') + dd").inner_text()


def click_text(page, view, text):
    """Click the center of a text that is drawn on a view's canvas."""
    page.evaluate("() => waitForRender()")
    canvas = page.locator(f"#{view}-canvas")
    x, y = canvas.evaluate("(canvas, text) => canvas.texts[text]", text)
    box = canvas.bounding_box()
    canvas.click(position={"x": x * box["width"], "y": y * box["height"]})


def read_ct_position(page):
    """Return the LPS position of the CT view's crosshair."""
    return [float(value) for value in page.inner_text("#ct-position").removeprefix("LPS").split(",")]


def assert_pointers_are_correct(open_report, case_data, offsets_mm):
    """Assert that every junction of every route has its pointers, live and in the tracing, each in its own branch."""
    page = open_report(case_data, POINTER_SCRIPT)
    page.set_viewport_size({"width": 390, "height": 300})
    prepare_pointer_recording(page)
    for index, route in enumerate(route for target in case_data.plan["targets"] for route in target["routes"]):
        page.select_option("#route-select", index=index)
        assert check_route_pointers(page, case_data.tree, case_data.surface, route["branches"], offsets_mm) == ([], [])
        assert check_tracing(page, case_data.tree, case_data.surface, route["branches"]) == []


def test_pointer_skips_the_wrong_opening_behind_a_short_trunk(open_report):
    case_data = build_case(targets=[Target("T", (-27.0, 0.0, -27.0))], branch_specs=SHORT_TRUNK_SPECS)
    assert_pointers_are_correct(open_report, replace(case_data, scan=None), [-8, -4, -2, 1])


def test_hidden_opening_gets_a_message_instead_of_a_pointer(open_report):
    specs = [SHORT_TRUNK_SPECS[0], (0, (0, 0, -45), 10, None, None), (0, (12, 0, 45), 2, None, None)]
    page = open_report(build_case(targets=[Target("T", (13.0, 0.0, 47.0))], branch_specs=specs), POINTER_SCRIPT)
    page.fill("#playback-slider", "27")  # the branch turns back, and its opening is beside the camera
    page.evaluate("() => waitForRender()")
    texts = page.locator("#bronchoscopy-canvas").evaluate("(canvas) => Object.keys(canvas.texts)")
    assert "The next opening is not in view" in texts and "This way" not in texts


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason=f"the real masks are not in {SHARED_DATA}")
def test_ray_through_each_pointer_ends_in_its_own_branch_on_seeded_routes(open_report):
    mask, rng = read_mask(SHARED_DATA / "peer" / "lidc-0004.nii.gz"), np.random.default_rng(0)
    tree = Namer()(Tracer()(mask))
    tips = [branch.points[-1] for branch in tree.branches if not tree.children[branch.id]]
    targets = [Target(str(index), tuple(point)) for index, point in enumerate(rng.choice(tips, 10, replace=False))]
    plan = Planner(max_routes=1)(tree, targets)
    assert_pointers_are_correct(open_report, CaseData({"case": "case"}, mask, tree, plan), [-3])


def test_clicking_a_step_shows_its_junction_with_its_own_instruction(open_report):
    case_data = build_case()
    page = open_report(case_data, POINTER_SCRIPT)
    steps = case_data.plan["targets"][0]["routes"][0]["steps"]
    for index in (2, 0, 1):
        item = page.locator("#route-steps li").nth(index)
        item.locator("button").click()
        caption = page.inner_text("#bronchoscopy-step")
        assert f"Step {index + 1} of 3" in caption and caption.endswith(steps[index]["instruction"])
        assert item.get_attribute("aria-current") == "step"
        assert 0 <= steps[index]["from_mm"] - float(page.input_value("#playback-slider")) < 12


def test_clicking_a_label_selects_what_it_names(open_report):
    page = open_report(build_case(), POINTER_SCRIPT)
    for name in ("RUL", "LLL", "RMB", "LUL", "trachea", "RLL", "LMB"):
        click_text(page, "tree", name)
        assert page.inner_text("#branch-select option:checked") == name
    click_text(page, "tree", "in LUL")
    assert page.inner_text("#route-select option:checked") == "in LUL: route 1 by LUL"
    assert page.inner_text("#branch-select option:checked") == "LMB"
    click_text(page, "ct", "in LUL")
    assert read_ct_position(page) == pytest.approx(TARGETS[1].point_mm, abs=0.8)


def test_clicking_a_bridge_shows_it_on_the_ct_with_a_bridged_outline(open_report):
    # LLL is 81 mm long, so its bridge, from 20 to 24 mm, is far from its midpoint.
    specs = [
        (None, (0, 0, 25), 12, "trachea", None),
        (0, (0, 0, -56), 6, "LLL", "LLL"),
        (0, (-40, 0, 0), 6, None, None),
    ]
    page = open_report(build_case(targets=[], branch_specs=specs))
    assert read_measurement(page, "summary", "Bridged sections") == "1"
    rgb = capture_view(page, "tree")
    ring_center = np.median(find_pixels_by_color(rgb, "#e3001b"), 0)
    page.click("#tree-canvas", position=dict(zip("xy", ring_center + 2, strict=True)))
    assert read_ct_position(page) == pytest.approx((0, 0, 3), abs=0.8)
    page.check("#ct-zoom")
    for z_mm, is_bridged in [(4.5, True), (3, True), (1.5, True), (-6, False)]:
        page.fill("#ct-slider", f"{(z_mm + 63) / 1.5:.0f}")
        ct_rgb = capture_view(page, "ct")
        center = np.array(ct_rgb.shape[:2]) // 2
        red, green, _ = ct_rgb[center[0] - 25 : center[0] + 25, center[1] - 25 : center[1] + 25].T
        assert ((red - green > 80).any(), (green - red > 60).any()) == (is_bridged, not is_bridged)
    lobe_pixels = find_pixels_by_color(rgb, LOBE_COLORS["LLL"])
    page.click("#tree-canvas", position={"x": ring_center[0], "y": lobe_pixels[:, 1].max() - 25.0})
    assert read_ct_position(page)[2] < -45  # a click on the surface also shows the clicked point


def test_route_shows_consistent_diameters_and_the_blocking_width(open_report):
    case_data = build_case()
    branches = list(case_data.tree.branches)
    diameters_mm = np.where(branches[5].arc_lengths_mm < 10, 4.6, 2)
    branches[5] = replace(branches[5], diameters_mm=diameters_mm, widths_mm=np.minimum(diameters_mm, 4.19))
    tree = replace(case_data.tree, branches=tuple(branches))
    plan = Planner()(tree, [Target("T", (28.8, 0.0, -9.4))])  # 6 mm into LUL
    page = open_report(replace(case_data, tree=tree, plan=plan), POINTER_SCRIPT)
    assert read_measurement(page, "route", "Narrowest") == "4.6\xa0mm"
    assert page.locator(".routes article").first.locator("td:nth-child(5)").last.inner_text() == "4.6\xa0mm"
    assert "4.6 mm across" in page.inner_text("#route-steps")
    assert "A 4.2\xa0mm scope stops in LMB: the airway beyond is too narrow, 4.1\xa0mm" in page.inner_text("#route")
    assert read_measurement(page, "route", "Widest scope") == "4.1\xa0mm"


@pytest.mark.parametrize("is_checked", [False, True])
def test_route_is_shown_as_open_only_if_patency_was_checked(open_report, is_checked):
    cautions = [{"kind": "obstruction", "message": "LLL is closed."}]
    case_data = build_case(targets=[Target("T", (-33.0, 0.0, -55.0))], patency_checked=is_checked, cautions=cautions)
    page = open_report(case_data, POINTER_SCRIPT)
    assert "LLL is closed." in page.inner_text("#cautions")
    for section in ("#cautions", "#route", ".target"):
        assert ("Patency was not checked" in page.inner_text(section)) != is_checked
    assert page.locator("#route .success").count() == is_checked


def test_no_table_or_caption_is_cut_off_and_no_banner_covers_the_view(open_report):
    case_data = build_case()
    case_data.plan["targets"][0]["routes"][0]["steps"][2]["instruction"] = (
        "Enter the common trunk of RB7, RB8, RB9 and RB10, towards RB10: of 3 openings the one most to the patient's "
        "right and posterior, the narrowest (10.0 mm)."
    )
    page = open_report(case_data, POINTER_SCRIPT)
    for width in (360, 390, 600, 721, 820, 1151, 1366):
        page.set_viewport_size({"width": width, "height": 500})
        view_heights = set()
        for distance_mm in (0, 60, 92, 105):
            page.fill("#playback-slider", str(distance_mm))
            assert page.evaluate(FIND_CLIPPED_ELEMENTS_SCRIPT) == [], (width, distance_mm)
            view_heights.add(round(page.locator("#bronchoscopy-canvas").bounding_box()["height"]))
        assert len(view_heights) == 1 and min(view_heights) > 200


def test_printout_has_the_steps_to_a_picked_branch(open_report):
    case_data = build_case()
    page = open_report(case_data, POINTER_SCRIPT)
    page.select_option("#route-select", label="To the picked branch")
    page.select_option("#branch-select", label="LLL")
    page.emulate_media(media="print")
    printed_steps = page.locator("#route-steps li button:visible").all_inner_texts()
    expected_steps = case_data.plan["targets"][0]["routes"][0]["steps"]
    assert all(step["instruction"] in text for step, text in zip(expected_steps, printed_steps, strict=True))
    assert "crosses a bridged section" in page.inner_text("#route")
    assert page.locator("#route-steps").evaluate("(list) => list.scrollHeight <= list.clientHeight")


def test_tracing_prints_alone_on_one_page_with_each_instruction(open_report):
    case_data = build_case()
    page = open_report(case_data, POINTER_SCRIPT + "window.print = () => {};")
    page.select_option("#route-select", label="in LUL: route 1 by LUL")
    page.locator("#print-tracing").dispatch_event("click")  # without scrolling, so only printing renders the sheet
    pdf = page.pdf(format="A4")
    assert pdf.count(b"/Type /Page\n") == 1 and pdf.count(b"/Subtype /Image") >= 3
    assert "in LUL: route 1" in page.inner_text("#tracing h2") and "too narrow" in page.inner_text("#tracing")
    captions, steps = page.locator("#tracing figcaption"), case_data.plan["targets"][1]["routes"][0]["steps"]
    assert all(step["instruction"] in text for step, text in zip(steps, captions.all_inner_texts()[:-1], strict=True))
    assert captions.last.inner_text().startswith("Axial")
    page.emulate_media(media="print")
    assert page.locator("#tree").is_visible()  # the next printout is the whole report again


def test_tracing_labels_every_opening_of_a_crowded_junction_and_marks_hidden_ones(open_report):
    ends = [(30 * np.cos(angle), 30 * np.sin(angle), -45) for angle in np.arange(6) * np.pi / 3]
    specs = [(None, (0, 0, 5), 12, "trachea", None), *((0, end, 4, None, None) for end in ends)]
    specs.append((0, (8, 0, 45), 2, None, None))  # turns back within the trachea, and leaves it behind the camera
    case_data = replace(build_case(targets=[Target("T", ends[0])], branch_specs=specs), scan=None)
    page = open_report(case_data, POINTER_SCRIPT)
    prepare_pointer_recording(page)
    assert check_tracing(page, case_data.tree, case_data.surface, [0, 1]) == [7]


def test_lesion_and_extension_are_drawn_in_place_and_the_extension_is_not_flown(open_report):
    # A 20 x 10 x 15 mm box, less one quarter so that a flipped axis shows, on the CT's grid with permuted axes.
    mask = np.ones((10, 25, 10), bool)
    mask[:5, :12] = False  # inferior, and to the patient's left
    affine = np.array([[0, 0.8, 0, -49.2], [0, 0, 1, 20.5], [1.5, 0, 0, 24], [0, 0, 0, 1]])
    target = Target("T", (39.6, -25.0, 30.75), Lesion.from_full_mask(mask, affine), waypoints_mm=((48.0, -5.0, 6.0),))
    case_data = build_case(targets=[target])
    (route,) = case_data.plan["targets"][0]["routes"]
    page = open_report(case_data)
    assert float(page.get_attribute("#playback-slider", "max")) == pytest.approx(route["length_mm"], abs=0.5)
    assert read_measurement(page, "route", "Length") == f"{route['length_mm']:.0f}\xa0mm"
    assert f"extension runs {route['extension']['length_mm']:.0f}\xa0mm through the" in page.inner_text("#route")
    assert read_measurement(page, "targets", "Bronchus sign") == "none"
    assert read_measurement(page, "targets", "Vessels near the needle") == MISSING_VALUE
    assert "planned without the CT" in page.inner_text(".target .toolbar")
    assert "2.3\xa0ml" in page.inner_text(".routes > p")

    tree_rgb = capture_view(page, "tree")
    assert ((tree_rgb[..., [0, 2]] - tree_rgb[..., [1]]).min(2) > 80).sum() > 2000  # purple
    is_extension = np.abs(tree_rgb - ImageColor.getrgb("#ff7a00")).max(2) < 40
    assert ndimage.label(is_extension, np.ones((3, 3)))[1] >= 5  # dashes
    page.select_option("#ct-plane", "coronal")
    page.check("#ct-zoom")
    rgb = capture_view(page, "ct")
    is_outline = np.abs(rgb - ImageColor.getrgb("#e08cff")).max(2) < 60
    components, _ = ndimage.label(ndimage.binary_fill_holes(ndimage.binary_dilation(is_outline)))
    pixels = np.argwhere(components == np.bincount(components.ravel())[1:].argmax() + 1)[:, ::-1]
    offsets_mm = (pixels - np.array(rgb.shape[1::-1]) / 2) * (1, -1) * 80 / min(rgb.shape[:2])  # left, superior
    assert np.ptp(offsets_mm, axis=0) == pytest.approx((20, 15), abs=1.6)
    assert offsets_mm.mean(0) == pytest.approx((-1.6, 1.2), abs=0.7)


def test_cross_section_has_both_borders_on_the_ct_and_missing_values_are_marked(open_report):
    case_data = build_case(targets=[])
    branches = list(case_data.tree.branches)
    branches[1] = replace(branches[1], diameter_source="fitted_tube")
    records = [dict.fromkeys([*BRANCH_COLUMNS, "section"]) for _ in branches]
    # The trachea's lumen has a radius of 6 mm. The outer border is left out from 180 degrees, the posterior half.
    section = {"center": [0, 0, 30], "axes": [[1, 0, 0], [0, -1, 0]], "inner_mm": [6] * 24}
    records[0] |= {"section": section | {"outer_mm": [8] * 12 + [None] * 12}, "wall_thickness_mm": 2}
    for branch_id, perimeter_mm in [(3, 20), (5, 8)]:
        records[branch_id] |= {"lumen_perimeter_mm": perimeter_mm, "wall_area_mm2": (2 + perimeter_mm / 5) ** 2}
    measurements = {
        "case": {"pi10_mm": 4},
        "cautions": [{"message": INJECTION_TEXT}],
        "pi10_fit": {"intercept_mm": 2, "slope": 0.2, "branch_ids": [3, 5]},
        "branches": records,
    }
    tree = replace(case_data.tree, branches=tuple(branches))
    page = open_report(replace(case_data, tree=tree, get_measurements=lambda: measurements), POINTER_SCRIPT)
    assert [read_measurement(page, "wall", name) for name in ("Wall", "Artery")] == ["2.00\xa0mm", MISSING_VALUE]
    assert [read_measurement(page, "measurements", name) for name in ("Pi10", "LAA-950")] == [
        "4.00\xa0mm",
        MISSING_VALUE,
    ]
    assert page.inner_text("#measurements .alert") == INJECTION_TEXT
    rgb = capture_view(page, "wall")
    inner, outer = (find_pixels_by_color(rgb, color) - len(rgb) / 2 for color in ("#2bff88", "#ffb000"))
    inner_radius, outer_radius = (np.median(np.linalg.norm(pixels, axis=1)) for pixels in (inner, outer))
    lumen_area = ndimage.binary_fill_holes(ndimage.binary_opening(rgb[..., 0] < 94, iterations=3)).sum()
    assert np.sqrt(lumen_area / np.pi) == pytest.approx(inner_radius, rel=0.06)  # -1000 HU is 59, and -600 HU is 127
    assert outer_radius / inner_radius == pytest.approx(8 / 6, rel=0.03) and outer[:, 1].max() < 3
    assert read_orientation_markers(page, "wall") == "RLAP"

    page.select_option("#branch-select", label="RMB")
    assert read_measurement(page, "branch", "Fitted diameter") == "9.0\xa0mm"
    assert read_measurement(page, "wall", "Wall") == MISSING_VALUE
    assert len(find_pixels_by_color(capture_view(page, "wall"), "#2bff88")) == 0
    page.select_option("#branch-select", label="LUL")
    point = np.median(find_pixels_by_color(capture_view(page, "pi10"), "#ffe100"), 0)
    page.select_option("#branch-select", label="RUL")
    assert (np.median(find_pixels_by_color(capture_view(page, "pi10"), "#ffe100"), 0) - point) @ (1, -1) > 200
    page.click("#pi10-canvas", position=dict(zip("xy", point, strict=True)))
    assert page.inner_text("#wall h2") == "Cross-section of LUL"


def test_subsegmental_bronchus_is_labeled_in_the_tracing_and_the_branch_list(open_report):
    case_data = build_case(targets=[], branch_specs=SHORT_TRUNK_SPECS)
    labels = {1: ("RB6", None), 3: (None, "RB6a"), 4: (None, "RB6b")}
    branches = list(case_data.tree.branches)
    for index, (name, subsegment) in labels.items():
        branches[index] = replace(branches[index], name=name, lobe="RLL", segment="RB6", subsegment=subsegment)
    tree = replace(case_data.tree, branches=tuple(branches))
    page = open_report(replace(case_data, tree=tree, scan=None), POINTER_SCRIPT)
    page.select_option("#branch-select", label="RB6b")
    assert page.evaluate(READ_TRACING_SCRIPT)[-1]["labels"] == ["Take RB6b", "RB6a"]


def test_tree_view_has_anatomical_orientation_and_click_selects_branch(open_report):
    page = open_report(build_case(targets=[]))
    page.uncheck("#show-names")
    rgb = capture_view(page, "tree")
    lobe_centers = {
        lobe: np.median(find_pixels_by_color(rgb, LOBE_COLORS[lobe]), 0) for lobe in ("RUL", "RLL", "LUL", "LLL")
    }
    center_x = {lobe: center[0] for lobe, center in lobe_centers.items()}
    assert center_x["RUL"] < center_x["RLL"] < rgb.shape[1] / 2 < center_x["LLL"] < center_x["LUL"]
    assert lobe_centers["RUL"][1] < lobe_centers["RLL"][1]
    assert read_orientation_markers(page, "tree") == "RLSI"
    assert np.median(find_pixels_by_color(rgb, "#e3001b"), 0) == pytest.approx(lobe_centers["LLL"], abs=30)
    for lobe, length, diameter in [("RUL", 30, 6), ("LLL", 41, 5), ("LUL", 30, 3), ("RLL", 41, 5)]:
        page.click("#tree-canvas", position=dict(zip("xy", lobe_centers[lobe], strict=True)))
        measurements = [read_measurement(page, "branch", name) for name in ("Lobe", "Length", "Diameter")]
        assert measurements == [lobe, f"{length}.0\xa0mm", f"{diameter}.0\xa0mm"]
        expect(page.locator("#route-steps li").last).to_contain_text(lobe)
        assert ("bridged" in page.inner_text("#branch")) == (lobe == "LLL")
    page.click("#viewpoint-buttons >> text=Back")
    assert read_orientation_markers(page, "tree") == "LRSI"
    assert find_pixels_by_color(capture_view(page, "tree"), LOBE_COLORS["LUL"])[:, 0].mean() < rgb.shape[1] / 2


def test_keyboard_selects_branch_and_color_mode_switches(open_report):
    page = open_report(build_case())
    page.press("#branch-select", "ArrowDown")
    assert read_measurement(page, "branch", "Diameter") == "9.0\xa0mm"
    assert page.inner_text("#ct-position") == "LPS -12.0, 0.0, -4.5"
    page.select_option("#color-mode", "generation")
    expect(page.locator("#legend")).to_contain_text("Generation 0")
    assert len(find_pixels_by_color(capture_view(page, "tree"), LOBE_COLORS["RUL"])) < 20
    assert page.locator("#lobe-totals tr").last.locator("td").all_inner_texts()[1:4] == ["7", "4", "242\xa0mm"]


def test_bronchoscopy_follows_slider_and_shows_warnings(open_report):
    page = open_report(build_case())
    screenshots = []
    # The trachea is 40 mm long, LMB 30 mm, and LLL is bridged from 20 to 24 mm.
    for distance_mm, branch, warning in [
        (30, "trachea", ""),
        (60, "LMB", ""),
        (92, "LLL", "Bridged"),
        (100, "LLL", "Past"),
    ]:
        page.fill("#playback-slider", str(distance_mm))
        screenshots.append(capture_view(page, "bronchoscopy"))
        assert f"in {branch}." in page.inner_text("#bronchoscopy-step")
        assert page.inner_text("#bronchoscopy-warning").partition(" ")[0] == warning
        assert (screenshots[-1].max(2) == 0).mean() < 0.001  # a camera outside the lumen would see the black background
        assert all(np.abs(screenshots[-1] - previous).mean() > 3 for previous in screenshots[:-1])
    # Looking down the trachea with anterior up, the left main bronchus opens on the left.
    assert find_pixels_by_color(screenshots[0], "#19e68c")[:, 0].mean() < screenshots[0].shape[1] / 2
    assert "bridged and may not be open" in page.inner_text("#route")
    page.select_option("#route-select", label="in LUL: route 1 by LUL")
    assert "too narrow" in page.inner_text("#route")
    assert "3.0\xa0mm on its short axis" in page.inner_text("#route")


def test_playback_stops_at_route_end_and_requests_no_more_frames(open_report):
    page = open_report(build_case())
    assert read_orientation_markers(page, "bronchoscopy") == "LRAP"
    page.fill("#playback-slider", "105")
    page.click("#play-button")
    expect(page.locator("#play-button")).to_have_text("Play", timeout=120_000)
    assert page.input_value("#playback-slider") == page.get_attribute("#playback-slider", "max")
    frame_count = page.evaluate("() => waitForRender().then(() => frameCount)")
    assert page.evaluate("() => waitForRender().then(waitForRender).then(() => frameCount)") == frame_count


@pytest.mark.parametrize(
    ("plane", "expected_markers", "axes"),
    [("axial", "RLAP", (0, 1)), ("coronal", "RLSI", (0, 2)), ("sagittal", "APSI", (1, 2))],
)
def test_slices_have_radiological_orientation(open_report, plane, expected_markers, axes):
    target = Target("T", FIDUCIAL_LPS)  # a short name, because its label has pixels of the marker's color
    page = open_report(build_case(axis_codes="SRA", targets=[target]))
    page.locator("#ct-canvas").evaluate("(canvas) => waitForRender().then(() => (canvas.texts = {}))")
    page.select_option("#ct-plane", plane)
    rgb = capture_view(page, "ct")
    assert read_orientation_markers(page, "ct") == expected_markers
    components, _ = ndimage.label(ndimage.binary_opening(rgb.min(2) > 200, iterations=7))
    fiducial_pixels = np.argwhere(components == np.bincount(components.ravel())[1:].argmax() + 1)[:, ::-1]
    # The slices cover the whole scan: 120 x 80 x 120 mm, centered on (0, 0, -3.75).
    pixels_per_mm = min(np.array(rgb.shape[1::-1]) / np.array([120, 80, 120])[list(axes)])
    expected_mm = ((np.array(FIDUCIAL_LPS) - (0, 0, -3.75)) * (1, 1, -1))[list(axes)]
    actual_mm = (fiducial_pixels.mean(0) - np.array(rgb.shape[1::-1]) / 2) / pixels_per_mm
    assert actual_mm == pytest.approx(expected_mm, abs=1)
    assert np.median(find_pixels_by_color(rgb, "#e08cff"), 0) == pytest.approx(fiducial_pixels.mean(0), abs=8)


def test_outline_follows_lumen_and_can_be_hidden(open_report):
    page = open_report(build_case(targets=[]))
    page.select_option("#branch-select", label="LUL")
    with_outline = capture_view(page, "ct")
    page.uncheck("#ct-outline")
    without_outline = capture_view(page, "ct")
    outline, lumen = np.abs(with_outline - without_outline).max(2) > 40, np.abs(without_outline - 59).max(2) < 20
    lumen = ndimage.binary_opening(lumen, iterations=2)
    assert outline.sum() > 100
    assert ndimage.distance_transform_edt(~lumen)[outline].max() < 6
    page.press("#ct-slider", "End")
    assert page.inner_text("#ct-position").endswith("55.5")


def test_user_text_is_not_parsed_as_html(open_report):
    targets = [replace(TARGETS[0], name=INJECTION_TEXT)]
    page = open_report(build_case(INJECTION_TEXT, targets=targets, notes=[INJECTION_TEXT + "\udce9"]))
    assert page.inner_text("h1") == INJECTION_TEXT and page.title().startswith(INJECTION_TEXT)
    assert page.inner_text(".notes") == INJECTION_TEXT + "\ufffd"
    assert page.inner_text(".target h2") == f"Routes to {INJECTION_TEXT}"
    assert page.locator("img").count() == 0


def test_report_works_without_webgl_and_scan(open_report):
    disable_webgl_script = """
    const { getContext } = HTMLCanvasElement.prototype;
    HTMLCanvasElement.prototype.getContext = function (contextType, ...options) {
      return contextType === "2d" ? getContext.call(this, contextType, ...options) : null;
    };"""
    page = open_report(replace(build_case(), scan=None), disable_webgl_script)
    assert "needs WebGL" in page.inner_text("#tree") and "without its CT" in page.inner_text("#ct")
    page.select_option("#branch-select", label="RUL")
    assert read_measurement(page, "branch", "Diameter") == "6.0\xa0mm"
    page.fill("#playback-slider", "92")
    assert "Bridged" in page.inner_text("#bronchoscopy-warning")


def test_print_layout_has_images_and_all_steps_but_no_controls(open_report):
    case_data = build_case()
    page = open_report(case_data)
    assert page.pdf(format="A4").count(b"/Subtype /Image") >= 3 + 2 * len(TARGETS)
    page.set_viewport_size({"width": 688, "height": 1000})  # A4 within its margins
    page.emulate_media(media="print")
    assert page.locator(":is(button, select, input):visible").count() == 0
    steps = [step for target in case_data.plan["targets"] for route in target["routes"] for step in route["steps"]]
    rows = page.locator(".routes tbody tr:visible").all_inner_texts()
    assert all(step["instruction"] in row for step, row in zip(steps, rows, strict=True))
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 688
