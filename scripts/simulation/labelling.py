"""The rule that decides which part of the rendered lumen is labeled."""

from dataclasses import dataclass

import numpy as np

# In voxels. Half a voxel's diagonal would label every voxel on a centerline; this is enough to keep them connected.
MIN_LABEL_RADIUS = 0.75
INSET_RAMP_MM = (0.8, 1.3)  # radii over which the inset rises from 0: it would erase a thinner lumen
WALL_MASS_EXPONENT = -0.3


@dataclass(frozen=True)
class Labelling:
    """A labeling rule. The default labels the true lumen of `Chest.airways`.

    Attributes:
        inset_mm: the label ends this far inside the wall.
        radius_per_blur: label an airway only if its radius exceeds this multiple of the scanner's blur sigma, or more
            if its wall is light. A network trained on unresolved airways learns to predict them beside all arteries.
        min_radius_mm: lower bound of the radius threshold that `radius_per_blur` sets.
        min_ignored_fraction: `bronchiole_label` marks only airways with at least this fraction of the threshold radius.
    """

    inset_mm: float = 0
    radius_per_blur: float | None = None
    min_radius_mm: float = 0
    min_ignored_fraction: float = 0

    def label_lumen(self, distance: np.ndarray, radius: np.ndarray, voxel_mm: float) -> np.ndarray:
        """Return the boolean label of a distance field and its radii, both in voxels."""
        low, high = INSET_RAMP_MM
        inset = self.inset_mm / voxel_mm * ((radius * voxel_mm - low) / (high - low)).clip(0, 1)
        return distance < np.maximum(MIN_LABEL_RADIUS - radius, -inset)

    def compute_threshold_mm(self, blur_mm: float, wall_mass: float) -> float | None:
        """Return the smallest labeled radius for a blur sigma and a relative wall mass, or None if there is no rule."""
        if not self.radius_per_blur:
            return None
        return max(self.radius_per_blur * blur_mm * wall_mass**WALL_MASS_EXPONENT, self.min_radius_mm)


TRUE_LUMEN = Labelling()
