"""The snapshot of a job's workspace in storage, from which the next job and `rotdet cluster pull` read."""

import json
import re
import uuid
from pathlib import Path

from rotdet.api.workspace import Workspace
from rotdet.pipeline.ray.file_transfer import Manifest, download_files, list_files_recursively, upload_files
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError, check_version
from rotdet.utils.logging import log_message

FORMAT_VERSION = 1
_SNAPSHOT_PATHS = (
    "dvc.lock",
    "data/raw",
    "data/.raw.rotdet",
    "data/labels.npz",
    "data/links",
    "data/tiles",
    "data/validation.sha256",
    "data/backbones",
    "results",
    "runs/sweeps",
)


def get_workspace_name(workspace: Workspace, requested_name: str | None) -> str:
    """Return the workspace's name in storage. The default is generated once, so that workspaces can share a bucket."""
    path = workspace.runs / "workspace-name"
    if not requested_name and not path.exists():
        write_atomically(path, uuid.uuid4().hex[:12])
    name = requested_name or path.read_text().strip()
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"a workspace's name takes letters, digits, dots and hyphens; got {name!r}")
    return name


def save_snapshot(workspace: Workspace, name: str) -> None:
    """Upload the workspace's data and results."""
    files = dict(pair for part in _SNAPSHOT_PATHS for pair in list_files_recursively(workspace.root / part, part))
    record = {"version": FORMAT_VERSION, "files": upload_files(workspace.storage, files)}
    (workspace.storage / "workspaces").write(f"{name}.json", json.dumps(record))


def read_snapshot(workspace: Workspace, name: str) -> Manifest:
    """Return the snapshot's manifest, which is empty if no job has run under this name."""
    try:
        record = json.loads((workspace.storage / "workspaces").read(f"{name}.json"))
    except FileNotFoundError:
        return {}
    check_version(f"the stored workspace {name}", record["version"], FORMAT_VERSION)
    return record["files"]


def pull_results(workspace: Workspace, name: str) -> None:
    """Download ``dvc.lock`` and ``results/``."""
    selected = {
        path: item for path, item in read_snapshot(workspace, name).items() if path.startswith(("dvc.lock", "results/"))
    }
    if not selected:
        raise InputError(f"{workspace.storage.location} has no results of the workspace {name}; submit a job first")
    if workspace.weights.relative_to(workspace.root).as_posix() in selected:
        workspace.preserve_weights()
    for directory in {Path(path).parent for path in selected if Path(path).name == "report.md"}:
        output = workspace.open_output(workspace.root / directory)
        output.check(output.read_manifest())  # a report that was edited here
    previous_detections = workspace.open_output(workspace.detections).read_manifest()
    download_files(workspace.storage, selected, workspace.root)
    for name in previous_detections:  # an earlier run's other classes would be scored too
        if f"results/detections/{name}" not in selected and "results/.detections.rotdet" in selected:
            (workspace.detections / name).unlink(missing_ok=True)
    log_message(f"downloaded dvc.lock and results/, {len(selected)} files")
