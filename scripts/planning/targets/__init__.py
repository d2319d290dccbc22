"""Targets, and the readers of their input formats."""
