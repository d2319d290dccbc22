"""The two orthographic projections of an RAS volume that the preview and the comparison image show."""

from typing import NamedTuple

ANTERIOR_AXIS, SUPERIOR_AXIS = 1, 2


class Projection(NamedTuple):
    """A projection along one RAS axis. The image's vertical axis is always `SUPERIOR_AXIS`.

    Attributes:
        horizontal_axis: The volume axis along the image's width. Its indices increase to the left.
        depth_axis: The volume axis along the viewing direction.
        left_label: The anatomical direction at the image's left edge.
        right_label: The anatomical direction at the image's right edge.
    """

    horizontal_axis: int
    depth_axis: int
    left_label: str
    right_label: str


PROJECTIONS = (Projection(0, 1, "R", "L"), Projection(1, 0, "A", "P"))  # from the front, and from the patient's left
