"""Simulated chest CT with exact airway labels."""

from .labelling import Labelling

__all__ = ["Labelling"]
