"""Runs trials on Ray Tune. Import this only inside ``open_ray_session``."""

import contextlib
import io
import json
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from rotdet.pipeline.ray.session import Session
from rotdet.pipeline.resources import WorkerResources
from rotdet.pipeline.sweeps.plan import MAX_TRIALS, Plan, Trial
from rotdet.pipeline.sweeps.sweep_logger import SweepLogger
from rotdet.pipeline.sweeps.trial import run_trial


class _TrialSearcher(Searcher):
    """Gives Tune the next trial whenever one can start, and logs the results. The SweepLogger holds its state."""

    def __init__(
        self,
        trials: Iterator[Trial],
        logger: SweepLogger,
        max_concurrent: int,
        job: dict[str, Any],
        on_trial_end: Callable[[Trial], None],
    ) -> None:
        super().__init__()
        self.trials, self.logger, self.max_concurrent, self.job, self.on_trial_end = (
            trials,
            logger,
            max_concurrent,
            job,
            on_trial_end,
        )
        self.running: dict[str, Trial] = {}
        self.exhausted = False

    def suggest(self, trial_id: str) -> Any:
        if len(self.running) >= self.max_concurrent:
            return None
        if (trial := next(self.trials, None)) is None:
            self.exhausted = True
            return Searcher.FINISHED
        self.running[trial_id] = trial
        self.logger.start(trial)
        return {"job": self.logger.jobs[trial.name], **self.job}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "rows" in result and trial_id in self.running:
            self.logger.log_progress(self.running[trial_id].name, json.loads(result["rows"]))

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self.on_trial_result(trial_id, result or {})
        trial, result = self.running.pop(trial_id), result or {}
        failure = result.get("failure") or ("its process died, perhaps for lack of memory" if error else "")
        self.logger.end(trial.name, "failed" if failure else "finished" if result.get("scored") else "stopped", failure)
        self.on_trial_end(trial)

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher so as to restore it, which the SweepLogger does instead


def tune_trials(
    plan: Plan,
    trials: Iterator[Trial],
    logger: SweepLogger,
    resources: WorkerResources,
    session: Session,
    on_trial_end: Callable[[Trial], None],
) -> None:
    """Run the trials. Raises KeyboardInterrupt if Tune was interrupted, which Tune itself only logs."""
    is_single_worker = plan.settings.resources.workers == 1
    deadline = time.monotonic() + 60 * (plan.settings.budget.minutes or float("inf"))

    def take_until_deadline() -> Iterator[Trial]:
        while time.monotonic() < deadline and (trial := next(trials, None)):
            yield trial

    job = {"resources": resources, "session": session}
    searcher = _TrialSearcher(take_until_deadline(), logger, resources.concurrent_runs, job, on_trial_end)
    # A trial that only drives Ray Train must hold none of what its workers need, or it deadlocks.
    trial_resources = (
        {"cpu": resources.cpus, "gpu": resources.gpus} if is_single_worker else {"cpu": 0.0, "memory": 1 << 20}
    )
    asha = ASHAScheduler("validation", "val_map", "max", max_t=1000, grace_period=1, reduction_factor=2)
    tuner = tune.Tuner(
        tune.with_resources(run_trial, trial_resources),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=asha if plan.settings.search else None,
            num_samples=MAX_TRIALS + 1,
            reuse_actors=is_single_worker,  # saves each trial the import of torch
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(name=uuid.uuid4().hex, storage_path=str(session.temporary_directory), verbose=0),
    )
    with contextlib.redirect_stdout(io.StringIO()):  # Tune's banner describes its own bookkeeping
        tuner.fit()
    if searcher.running or not searcher.exhausted:
        raise KeyboardInterrupt
