"""`rotdet init`: creates a Git and DVC workspace from a recipe."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rotdet.api.standalone import load_recipe
from rotdet.config.params import format_params
from rotdet.data.sources.provider import KNOWN_SOURCES, find_linked_files
from rotdet.pipeline.git import run_git
from rotdet.recipes import get_template_path
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError
from rotdet.utils.files import read_text

# `dvc exp show` and `dvc plots diff` read the metrics and plots from Git.
_GITIGNORE = "__pycache__/\n/.venv/\n/data/\n/runs/\n/mlflow.db*\n/mlruns/\n/dvc_plots/\n"
_GITIGNORE += "/results/*\n!/results/metrics.json\n!/results/plots/\n"
DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"


def create_workspace(directory: Path, recipe: str | None, overrides: Mapping[str, Any], overwrite: bool = False) -> str:
    """Write the workspace's files, commit them if it is a new repository, and return the recipe's name."""
    workspace, recipe_path = load_recipe(directory, recipe, overrides, overwrite, "--set")
    heading = "".join(re.findall(r"^#.*\n", read_text(recipe_path), re.MULTILINE))
    source_dependencies = re.compile(r"^( *deps:\n)?( *- rotdet/.*\n)+", re.MULTILINE)  # only a checkout has these
    stages = source_dependencies.sub("", read_text(get_template_path("dvc.yaml")))
    source = workspace.params.data.source
    if source not in KNOWN_SOURCES and any(find_linked_files(workspace.root / source)):
        stages = stages.replace("always_changed: false", "always_changed: true")
    files = {
        "params.yaml": f"{heading}\n{format_params(workspace.params)}",
        "dvc.yaml": stages,
        ".dvc/config": DVC_CONFIG,
        ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
    }
    if not shutil.which("git"):
        raise InputError("a workspace needs Git, which is not on PATH")
    workspace.claim_outputs([*files, "dvc.lock"])
    ignore_path = directory / ".gitignore"
    files[ignore_path.name] = (f"{read_text(ignore_path)}\n" if ignore_path.exists() else "") + _GITIGNORE
    if not workspace.plugins.exists():
        files["plugins/.gitkeep"] = ""
    for name, text in files.items():
        write_atomically(directory / name, text)
    if not (directory / ".git").exists():
        run_git(directory, "init", "--initial-branch=main")
        run_git(directory, "add", *files)
        has_author = run_git(directory, "config", "user.email")
        author = [] if has_author else ["-c", "user.name=rotdet", "-c", "user.email=rotdet@localhost"]
        run_git(directory, *author, "commit", "--message", f"Start from the recipe {recipe_path.stem}")
    return recipe_path.stem
