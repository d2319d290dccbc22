"""Colors shared by the exporters, as 8-bit sRGB."""

from PIL import ImageColor

from ..tree.anatomy import LOBE_COLORS

BRIDGED_COLOR = (227, 0, 27)  # equals COLORS.bridged in report/web/colors.js


def get_lobe_color(lobe: str | None) -> tuple[int, ...]:
    """Return the (red, green, blue) of a lobe. None selects the color of branches outside any lobe."""
    return ImageColor.getrgb(LOBE_COLORS[lobe])
