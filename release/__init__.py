"""Builds and validates the release archive for the MONAI model zoo."""
