"""The driver's connection to a cluster."""

import logging
import os
import uuid
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rotdet.api.workspace import Workspace
from rotdet.utils.errors import InputError, SettingError
from rotdet.utils.storage import StorageDirectory

_PROBE_TIMEOUT_SECONDS = 90


def list_live_nodes() -> list[dict[str, Any]]:
    """Return the cluster's live nodes, after connecting to it if necessary."""
    if not ray.is_initialized():
        try:
            ray.init(address=os.environ["RAY_ADDRESS"], logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"the cluster that RAY_ADDRESS names cannot be joined: {error}") from error
    return [node for node in ray.nodes() if node["Alive"]]


def get_node_options(node_id: str) -> dict[str, Any]:
    """Return the options of a task or actor that runs on this node and reserves none of its cores."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def _get_read_error(directory: StorageDirectory, name: str) -> str | None:
    try:
        directory.read(name)
    except FileNotFoundError:
        return "a file that was just written is not there"
    except (InputError, OSError) as error:
        return str(error)
    return None


def check_storage_reachable(workspace: Workspace) -> None:
    """Raise unless every node with CPUs can read a file that the driver stores."""
    directory, name = workspace.run_store, f"probe-{uuid.uuid4().hex}"
    nodes = [node for node in list_live_nodes() if node["Resources"].get("CPU")]
    directory.write(name, name)
    try:
        probes = [
            ray.remote(_get_read_error).options(**get_node_options(node["NodeID"])).remote(directory, name)
            for node in nodes
        ]
        answered, _ = ray.wait(probes, num_returns=len(probes), timeout=_PROBE_TIMEOUT_SECONDS)
        for node, probe in zip(nodes, probes, strict=True):
            if (
                error_message := ray.get(probe)
                if probe in answered
                else f"no answer in {_PROBE_TIMEOUT_SECONDS} seconds"
            ):
                raise SettingError(
                    "run.storage",
                    f"must be a location that every node reaches, such as s3://bucket/prefix, but the node "
                    f"{node['NodeManagerAddress']} cannot read {directory.location}: {error_message}",
                )
    finally:
        directory.remove(name)
