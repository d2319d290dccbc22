"""Fixtures that build the wheel and install it in a new virtual environment."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from bundle import ROOT
from checkout import copy_checkout

from release.__main__ import BUNDLE_NAME, build_archive


class VirtualEnvironment:
    """A new virtual environment that cannot import this checkout."""

    def __init__(self, directory):
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        self.bin_dir = Path(directory, "Scripts" if os.name == "nt" else "bin")
        self.env_vars = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.env_vars["PYTHONDONTWRITEBYTECODE"] = ""  # packages are installed without bytecode

    def run_program(self, program, *arguments, expect_failure=False, cwd=None, **env_vars):
        """Run one of the environment's executables, check its exit code, and return its output."""
        process = subprocess.run(
            [self.bin_dir / program, *map(str, arguments)],
            cwd=cwd,
            env=self.env_vars | {name: str(value) for name, value in env_vars.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert bool(process.returncode) == expect_failure, process.stdout
        return process.stdout

    def install_packages(self, *requirements):
        """Install `requirements` with pip."""
        self.run_program("python", "-m", "pip", "install", "--no-compile", *requirements, cwd=self.bin_dir)


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A git repository with a copy of the working tree."""
    return copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="session")
def wheel(checkout, tmp_path_factory):
    """The wheel, built from the sdist so that both are tested."""
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", directory, checkout], check=True, cwd=directory)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="session")
def environment(wheel, tmp_path_factory):
    """A new environment with the wheel installed, without extras."""
    venv = VirtualEnvironment(tmp_path_factory.mktemp("venv"))
    pins = (ROOT / "requirements.txt").read_text().split()
    # Unpinned, pip may select a CUDA build. uv links PyTorch's gigabytes to its cache, and pip resolves the rest.
    uv_command = [sys.executable, "-m", "uv", "pip", "install", "--system-certs", "--python", venv.bin_dir / "python"]
    subprocess.run([*uv_command, *(pin for pin in pins if pin.startswith("torch=="))], check=True)
    venv.install_packages(wheel)
    return venv


@pytest.fixture(scope="module")
def bundle_dir(checkout, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundles")
    with zipfile.ZipFile(build_archive(checkout, directory)) as archive:
        archive.extractall(directory)
    return directory / BUNDLE_NAME
