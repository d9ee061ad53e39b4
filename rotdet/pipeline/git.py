"""Runs Git in a workspace."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from rotdet.data.sources.provider import SUBMISSION


def run_git(directory: Path, *arguments: str) -> str:
    """Return the command's output; empty if it fails, or if Git is not installed."""
    if not shutil.which("git"):
        return ""
    process = subprocess.run(["git", *arguments], cwd=directory, capture_output=True, text=True)
    return process.stdout.strip() if process.returncode == 0 else ""


def get_git_state(directory: Path) -> dict[str, Any]:
    """Return the commit, and whether tracked files differ from it. A cluster job has both from its submission."""
    if (directory / SUBMISSION).exists():
        return json.loads((directory / SUBMISSION).read_text())["git"]
    changes = run_git(directory, "status", "--porcelain", "--untracked-files=no")
    return {"commit": run_git(directory, "rev-parse", "HEAD"), "dirty": bool(changes)}
