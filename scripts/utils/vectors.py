"""Operations on arrays of 3-D vectors."""

import numpy as np


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale (..., 3) vectors to unit length. A zero vector stays zero."""
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)


def project_perpendicular(vectors: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the component of (..., 3) `vectors` that is perpendicular to the unit `directions`."""
    return vectors - (vectors * directions).sum(-1, keepdims=True) * directions


def draw_perpendicular(direction: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a (3,) unit vector that is perpendicular to the unit `direction`."""
    return normalize_vectors(project_perpendicular(rng.normal(size=3), direction))
