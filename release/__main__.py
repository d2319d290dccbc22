"""Zip the last commit as a bundle, and keep the zip only if it meets the model zoo's rules."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from .pins import METADATA_FILE
from .rules import find_violations

BUNDLE_NAME = "airway_ct_segmentation"


def build_archive(repository: Path, output_directory: Path) -> Path:
    """Archive the HEAD commit of `repository` into `output_directory`, and return the archive's path.

    Only committed files are included, so scans or fine-tuned weights in the working tree cannot be published.

    Raises:
        SystemExit: if the archive violates a rule. It is then not kept.
    """

    def run_git(*arguments: str | Path) -> bytes:
        return subprocess.run(["git", "-C", repository, *arguments], check=True, stdout=subprocess.PIPE).stdout

    if run_git("status", "--porcelain", "--untracked-files=no"):
        print("Uncommitted changes are not included.")
    version = json.loads(run_git("show", f"HEAD:{METADATA_FILE}"))["version"]
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
        archive = Path(temporary_directory, f"{BUNDLE_NAME}_v{version}.zip").absolute()
        run_git("archive", "--prefix", f"{BUNDLE_NAME}/", "--output", archive, "HEAD")
        if violations := find_violations(archive):
            raise SystemExit("\n".join(f"error: {violation}" for violation in violations))
        return archive.replace(output_directory / archive.name)


def main() -> None:
    """Build the release of this checkout."""
    parser = argparse.ArgumentParser(prog="python -m release", description=__doc__)
    parser.add_argument("output_directory", nargs="?", default="dist", type=Path)
    output_directory = parser.parse_args().output_directory
    try:
        print(f"{build_archive(Path(__file__).parent.parent, output_directory)} meets the rules in docs/zoo.md.")
    except subprocess.CalledProcessError:  # git has already printed the cause
        raise SystemExit("error: a release must be built from a git checkout") from None


if __name__ == "__main__":
    main()
