"""Helpers that copy the working tree, with its uncommitted changes, into a new git repository."""

import shutil
import subprocess

import pytest
from bundle import ROOT


def commit_all_files(directory):
    """Commit every file in `directory`, initializing a repository if needed. Returns `directory`."""
    git_command = [
        "git",
        "-C",
        directory,
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.org",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Add all files"]):
        subprocess.run([*git_command, *command], check=True, capture_output=True)
    return directory


def copy_checkout(directory):
    """Copy the files that git does not ignore to `directory`, and commit them. Returns `directory`."""
    if not (ROOT / ".git").exists():
        pytest.skip("this copy of the bundle is not a git checkout")
    list_command = ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(list_command, text=True).split("\0"):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    return commit_all_files(directory)
