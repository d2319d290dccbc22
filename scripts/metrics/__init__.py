"""Metrics of a predicted mask against a reference."""
