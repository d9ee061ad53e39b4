"""The cluster's side of a job: restores the workspace from storage, runs a command in it, and saves it again."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import rotdet
from rotdet.api.workspace import Workspace
from rotdet.data.sources.provider import KNOWN_SOURCES, SUBMISSION
from rotdet.pipeline.cluster.snapshots import read_snapshot, save_snapshot
from rotdet.pipeline.cluster.submit import FORMAT_VERSION
from rotdet.pipeline.ray.file_transfer import download_files, get_node_cache
from rotdet.pipeline.scaffold import DVC_CONFIG
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError, check_version
from rotdet.utils.logging import log_message

_SNAPSHOT_INTERVAL_SECONDS = 300


def run_job(packed: Workspace, name: str) -> int:
    """Return the command's exit status. A workspace that ``submit_job`` did not pack runs ``dvc repro``."""
    job_directory = get_node_cache() / "jobs" / name
    job_directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(job_directory.with_name(f"{name}.lock"), timeout=0):
            shutil.rmtree(job_directory)
            try:
                return _run_command(packed, name, job_directory)
            finally:
                shutil.rmtree(job_directory, ignore_errors=True)
    except Timeout as error:
        raise InputError(f"another job of the workspace {name} is running") from error


def _run_command(packed: Workspace, name: str, job_directory: Path) -> int:
    workspace = Workspace(job_directory / "workspace", packed.params)
    command, environment = _restore_workspace(packed, workspace, name), _create_environment(job_directory / "bin")

    def run_dvc(*arguments: str) -> int:
        process = subprocess.run(
            [job_directory / "bin/dvc", *arguments], cwd=workspace.root, env=environment, capture_output=True
        )
        return process.returncode

    if (workspace.root / "dvc.lock").exists():
        run_dvc("fetch")  # an output that it cannot fetch is recomputed
    finished = threading.Event()
    snapshot_thread = threading.Thread(target=_save_periodically, args=(workspace, name, finished), daemon=True)
    snapshot_thread.start()
    signal.signal(signal.SIGTERM, lambda *_: None)  # `ray job stop` signals the command too
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=workspace.root, env=environment, **pipe) as process:  # type: ignore[call-overload]
        # The pipe ends only once a stage that outlives DVC has left its checkpoint.
        for line in process.stdout:
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    finished.set()
    snapshot_thread.join()
    save_snapshot(workspace, name)
    if (workspace.root / "dvc.lock").exists() and run_dvc("push"):
        log_message("`dvc push` failed, so the next job will recompute some outputs")
    return process.returncode


def _restore_workspace(packed: Workspace, workspace: Workspace, name: str) -> list[str]:
    """Restore the workspace from the package and its last snapshot, and return the command."""
    root = workspace.root
    shutil.copytree(packed.root, root, ignore=shutil.ignore_patterns("..*"))  # Kubernetes' own, in a mounted volume
    record: dict[str, Any] = {"version": FORMAT_VERSION, "command": ["dvc", "repro"], "files": {}}
    if (root / SUBMISSION).exists():
        record = json.loads((root / SUBMISSION).read_text())
        check_version(SUBMISSION, record["version"], FORMAT_VERSION)
    download_files(workspace.storage, read_snapshot(workspace, name) | record["files"], root, link_data=True)
    (root / "data").mkdir(exist_ok=True)
    if not workspace.source.exists():
        source = workspace.params.data.source
        workspace.source.symlink_to("raw" if source in KNOWN_SOURCES else root / Path(source).expanduser())
    workspace.plugins.mkdir(exist_ok=True)
    (root / "rotdet").symlink_to(Path(rotdet.__file__).parent)  # a checkout's stages depend on the source
    remote = "    no_scm = true\n    remote = storage\n['remote \"storage\"']\n"
    remote += f"    url = {(workspace.storage / 'dvc').location}\n"
    write_atomically(root / ".dvc/config", DVC_CONFIG + remote)
    return record["command"]


def _create_environment(scripts: Path) -> dict[str, str]:
    """Put scripts for this Python's rotdet and DVC on PATH, since the rotdet that came with the job has none."""
    for module in ("rotdet", "dvc"):
        write_atomically(scripts / module, f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m {module} "$@"\n')
        (scripts / module).chmod(0o700)
    # Ray limits a job's entry point to one thread.
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    return environment | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}


def _save_periodically(workspace: Workspace, name: str, finished: threading.Event) -> None:
    """Limit the work that is lost with this node."""
    while not finished.wait(_SNAPSHOT_INTERVAL_SECONDS):
        try:
            save_snapshot(workspace, name)
        except (InputError, OSError) as error:
            log_message(f"the workspace was not saved this time: {error}")
