"""Array algorithms that turn an airway probability map into a mask. They use no MONAI types."""

from .leak_guard import LeakGuard
from .reconnection import BranchReconnector
from .sharpness import Sharpener
from .trachea import TracheaFinder
from .tree_search import TreeSearch

__all__ = ["BranchReconnector", "LeakGuard", "Sharpener", "TracheaFinder", "TreeSearch"]
