"""A synthetic case with known geometry, and a report parser that shares no code with the writer."""

import base64
import io
import json
import zlib
from html.parser import HTMLParser

import numpy as np
from nibabel.affines import apply_affine
from nibabel.orientations import apply_orientation, axcodes2ornt, inv_ornt_aff, io_orientation, ornt_transform
from PIL import Image

from scripts.export.case_data import CaseData
from scripts.io.masks import Mask
from scripts.io.scan import Scan
from scripts.planning.routes import Planner
from scripts.planning.targets.target import Target
from scripts.tree.tree import Branch, Tree
from scripts.utils.coordinates import Grid

INJECTION_TEXT = "<img src=x onerror=alert(1)></script><!--</body>\"'&amp; $application_script ${case_name} {{x}} \\ é"
TRACHEA_START_LPS = (0, 0, 45)
# (parent, endpoint in LPS mm, diameter in mm, name, lobe). The patient's right is -x.
BRANCH_SPECS = [
    (None, (0, 0, 5), 12, "trachea", None),
    (0, (-24, 0, -13), 9, "RMB", None),
    (0, (24, 0, -13), 7, "LMB", None),
    (1, (-48, 0, 5), 6, "RUL", "RUL"),
    (1, (-33, 0, -53), 5, "RLL", "RLL"),
    (2, (48, 0, 5), 3, "LUL", "LUL"),
    (2, (33, 0, -53), 5, "LLL", "LLL"),
]
LLL_BRIDGED_RANGE_MM = (20, 24)
FIDUCIAL_LPS = (-30, -25, 30)  # the center of a bright sphere: right, anterior and superior
SHAPE = (150, 100, 80)
AFFINE = np.array([[-0.8, 0, 0, 59.6], [0, -0.8, 0, 39.6], [0, 0, 1.5, -63], [0, 0, 0, 1]])
TARGETS = [Target("in LLL", (35.0, 0.0, -57.0)), Target("in LUL", (51.0, 0.0, 8.0))]


def build_case(case_name="case", axis_codes="LPS", targets=TARGETS, branch_specs=BRANCH_SPECS, **record):
    """Return a `CaseData` whose scan has the orientation `axis_codes`. The mask's is always LPS."""
    voxel_centers = apply_affine(AFFINE, np.indices(SHAPE).transpose(1, 2, 3, 0)) * (-1, -1, 1)
    lumen, branches = np.zeros(SHAPE, bool), []
    for branch_id, (parent, end, diameter_mm, name, lobe) in enumerate(branch_specs):
        start = np.array(TRACHEA_START_LPS if parent is None else branch_specs[parent][1], float)
        axis = end - start
        fraction = ((voxel_centers - start) @ axis / (axis @ axis)).clip(0, 1)
        lumen |= np.linalg.norm(voxel_centers - start - fraction[..., None] * axis, axis=-1) <= diameter_mm / 2
        arc_lengths = np.arange(np.linalg.norm(axis) + 0.5)
        bridged = (name == "LLL") & (arc_lengths >= LLL_BRIDGED_RANGE_MM[0]) & (arc_lengths <= LLL_BRIDGED_RANGE_MM[1])
        diameters = np.where(bridged, np.nan, diameter_mm)
        generation = 0 if parent is None else branches[parent].generation + 1
        points, in_fork = np.linspace(start, end, len(arc_lengths)), np.zeros(len(arc_lengths), bool)
        branches.append(
            Branch(branch_id, parent, generation, points, diameters, diameters, bridged, in_fork, name, lobe)
        )
    hu = np.where(lumen, -1000, -600).astype(np.int16)
    hu[np.linalg.norm(voxel_centers - FIDUCIAL_LPS, axis=-1) < 6] = 1000
    orientation = ornt_transform(io_orientation(AFFINE), axcodes2ornt(axis_codes))
    scan = Scan(np.ascontiguousarray(apply_orientation(hu, orientation)), AFFINE @ inv_ornt_aff(orientation, SHAPE))
    tree = Tree(tuple(branches), Grid(SHAPE, AFFINE))
    plan = Planner()(tree, targets) if targets else None
    return CaseData({"case": case_name, "notes": [], "cautions": [], **record}, Mask(lumen, AFFINE), tree, plan, scan)


class ParsedReport(HTMLParser):
    """The `report.html` in a directory.

    Attributes:
        tags: The (name, attributes) of every start tag.
        texts: Lists of text nodes, keyed by their element's id or, without one, its tag name.
        findings: The JSON block with the tree and the plan.
        imaging: The JSON block with the mesh and the slices.
    """

    def __init__(self, directory):
        super().__init__()
        self.tags, self.texts, self.current_key = [], {}, None
        self.feed((directory / "report.html").read_text("utf-8"))
        self.findings, self.imaging = (json.loads(self.texts[block_id][0]) for block_id in ("findings", "heavy"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self.current_key = dict(attrs).get("id", tag)

    def handle_endtag(self, tag):
        self.current_key = None

    def handle_data(self, data):
        self.texts.setdefault(self.current_key, []).append(data)

    @property
    def plan(self):
        """The decoded plan document."""
        return decode_json(self.findings["plan"]["document"])

    @property
    def tree(self):
        """The decoded tree document."""
        return decode_json(self.findings["tree"]["document"])


def decode_json(text):
    """Invert `encode_json`."""
    return json.loads(zlib.decompress(base64.b64decode(text)))


def decode_integers(text, column_count=1):
    """Invert `encode_integers`. Returns an (N, column_count) array."""
    byte_planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(4, -1)
    zigzag = 256 ** np.arange(4) @ byte_planes
    return np.where(zigzag % 2, -(zigzag + 1) // 2, zigzag // 2).cumsum().reshape(column_count, -1).T


def decode_slices(payload):
    """Return the gray levels and the mask of a slice payload, both indexed (column, row, slice)."""
    images = [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in payload["pictures"]]
    mask = np.zeros(np.prod(payload["shape"]), bool)
    for start, stop in decode_integers(payload["mask_edges"]).reshape(-1, 2):
        mask[start:stop] = True
    return np.array(images).T, mask.reshape(payload["shape"], order="F")
