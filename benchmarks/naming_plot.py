"""Projections of a labeled tree, for visual inspection of its names."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from scripts.tree.anatomy import LOBE_COLORS, SEGMENTS
from scripts.tree.tree import Branch, Tree

# Indexed by the segment's first number, so that corresponding segments of both lungs have one color.
PALETTE = ("#d62728", "#e69f00", "#9467bd", "#009e73", "#8c564b", "#e377c2", "#9a9a00", "#1f50d0", "#ff6a00", "#00a5c0")
SEGMENT_COLORS = {name: PALETTE[int(name[2:].split("+")[0]) - 1] for names in SEGMENTS.values() for name in names}
CORONAL_AXES = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
SAGITTAL_AXES = np.array([[0, 1, 0], [0, 0, -1], [1, 0, 0]])
SUPERSAMPLING = 2


def plot_tree(tree: Tree, title: str, height: int = 640) -> Image.Image:
    """Return three panels of `height` pixels: the right lung sagittal, both lungs coronal, the left lung sagittal."""
    right_branches, left_branches = (
        [branch for branch in tree.branches if _get_side(tree, branch) != opposite_side] for opposite_side in "LR"
    )
    panels = [
        _plot_view(tree, right_branches, SAGITTAL_AXES * [[-1], [1], [1]], height, "right lung: front is to the right"),
        _plot_view(tree, tree.branches, CORONAL_AXES, height, title),
        _plot_view(tree, left_branches, SAGITTAL_AXES * [[1], [1], [-1]], height, "left lung: front is to the left"),
    ]
    figure = Image.new("RGB", (sum(panel.width for panel in panels), height))
    for index, panel in enumerate(panels):
        figure.paste(panel, (sum(previous.width for previous in panels[:index]), 0))
    return figure


def _get_side(tree: Tree, branch: Branch) -> str:
    """Return `R`, `L` or an empty string."""
    main_names = (ancestor.name for ancestor in tree.path_to(branch.id) if ancestor.name in ("RMB", "LMB"))
    return (branch.lobe or next(main_names, None) or "")[:1]


def _plot_view(tree: Tree, branches: Sequence[Branch], axes: np.ndarray, height: int, title: str) -> Image.Image:
    """Draw an orthographic projection. The rows of `axes` are the image's x, y and depth axes in LPS."""
    points = np.vstack([branch.points for branch in tree.branches[1:] or tree.branches]) @ axes.T
    lower, upper = points.min(0)[:2] - (8, 20), points.max(0)[:2] + 8
    pixels_per_mm = SUPERSAMPLING * height / max(upper[1] - lower[1], 0.8 * (upper[0] - lower[0]))
    image = Image.new("RGB", (int(pixels_per_mm * (upper[0] - lower[0])), SUPERSAMPLING * height), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14 * SUPERSAMPLING)
    labels = []
    for branch in sorted(branches, key=lambda branch: -branch.points.mean(0) @ axes[2]):
        polyline = pixels_per_mm * (branch.points @ axes[:2].T - lower)
        color = SEGMENT_COLORS.get(branch.segment or "", "#444444" if branch.lobe else LOBE_COLORS[None])
        width = max(2, round(0.45 * pixels_per_mm * np.nan_to_num(branch.diameter_mm)))
        draw.line(polyline.ravel().tolist(), color, width, "curve")
        if branch.name and branch.parent is not None:
            anchor = polyline[len(polyline) // 2]
            centroid = np.vstack([descendant.points for descendant in tree.beyond(branch.id)]).mean(0)
            position = pixels_per_mm * (axes[:2] @ centroid - lower) if branch.segment else anchor
            labels.append((branch.name, anchor, position, color if branch.segment else "black"))
    for name, anchor, position, color in labels:
        draw.line([*anchor, *position], "black", 1)
        draw.ellipse([*(anchor - 4), *(anchor + 4)], "black")
        draw.text(tuple(position), name, color, font, "mm", stroke_width=2 * SUPERSAMPLING, stroke_fill="white")
    draw.text((image.width / 2, 4), title, "black", font, "ma", stroke_width=2 * SUPERSAMPLING, stroke_fill="white")
    return image.reduce(SUPERSAMPLING)
