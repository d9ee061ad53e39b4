"""The client's side of a job: packs the workspace and rotdet itself, and calls ``ray job submit``."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import rotdet
from rotdet.api.preparation import prepare_initial_weights
from rotdet.api.workspace import Workspace
from rotdet.data.sources.provider import KNOWN_SOURCES, SUBMISSION
from rotdet.pipeline.git import get_git_state
from rotdet.pipeline.ray.file_transfer import list_files_recursively, upload_files
from rotdet.pipeline.ray.local import get_ray_command
from rotdet.recipes import get_template_path
from rotdet.utils.errors import InputError, require
from rotdet.utils.files import list_files
from rotdet.utils.logging import log_message

FORMAT_VERSION = 1
_JOB_ENVIRONMENT = {"RAY_JOB_STOP_WAIT_TIME_S": "120"}  # `ray job stop` then leaves time for a checkpoint


def submit_job(
    workspace: Workspace, name: str, command: Sequence[str], package: str, ray_options: Sequence[str]
) -> int:
    """Return the exit status of ``ray job submit``. No credentials are sent: nodes have their own."""
    require(workspace.params.run.storage, "run.storage", "must name the location where a job keeps its outputs")
    server = (workspace.params.run.tracking_uri or "").startswith("http")
    require(server, "run.tracking_uri", "must name an MLflow server that the cluster reaches")
    with tempfile.TemporaryDirectory(prefix="rotdet-") as temporary_directory:
        bundle = Path(temporary_directory)
        _pack_package(package, bundle)
        _pack_workspace(workspace, command, bundle / "workspace")
        log_message(
            f"submitting `{shlex.join(command)}` for the workspace {name}; `rotdet cluster pull` fetches the results"
        )
        entry = ["python", "-m", "rotdet", "cluster", "run", "--name", name, "--params", "workspace/params.yaml"]
        options = [
            "--working-dir",
            temporary_directory,
            "--runtime-env-json",
            json.dumps({"env_vars": _JOB_ENVIRONMENT}),
        ]
        ray = [*get_ray_command(), "job", "submit", *options, *ray_options]
        # Ray hands the entry point to a shell on the cluster, so the command travels as data.
        return subprocess.run([*ray, "--", *entry], env={"RAY_AUTH_MODE": "token", **os.environ}).returncode


def _pack_package(package: str, bundle: Path) -> None:
    if package == "installed":
        for directory in rotdet.__path__:  # an editable install keeps the compiled files apart
            shutil.copytree(
                directory, bundle / "rotdet", ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
            )
        shutil.copytree(get_template_path("sweeps"), bundle / "rotdet/templates/sweeps", dirs_exist_ok=True)
    elif package.endswith(".whl"):
        with zipfile.ZipFile(package) as wheel:
            wheel.extractall(bundle)
    elif package != "none":
        raise InputError(f"--package takes installed, none, or a wheel's path; got {package}")


def _pack_workspace(workspace: Workspace, command: Sequence[str], directory: Path) -> None:
    """Pack the small files with the job, and upload the scenes and initial weights to storage."""
    root, settings = workspace.root, workspace.params.data
    small_files = {path.name: path for path in list_files(root, ".yaml", ".yml")}
    for part in (
        "plugins",
        ".dvcignore",
        *(argument for argument in command if argument.lower().endswith((".yaml", ".yml"))),
    ):
        if not (root / part).resolve().is_relative_to(root.resolve()) and part != "plugins":
            raise InputError(f"{part} lies outside the workspace, so it cannot go with the job")
        small_files |= list_files_recursively(root / part, os.path.relpath(root / part, root))
    for name, path in small_files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).mkdir() if path.is_dir() else shutil.copyfile(path, directory / name)
    prepare_initial_weights(workspace, for_transfer=True)
    large_files = dict(
        pair for part in ("data/backbones", "data/start") for pair in list_files_recursively(root / part, part)
    )
    if settings.source not in KNOWN_SOURCES:  # a directory that is not here is assumed to be on the cluster
        large_files |= list_files_recursively(root / Path(settings.source).expanduser(), "data/source")
    record = {"version": FORMAT_VERSION, "command": command, "git": get_git_state(workspace.root)}
    (directory / SUBMISSION).write_text(json.dumps(record | {"files": upload_files(workspace.storage, large_files)}))
