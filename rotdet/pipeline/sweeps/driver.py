"""``rotdet sweep``: checks everything, runs the remaining trials, and reports."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from filelock import Timeout

from rotdet.api.prepared import overlaps_training
from rotdet.api.stamps import check_earlier_stages
from rotdet.api.workspace import Workspace
from rotdet.config.params import locate_setting_errors
from rotdet.models.initialization import check_buildable
from rotdet.pipeline.dvc import run_dvc
from rotdet.pipeline.ray.machines import list_machines
from rotdet.pipeline.ray.session import list_training_files, open_ray_session
from rotdet.pipeline.resources import WorkerResources, allocate_resources
from rotdet.pipeline.sweeps.plan import Plan, Trial
from rotdet.pipeline.sweeps.record import get_sweep_directory, get_sweep_lock
from rotdet.pipeline.sweeps.report import report_sweep
from rotdet.pipeline.sweeps.search import Search
from rotdet.pipeline.sweeps.sweep_logger import SweepLogger
from rotdet.training.augment import PhotometricAugmentation
from rotdet.utils.errors import InputError, SettingError
from rotdet.utils.logging import log_message
from rotdet.utils.package import require_module


def check_plan(plan: Plan) -> WorkerResources:
    """Check that each model and augmentation can be built, and return the resources of a trial."""
    machines = list_machines(plan.workspace.params.run)
    with locate_setting_errors(plan.path, {}):
        resources = allocate_resources(machines, "resources", concurrent=True, **asdict(plan.settings.resources))
    for trial in {trial.variant: trial for trial in plan.trials + plan.search_extremes}.values():
        try:
            check_buildable(trial.params.model, Workspace(plan.workspace.root, trial.params).get_plugin_files())
            if trial.params.augment.photometric:
                PhotometricAugmentation(trial.params.augment.photometric)
        except InputError as error:
            raise InputError(f"{plan.path}: {trial.variant}: {error}") from error
    return resources


def run_sweep(plan: Plan) -> None:
    """Prepare the data, run the trials that have no stored result, and write the report."""
    require_module("ray", "a sweep")
    resources, workspace = check_plan(plan), plan.workspace
    get_sweep_directory(workspace, plan.name).mkdir(parents=True, exist_ok=True)
    try:
        with get_sweep_lock(workspace, plan.name), _prepare_data(workspace):
            trained_on = overlaps_training(workspace, plan.scored_splits)
            if trained_on and plan.settings.held_out:
                raise SettingError(
                    "splits.score", "holds scenes that are trained on; this sweep trains on train and scores on val"
                )
            logger, status = SweepLogger(plan, trained_on), "KILLED"
            try:
                _run_remaining_trials(plan, logger, resources)
                status = "FAILED" if any(entry.status == "failed" for entry in logger.record.trials) else "FINISHED"
            except Exception:
                status = "FAILED"
                raise
            finally:
                logger.close(status)
    except Timeout as error:
        raise InputError(f"another process is running the sweep {plan.name}") from error
    report_sweep(workspace, plan.name)
    if failed := sum(entry.status == "failed" for entry in logger.record.trials):
        raise InputError(f"{failed} of {len(logger.record.trials)} trials failed; the report says why")


@contextmanager
def _prepare_data(workspace: Workspace) -> Iterator[None]:
    """Bring the tiles up to date through DVC, and keep them from changing during the block."""
    if not (workspace.root / "dvc.yaml").exists():
        check_earlier_stages(workspace, "tile")
    elif run_dvc(["repro", "--quiet", "tile"], workspace.root, sys.stderr):
        raise InputError("the data could not be prepared; `dvc repro tile` shows why")
    with workspace.lock_data():
        yield


def _run_remaining_trials(plan: Plan, logger: SweepLogger, resources: WorkerResources) -> None:
    search = None
    if plan.settings.search:
        base = logger.create_job(plan.create_trial("", plan.settings.seeds[0], {}))
        search = Search(plan, get_sweep_directory(plan.workspace, plan.name), base.key)

    def on_trial_end(trial: Trial) -> None:
        if search:
            search.tell(trial, logger.entries[trial.name].status, logger.entries[trial.name].score)

    def skip_finished(trials: Iterator[Trial]) -> Iterator[Trial]:
        """A trial whose result is stored, by this sweep or another, only has to be logged."""
        for trial in trials:
            entry = logger.entries.get(trial.name) or logger.add(trial)
            if not logger.jobs[trial.name].read_metrics():
                yield trial
                continue
            if entry.status != "finished":
                logger.start(trial)
                logger.end(trial.name, "finished")
            on_trial_end(trial)

    known_trials = search.list_earlier_trials() if search else plan.trials
    for trial in known_trials:
        logger.add(trial)
    logger.save()
    trials = skip_finished(
        itertools.chain(filter(search.is_unfinished, known_trials), search.suggest_trials())
        if search
        else iter(known_trials)
    )
    if (first := next(trials, None)) is None:
        return
    total = plan.settings.budget.trials if search else len(known_trials)
    finished_count = sum(entry.status in ("finished", "stopped") for entry in logger.record.trials)
    log_message(
        f"sweep {plan.name}: {total} trials, {finished_count} done before, {resources.concurrent_runs} at a time"
    )
    splits, variants = plan.workspace.params.splits, [trial.params for trial in plan.trials + plan.search_extremes]
    worker_files = list_training_files(plan.workspace, variants, splits.validate + plan.scored_splits)
    # Ray frees a stopped trial's Train workers through the dashboard.
    with open_ray_session(plan.workspace, worker_files, dashboard=plan.settings.resources.workers > 1) as session:
        from rotdet.pipeline.sweeps.ray_tune import tune_trials

        tune_trials(plan, itertools.chain([first], trials), logger, resources, session, on_trial_end)
