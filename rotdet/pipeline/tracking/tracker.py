"""MLflow: one run for each run identity, however often it is resumed."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from rotdet.api.workspace import Workspace
from rotdet.pipeline.databases import create_database
from rotdet.pipeline.git import get_git_state
from rotdet.utils.errors import InputError
from rotdet.utils.fingerprint import fingerprint_value
from rotdet.utils.yaml_files import flatten_mapping

PARENT_TAG = "mlflow.parentRunId"
_IDENTITY_TAG = "rotdet.identity"
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # or its pages open on language-model traces
logging.getLogger("mlflow").setLevel(logging.WARNING)
logging.getLogger("alembic").setLevel(logging.WARNING)


def get_tracking_uri(workspace: Workspace) -> str:
    """Return run.tracking_uri, MLFLOW_TRACKING_URI, or else the workspace's own database."""
    configured = workspace.params.run.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    return configured or f"sqlite:///{workspace.root / 'mlflow.db'}"


def prepare_store(workspace: Workspace) -> str:
    """Create the workspace's MLflow database if it needs one, and return the tracking URI."""
    uri = get_tracking_uri(workspace)
    create_database(uri, lambda temporary_uri: MlflowClient(temporary_uri).search_experiments())
    return uri


def sanitize_key(name: str) -> str:
    """Replace the characters that MLflow refuses. A changed name gets a digest, so that two never become one."""
    sanitized = re.sub(r"[^\w\-. ]|\.(?=\.)|^\.", "_", name)[:200]
    return name if sanitized == name else f"{sanitized}-{fingerprint_value(name)[:6]}"


@contextmanager
def _wrap_store_errors() -> Iterator[None]:
    """MLflow's client itself retries for about four minutes before a call fails."""
    try:
        yield
    except MlflowException as error:
        reason = re.sub(r"//[^/@\s]*@", "//", error.message)  # without any password in the address
        raise InputError(
            f"MLflow's store cannot be used; check run.tracking_uri and run.experiment: {reason}"
        ) from None


class Tracker:
    """The MLflow run with this identity, which is created if it does not exist."""

    @_wrap_store_errors()
    def __init__(
        self, workspace: Workspace, identity: str, name: str | None = None, tags: Mapping[str, str] | None = None
    ) -> None:
        self.workspace = workspace
        uri, experiment_name = prepare_store(workspace), workspace.params.run.experiment
        self.client = MlflowClient(uri)
        experiment = self.client.get_experiment_by_name(experiment_name)
        artifacts = None if uri.startswith("http") else (workspace.root / "mlruns").as_uri()
        self.experiment_id = (
            experiment.experiment_id
            if experiment
            else self.client.create_experiment(experiment_name, artifacts, _TRAINING_VIEW)
        )
        runs = self.client.search_runs([self.experiment_id], f"tags.`{_IDENTITY_TAG}` = '{identity}'")
        all_tags = {_IDENTITY_TAG: identity, **(tags or {})}
        run = runs[0] if runs else self.client.create_run(self.experiment_id, tags=all_tags, run_name=name)
        self.run_id, self._params = run.info.run_id, run.data.params
        curves = [key for key in run.data.metrics if "/" not in key]
        self._logged = {
            (row.key, row.step) for key in curves for row in self.client.get_metric_history(self.run_id, key)
        }
        self._unsent: list[Metric] = []
        self._sender = ThreadPoolExecutor(1)
        self._sending: Future[None] | None = None

    @_wrap_store_errors()
    def begin(self, tags: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Mark the run as running, and log settings as params. They must omit the ``run`` section's addresses."""
        params = [
            Param(sanitize_key(key), str(value))
            for key, value in flatten_mapping(settings)
            if sanitize_key(key) not in self._params
        ]
        self.client.log_batch(self.run_id, params=params)
        self.client.update_run(self.run_id, status="RUNNING")
        git = get_git_state(self.workspace.root)
        self.set_tags(
            {
                **tags,
                "mlflow.source.name": "rotdet",
                "mlflow.source.git.commit": git["commit"],
                "git_dirty": git["dirty"],
            }
        )

    @_wrap_store_errors()
    def set_tags(self, tags: Mapping[str, Any]) -> None:
        """Set tags of the run."""
        for key, value in tags.items():
            self.client.set_tag(self.run_id, key, value)

    def log_rows(self, rows: Iterable[Mapping[str, float]]) -> None:
        """Log each step once, in the background, so that training does not wait for an unreachable store."""
        for row in rows:
            for metric in _create_metrics(
                {key: value for key, value in row.items() if key != "step"}, int(row["step"])
            ):
                if (metric.key, metric.step) not in self._logged:
                    self._logged.add((metric.key, metric.step))
                    self._unsent.append(metric)
        if self._sending is None or self._sending.done():
            self._sending = self._sender.submit(self._send)

    def _send(self) -> None:
        """Metrics that fail stay for the next call. MLflow ignores an identical metric that is sent twice."""
        while count := len(self._unsent):
            self.client.log_batch(self.run_id, self._unsent[:count])
            del self._unsent[:count]

    @_wrap_store_errors()
    def log_results(self, values: Mapping[str, float]) -> None:
        """Log final metrics at the last step."""
        self.client.log_batch(self.run_id, _create_metrics(values, max((step for _, step in self._logged), default=0)))

    @_wrap_store_errors()
    def log_files(self, *paths: Path) -> None:
        """Log the files as artifacts."""
        for path in paths:
            self.client.log_artifact(self.run_id, str(path))

    def end_running_children(self) -> None:
        """Mark the child runs that are still running as killed."""
        query = f"tags.`{PARENT_TAG}` = '{self.run_id}' and attributes.status = 'RUNNING'"
        for child in self.client.search_runs([self.experiment_id], query):
            self.client.set_terminated(child.info.run_id, "KILLED")

    @contextmanager
    def end_with_status(self) -> Iterator[None]:
        """End the run after the block, as finished, killed or failed."""
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except KeyboardInterrupt, SystemExit:
            status = "KILLED"
            raise
        finally:
            self.end(status)

    @_wrap_store_errors()
    def end(self, status: str) -> None:
        """Send the remaining metrics, and set the run's final status."""
        self._sender.submit(self._send).result()
        self.client.set_terminated(self.run_id, status)


def open_sweep_tracker(workspace: Workspace, name: str) -> Tracker:
    """Return a sweep's parent run."""
    return Tracker(workspace, f"sweep-{hashlib.sha256(name.encode()).hexdigest()[:16]}", f"sweep {name}")


def select_tracked_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the mAPs, and the AP and F1 of each class, from the content of a metrics.json."""
    values = {key: value for key, value in metrics.items() if key.startswith("map")}
    values |= {f"{key}/{name}": row[key] for name, row in metrics["classes"].items() for key in ("ap", "f1")}
    return {key: value for key, value in values.items() if value is not None}


def _create_metrics(values: Mapping[str, float], step: int) -> list[Metric]:
    now = int(time.time() * 1000)
    return [
        Metric("/".join(map(sanitize_key, key.split("/", 1))), float(value), now, step) for key, value in values.items()
    ]
