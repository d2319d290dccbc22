"""Anatomical labeling of the branches by atlas matching. `namer.Namer` is the entry point."""
