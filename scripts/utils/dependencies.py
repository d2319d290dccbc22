"""Checks for optional dependencies."""

from importlib.util import find_spec

from ..errors import MissingDependencyError

# Distribution names rather than this package's extras, which do not exist for a downloaded bundle.
PIP_REQUIREMENTS = {"itk": '"itk-io<6"', "highdicom": "highdicom"}


def require_module(module: str, purpose: str) -> None:
    """Raise `MissingDependencyError`, naming `purpose` and the pip command, unless `module` is installed."""
    if find_spec(module) is None:
        raise MissingDependencyError(
            f"{purpose} needs {module}, which is not installed: pip install {PIP_REQUIREMENTS[module]}"
        )
