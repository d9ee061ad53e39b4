"""Starts a Ray node that requires the cluster's token, probes no cloud metadata, and checkpoints before it stops."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from rotdet.pipeline.ray.local import NO_METADATA_PROBE, get_ray_command
from rotdet.utils.errors import InputError
from rotdet.utils.parallel import get_cpu_count

_STOP_TIMEOUT_SECONDS = 25  # Kubernetes and Slurm kill after 30


def run_node(ray_options: Sequence[str]) -> int:
    """Run ``ray start`` with these options in the foreground, and return its exit status."""
    if not (
        {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys() or (Path.home() / ".ray/auth_token").exists()
    ):
        raise InputError(
            "a node needs the cluster's token: create one with `ray get-auth-token --generate`, and copy it"
        )
    with tempfile.TemporaryDirectory(prefix="rotdet-home-") as home:
        # The node's home is the user's, plus the one file.
        with contextlib.suppress(OSError):
            (Path.home() / ".cache").mkdir(exist_ok=True)
        for entry in Path.home().iterdir():
            if entry.name != NO_METADATA_PROBE:
                Path(home, entry.name).symlink_to(entry)
        Path(home, NO_METADATA_PROBE).write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_REPORT_URL": "unsent:",  # with its reports off, a head still reports that they are
            "RAY_worker_niceness": "0",
        }
        cores = (
            [] if any(option.startswith("--num-cpus") for option in ray_options) else [f"--num-cpus={get_cpu_count()}"]
        )
        command = [*get_ray_command(), "start", "--block", *cores, *ray_options]
        # In a session of its own, a signal to our group reaches it only through us.
        with subprocess.Popen(command, env=environment, start_new_session=True) as node:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            try:
                return node.wait()
            except KeyboardInterrupt:
                _stop_workers(psutil.Process(node.pid))
                node.terminate()
    return 0


def _stop_workers(node: psutil.Process) -> None:
    workers = []
    for process in node.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                process.terminate()
                workers.append(process)
    psutil.wait_procs(workers, _STOP_TIMEOUT_SECONDS)
