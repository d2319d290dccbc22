"""The airway tree: its data model, its extraction from a mask, and the anatomical labeling of its branches."""

from .extraction.tracer import Tracer
from .labeling.namer import Namer
from .tree import Branch, Tree

__all__ = ["Branch", "Namer", "Tracer", "Tree"]
