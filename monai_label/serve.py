"""Start a MONAI Label server on the loopback interface, with its `monaibundle` sample app and a copy of this bundle.

Run it with an interpreter that has `monailabel` installed, as `make monai-label` does.
"""

import argparse
import filecmp
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL_NAME = "airway"
HOST = "127.0.0.1"


def copy_bundle(source: Path, destination: Path) -> None:
    """Copy the bundle at `source` to `destination`.

    Code, configs and `shipped.pt` are always replaced. `model.pt` is kept if training has changed it.
    """
    for subdirectory in ("configs", "scripts"):
        if (destination / subdirectory).exists():
            shutil.rmtree(destination / subdirectory)
        shutil.copytree(source / subdirectory, destination / subdirectory, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.rmtree(destination / "training", ignore_errors=True)  # the copies of scans that a stopped run left
    served_weights, shipped_weights = destination / "models" / "model.pt", destination / "models" / "shipped.pt"
    served_weights.parent.mkdir(exist_ok=True)
    if served_weights.exists() and not _have_same_content(served_weights, shipped_weights):
        print(f"Keeping the trained weights in {served_weights}; delete that file to return to the shipped ones.")
    else:
        shutil.copyfile(source / "models" / "model.pt", served_weights)
        served_weights.with_name("split.json").unlink(missing_ok=True)  # lists the previous weights' training scans
    shutil.copyfile(source / "models" / "model.pt", shipped_weights)


def _have_same_content(path: Path, other_path: Path) -> bool:
    return other_path.exists() and filecmp.cmp(path, other_path, shallow=False)


def main() -> None:
    """Parse the arguments, lock the server directory and run the server."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", help="directory of scans (.nii.gz, .nii or .nrrd); also receives submitted labels")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--server-directory", type=Path, default=ROOT / "runs" / "monai-label", help="server directory")
    arguments = parser.parse_args()
    studies_directory = Path(arguments.studies).expanduser().resolve()
    server_directory = arguments.server_directory.expanduser().resolve()
    if not arguments.studies or not studies_directory.is_dir():
        sys.exit(f"error: STUDIES must be a directory of scans, not {arguments.studies!r}")

    from filelock import FileLock, Timeout

    server_directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(server_directory / "lock", timeout=0):
            run_server(studies_directory, arguments.port, server_directory)
    except Timeout:
        sys.exit(f"error: a server is running in {server_directory}: stop it, or set SERVER to another directory")


def run_server(studies_directory: Path, port: int, server_directory: Path) -> None:
    """Install the app and the bundle in `server_directory`, and serve until interrupted."""
    app_directory = server_directory / "app"
    shutil.copytree(Path(sys.prefix, "monailabel", "sample-apps", "monaibundle"), app_directory, dirs_exist_ok=True)
    copy_bundle(ROOT, app_directory / "model" / MODEL_NAME)
    os.chdir(server_directory)
    os.environ["MONAI_LABEL_SESSION_PATH"] = str(server_directory / "sessions")  # keep uploads out of ~/.cache
    # MONAI Label leaves rejected uploads in the temporary directory, so use a private one and clear it at startup.
    shutil.rmtree(server_directory / "tmp", ignore_errors=True)
    (server_directory / "tmp").mkdir(mode=0o700)
    tempfile.tempdir = str(server_directory / "tmp")
    # Multi-GPU training runs the first `torchrun` on PATH.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    from monailabel.main import Main  # imported late, because it reads the environment at import time

    print(f"Serving {studies_directory} at http://{HOST}:{port}; Ctrl+C stops the server.", flush=True)
    sys.argv = ["monailabel", "start_server", "--app", str(app_directory), "--studies", str(studies_directory)]
    sys.argv += ["--host", HOST, "--port", str(port), "--uvicorn_app", "middleware:app"]
    for key, value in {"models": MODEL_NAME, "zoo_source": "local", "sam2": "false"}.items():
        sys.argv += ["--conf", key, value]
    Main().run()


if __name__ == "__main__":
    main()
