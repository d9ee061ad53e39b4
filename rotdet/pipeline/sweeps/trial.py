"""One trial, in its Ray Tune worker: train, score and store. It reports to the driver through ``tune.report``."""

import json
import traceback
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from rotdet.api.prepared import fingerprint_splits
from rotdet.api.runs import Run
from rotdet.api.training import train
from rotdet.api.validation import score_model
from rotdet.pipeline.ray.session import Session
from rotdet.pipeline.resources import WorkerResources
from rotdet.training.checkpoints import Row
from rotdet.utils.errors import InputError
from rotdet.utils.fingerprint import fingerprint_value


@dataclass
class TrialJob:
    """A run, with the splits on which a sweep scores it."""

    run: Run
    splits: tuple[str, ...]

    @cached_property
    def splits_fingerprint(self) -> str:
        """The fingerprint of the scored scenes when the sweep began."""
        return fingerprint_splits(self.run.workspace, self.splits)

    @cached_property
    def key(self) -> str:
        """The run's identity, and a digest that distinguishes scores of the same weights."""
        params = self.run.workspace.params
        scoring = [asdict(params.predict), asdict(params.evaluate), self.splits_fingerprint]
        return f"{self.run.identity}-{fingerprint_value(scoring)[:8]}"

    @property
    def record_name(self) -> str:
        """The name of the metrics' record in the run's store."""
        return f"scores-{self.key.rpartition('-')[2]}.json"

    def read_metrics(self) -> dict[str, Any] | None:
        """Return the stored metrics, or None if the trial has not finished."""
        record = self.run.read_record(self.record_name)
        return record["metrics"] if record and self.run.read_history() is not None else None


def run_trial(config: dict[str, Any]) -> None:
    """Tune's trainable. An exception is reported as a result, so that the sweep can name its cause."""
    try:
        _train_and_score(**config)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = "" if isinstance(error, InputError) else f" ({Path(frame.filename).name}:{frame.lineno})"
        _report(failure=f"{type(error).__name__}: {error}{location}")
    else:
        _report(scored=True)


def _train_and_score(job: TrialJob, resources: WorkerResources, session: Session) -> None:
    worker_count, on_report = job.run.workspace.params.run.workers, partial(_report_rows, job.run)
    workspace = resources.apply(job.run.workspace)
    # Variants that differ only in their prediction settings share a run.
    with replace(job.run, workspace=session.localize_workspace(workspace)).lock(wait=True) as run:
        if worker_count == 1:
            train(run, on_report=on_report, save_weights=False)
        elif not run.is_complete():
            from rotdet.pipeline.ray.training import train_on_ray

            run.initialize()
            train_on_ray(replace(run, workspace=workspace), resources, session, on_report)
    if job.splits_fingerprint == run.validation_fingerprint and "classes" in (
        validation := run.read_validation() or {}
    ):
        metrics = validation
    else:
        torch.set_num_threads(resources.cpus * (1 if session.on_cluster else worker_count))
        model = run.load_weights().model.to("cuda" if resources.gpus and worker_count == 1 else "cpu")
        metrics = score_model(run, model, job.splits, job.splits_fingerprint)
    run.write_record(job.record_name, metrics=metrics)


def _report_rows(run: Run, rows: list[Row]) -> None:
    """ASHA judges a trial at each validation but the last, after which stopping would save nothing."""
    last_row, progress = rows[-1], {}
    if "val_map" in last_row and last_row["step"] < run.step_count:
        validation_index = round(last_row["step"] / run.step_count * run.workspace.params.train.validations)
        progress = {"validation": validation_index, "val_map": last_row["val_map"]}
    _report(rows=json.dumps(rows), **progress)


def _report(**result: object) -> None:
    from ray import tune

    tune.report(result)
