"""Keeps a sweep's record and its MLflow runs consistent with its trials. Only the driver writes to either."""

from dataclasses import asdict

from rotdet.api.prepared import overlaps_validation
from rotdet.api.runs import Run
from rotdet.api.workspace import Workspace
from rotdet.pipeline.sweeps.plan import Plan, Trial
from rotdet.pipeline.sweeps.record import SweepRecord, TrialRecord
from rotdet.pipeline.sweeps.trial import TrialJob
from rotdet.pipeline.tracking.tracker import PARENT_TAG, Tracker, open_sweep_tracker, select_tracked_metrics
from rotdet.training.checkpoints import Row
from rotdet.utils.fingerprint import fingerprint_value
from rotdet.utils.logging import log_message

_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "waiting": "KILLED", "failed": "FAILED"}


class SweepLogger:
    """Writes each change of a trial's status to sweep.json and to MLflow."""

    def __init__(self, plan: Plan, trained_on: bool) -> None:
        validated_on = overlaps_validation(plan.workspace, plan.scored_splits)
        self.workspace, self.record = plan.workspace, SweepRecord(plan.name, plan.baseline, trained_on, validated_on)
        self._earlier_entries = {
            (entry.variant, entry.key): entry for entry in SweepRecord.load(plan.workspace, plan.name).trials
        }
        self.scored_splits = plan.scored_splits
        self.jobs: dict[str, TrialJob] = {}
        self.entries: dict[str, TrialRecord] = {}
        self._trackers: dict[str, Tracker] = {}
        self.parent = open_sweep_tracker(plan.workspace, plan.name)
        self.parent.end_running_children()  # those of a driver that was killed
        self.parent.begin(self.record.score_flags, {})

    def create_job(self, trial: Trial) -> TrialJob:
        """Identify the trial's run."""
        return TrialJob(Run.from_workspace(Workspace(self.workspace.root, trial.params)), self.scored_splits)

    def add(self, trial: Trial) -> TrialRecord:
        """Add a trial, with the final status that an earlier call left, if any."""
        job = self.jobs[trial.name] = self.create_job(trial)
        settings = {name: section for name, section in asdict(trial.params).items() if name != "run"}
        entry = TrialRecord(trial.variant, trial.seed, trial.varied, settings, job.run.identity, job.key)
        earlier = self._earlier_entries.get((entry.variant, entry.key))
        if earlier and earlier.status != "running" and (earlier.status != "finished" or job.read_metrics()):
            entry = earlier
        self.entries[trial.name] = entry
        self.record.trials.append(entry)
        return entry

    def save(self) -> None:
        """Write sweep.json."""
        self.record.save(self.workspace)

    def start(self, trial: Trial) -> None:
        """Mark the trial as running, and open its MLflow run."""
        run, entry = self.jobs[trial.name].run, self.entries[trial.name]
        identity = fingerprint_value([self.parent.run_id, trial.variant, entry.key])[:24]
        tracker = Tracker(run.workspace, identity, trial.name, {PARENT_TAG: self.parent.run_id})
        tags = {"data_hash": run.data_hash, "run": run.identity} | self.record.score_flags
        tracker.begin(tags, {"variant": trial.variant, **entry.params})
        self._trackers[trial.name], entry.status, entry.error = tracker, "running", ""
        self.save()

    def log_progress(self, name: str, rows: list[Row]) -> None:
        """Log a running trial's new rows of metrics."""
        self.entries[name].add_rows(rows)
        self._trackers[name].log_rows(rows)
        self.save()

    def end(self, name: str, status: str, error: str = "") -> None:
        """Record the trial's final status and results, and end its MLflow run."""
        job, entry, tracker = self.jobs[name], self.entries[name], self._trackers.pop(name)
        entry.status, entry.error = status, error
        if status == "finished":
            history = job.run.read_history() or []
            entry.metrics, entry.curve, entry.losses = job.read_metrics(), [], []
            entry.add_rows(history)
            tracker.log_rows(history)
            tracker.log_results(select_tracked_metrics(entry.metrics or {}))
        elif status == "stopped":
            job.run.delete_checkpoints()
        outcome = {"stopped": "stopped early by ASHA", "waiting": "interrupted"}.get(status, status)
        tracker.set_tags({"outcome": outcome, **({"error": error[:5000]} if error else {})})
        tracker.end(_MLFLOW_STATUS[status])
        self.save()
        detail = f"mAP {entry.score:.4f}" if entry.score is not None else error
        log_message(": ".join(filter(None, [name, outcome, detail])))

    def close(self, status: str) -> None:
        """Mark the running trials as interrupted, and end the parent run with this status."""
        for name in list(self._trackers):
            self.end(name, "waiting")
        self.save()
        self.parent.end(status)
