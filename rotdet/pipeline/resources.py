"""Allocates cores and GPUs to workers. The train and predict stages and sweeps all plan with this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rotdet.api.workspace import Workspace
from rotdet.utils.errors import SettingError


@dataclass(frozen=True)
class Machine:
    """The resources of one node."""

    cpus: int
    gpus: int

    def count_slots(self, cpus: int, gpus: float) -> int:
        """Return how many workers of this size fit. A fraction of a GPU cannot span two."""
        return min(self.cpus // cpus, self.gpus * int(1 / gpus + 1e-9) if gpus else self.cpus)


@dataclass(frozen=True)
class WorkerResources:
    """The resources of each worker, and the number of runs that fit at once."""

    cpus: int
    gpus: float
    concurrent_runs: int = 1

    def apply(self, workspace: Workspace) -> Workspace:
        """Return the workspace with these resources in its run settings."""
        settings = replace(workspace.params.run, cpus=self.cpus, device="cuda" if self.gpus else "cpu")
        return replace(workspace, params=replace(workspace.params, run=settings))


def allocate_resources(
    machines: Sequence[Machine],
    section: str,
    workers: int,
    cpus: int | None,
    gpus: float | None = None,
    concurrent: bool = False,
) -> WorkerResources:
    """Plan a run of this many workers. section is the prefix of their settings, for the error message.

    By default a worker gets a GPU if there are any. It gets the most cores with which the run fits or, if concurrent,
    with which the most runs fit.
    """
    gpus = int(any(machine.gpus for machine in machines)) if gpus is None else gpus
    if concurrent:
        choices = [
            min((machine.cpus // slots for machine in machines if (slots := machine.count_slots(1, gpus))), default=1)
        ]
    else:
        max_cpus = max(
            (machine.cpus // max(machine.gpus, 1) for machine in machines if machine.gpus or not gpus), default=1
        )
        choices = list(range(max(max_cpus, 1), 0, -1))
    for cpu_count in [cpus] if cpus else choices:
        if run_count := sum(machine.count_slots(cpu_count, gpus) for machine in machines) // workers:
            return WorkerResources(cpu_count, gpus, run_count if concurrent else 1)
    available = f"{sum(machine.cpus for machine in machines)} CPUs, {sum(machine.gpus for machine in machines)} GPUs"
    raise SettingError(
        f"{section}.workers",
        f"is {workers}, which with {cpu_count} CPUs and {gpus:g} GPUs each requires {workers * cpu_count} CPUs and "
        f"{workers * gpus:g} GPUs; available: {available}",
    )
