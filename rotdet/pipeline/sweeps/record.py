"""The stored state of a sweep. The driver alone writes it, and a report can read it at any time."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rotdet.api.workspace import Workspace
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import check_version

FORMAT_VERSION = 1


@dataclass
class TrialRecord:
    """The settings, status and results of a trial."""

    variant: str
    seed: int
    varied: dict[str, Any]
    params: dict[str, Any]
    identity: str  # of its run
    key: str  # of its run and how that is scored
    status: str = "waiting"  # or running, finished, stopped, failed
    error: str = ""
    metrics: dict[str, Any] | None = None
    curve: list[tuple[float, float]] = field(default_factory=list)  # step and validation mAP
    losses: list[tuple[float, float]] = field(default_factory=list)

    @property
    def score(self) -> float | None:
        """The mAP, once the trial has finished."""
        return self.metrics["map"] if self.metrics else None

    def add_rows(self, rows: list[dict[str, float]]) -> None:
        """Extend the curves with the rows that are newer than their ends."""
        for name, points in (("val_map", self.curve), ("loss", self.losses)):
            points += [
                (row["step"], row[name]) for row in rows if name in row and (not points or row["step"] > points[-1][0])
            ]


@dataclass
class SweepRecord:
    """The content of sweep.json."""

    name: str
    baseline: str | None = None
    trained_on: bool = False
    validated_on: bool = False
    trials: list[TrialRecord] = field(default_factory=list)

    @property
    def score_flags(self) -> dict[str, bool]:
        """The keys of metrics.json that record how training used the scored scenes."""
        return {"scored_on_training_scenes": self.trained_on, "scored_on_validation_scenes": self.validated_on}

    def save(self, workspace: Workspace) -> None:
        """Write the record atomically."""
        write_atomically(
            get_sweep_directory(workspace, self.name) / "sweep.json",
            json.dumps({"version": FORMAT_VERSION, **asdict(self)}),
        )

    @classmethod
    def load(cls, workspace: Workspace, name: str) -> SweepRecord:
        """Read the record, which is empty if the sweep has never run."""
        path = get_sweep_directory(workspace, name) / "sweep.json"
        if not path.exists():
            return cls(name)
        stored = json.loads(path.read_text())
        check_version(path, stored.pop("version"), FORMAT_VERSION)
        return cls(**stored | {"trials": [TrialRecord(**trial) for trial in stored["trials"]]})


def get_sweep_directory(workspace: Workspace, name: str) -> Path:
    """Return the directory of the sweep's record, lock and Optuna database."""
    return workspace.runs / "sweeps" / name


def list_sweep_names(workspace: Workspace) -> list[str]:
    """Return the names of the sweeps that have run in the workspace."""
    return sorted(path.parent.name for path in workspace.runs.glob("sweeps/*/sweep.json"))


def get_sweep_lock(workspace: Workspace, name: str) -> FileLock:
    """Return the lock that the sweep's driver holds."""
    return FileLock(get_sweep_directory(workspace, name) / "lock", timeout=0)


def is_running(workspace: Workspace, name: str) -> bool:
    """Return True if a driver holds the sweep's lock."""
    try:
        with get_sweep_lock(workspace, name):
            return False
    except Timeout:
        return True
