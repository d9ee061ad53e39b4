"""The ``run`` section of the settings."""

import re
from dataclasses import dataclass
from typing import Literal

from rotdet.utils.errors import require, require_not_negative, require_positive


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Resources, checkpointing and tracking. They do not affect the result, so no stage depends on them."""

    workers: int = 1
    cpus: int | None = None  # per worker; by default the available cores, divided among the workers
    device: Literal["auto", "cpu", "cuda"] = "auto"
    loader_processes: int | None = None  # per worker; by default 0 on a CPU, and up to 8 for a GPU
    compile: bool = False  # train through torch.compile, which needs a C++ compiler and minutes to start
    checkpoint_minutes: float = 10.0
    restarts: int = 10  # after a worker or node failure; each resumes from the newest checkpoint
    storage: str | None = None  # such as s3://bucket/prefix: for checkpoints and, on a cluster, for data too
    resume_across_code: bool = False  # resume a run that another version of the code started
    tracking_uri: str | None = None  # by default MLFLOW_TRACKING_URI, or else mlflow.db in the workspace
    experiment: str = "rotdet"

    def __post_init__(self) -> None:
        require_positive(self, "workers", *(["cpus"] if self.cpus is not None else []))
        require_not_negative(
            self, "checkpoint_minutes", "restarts", *(["loader_processes"] if self.loader_processes else [])
        )
        location = self.storage or "/"
        require("://" in location or location.startswith("/"), "storage", "must be a URL or an absolute path")
        # The settings are committed, sent with jobs and shown in reports.
        for key, variable_pattern in (("storage", "AWS_*"), ("tracking_uri", "MLFLOW_TRACKING_*")):
            secret = re.search(r"//[^/]*@|\?.*(password|token|secret|key)", getattr(self, key) or "", re.IGNORECASE)
            require(
                not secret, key, f"must hold no credentials; put them in the {variable_pattern} environment variables"
            )
