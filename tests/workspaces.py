"""Creates and inspects real workspaces."""

import os
import re
import shlex
from importlib.util import find_spec

import pytest

from rotdet import cli
from rotdet.pipeline.tracking.tracker import MlflowClient

FEW_SCENES = "data.generated={train_scenes: 4, val_scenes: 2, test_scenes: 1, side: 300}"
CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray has no build for this Python")
needs_two_cores = pytest.mark.skipif(CPU_COUNT < 2, reason="needs two cores")


def init_workspace(directory, *settings, recipe="quickstart"):
    invoke(shlex.join(["init", str(directory), "--recipe", recipe, *(f"--set={setting}" for setting in settings)]))
    return directory


def list_executed_stages(process):
    return re.findall(r"Running stage '(\w+)'", process.stdout)


def list_mlflow_runs(workspace):
    """Return a client, and all runs, oldest first."""
    client = MlflowClient(f"sqlite:///{workspace}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("rotdet").experiment_id], order_by=["start_time"])


def invoke(command):
    """Run a rotdet command in this process."""
    cli.app(shlex.split(command), standalone_mode=False)


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
