"""The machines that a run may use: this one, or the Ray cluster that ``RAY_ADDRESS`` names."""

import os

from rotdet.config.run import RunSettings
from rotdet.pipeline.resources import Machine, WorkerResources, allocate_resources
from rotdet.utils.errors import SettingError
from rotdet.utils.package import require_module
from rotdet.utils.parallel import get_cpu_count


def is_on_cluster() -> bool:
    """Return True if RAY_ADDRESS names a cluster."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def needs_ray(settings: RunSettings) -> bool:
    """Return False for one worker on this machine, which runs in the calling process."""
    return settings.workers > 1 or is_on_cluster()


def list_machines(settings: RunSettings) -> list[Machine]:
    """Return each machine's resources, without GPUs if run.device is cpu."""
    if is_on_cluster():
        require_module("ray", "the cluster that RAY_ADDRESS names")
        from rotdet.pipeline.ray.connection import list_live_nodes

        machines = [
            Machine(*(int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))) for node in list_live_nodes()
        ]
    else:
        import torch

        machines = [Machine(get_cpu_count(), torch.cuda.device_count())]
    if settings.device == "cuda" and not any(machine.gpus for machine in machines):
        raise SettingError("run.device", "is cuda, but there is no GPU")
    return [Machine(machine.cpus, 0) for machine in machines] if settings.device == "cpu" else machines


def allocate_stage_resources(settings: RunSettings) -> WorkerResources:
    """Plan the workers of the train or the predict stage."""
    if settings.workers > 1:
        require_module("ray", f"run.workers: {settings.workers}")
    return allocate_resources(list_machines(settings), "run", settings.workers, settings.cpus)
