"""Helpers that do not depend on the rest of the package: geometry, sparse voxels, files and processes."""
