"""The train stage: ``train()``, with MLflow tracking and, for several workers or on a cluster, Ray Train."""

import json
from dataclasses import asdict

from rotdet.api.runs import FORMAT_VERSION, Run
from rotdet.api.stamps import check_earlier_stages
from rotdet.api.training import train
from rotdet.api.workspace import Workspace
from rotdet.pipeline.ray.machines import allocate_stage_resources, needs_ray
from rotdet.pipeline.ray.session import list_training_files, open_ray_session
from rotdet.pipeline.tracking.tracker import Tracker
from rotdet.utils.atomic import write_atomically
from rotdet.utils.logging import log_message
from rotdet.utils.tables import write_csv

_TRACKED_SECTIONS = ("data", "splits", "tile", "model", "train", "augment")


def run_train_stage(workspace: Workspace) -> None:
    """Train, resume an interrupted run of the same identity, or reuse a finished one."""
    params = workspace.params
    params.train.check_workers(params.run.workers)
    resources = allocate_stage_resources(params.run)
    workspace.preserve_weights()
    with workspace.lock_data():
        check_earlier_stages(workspace, "tile")
        with Run.from_workspace(resources.apply(workspace)).lock() as run:
            run.initialize()  # before tracking begins, so that an invalid setting leaves no failed run
            tracker = Tracker(workspace, run.identity, f"{params.model.name}-{run.identity[:6]}")
            tags = {"data_hash": run.data_hash, "scored_on_training_scenes": run.is_validation_trained_on}
            tracker.begin(tags, {name: asdict(getattr(params, name)) for name in _TRACKED_SECTIONS})
            with tracker.end_with_status():
                if run.read_history() is None:
                    device = "GPU" if resources.gpus else f"CPU ({resources.cpus} core{'s' * (resources.cpus > 1)})"
                    log_message(f"training {run.identity}: {run.step_count} steps on {params.run.workers} x {device}")
                if needs_ray(params.run) and not run.is_complete():
                    with open_ray_session(
                        workspace, list_training_files(workspace, [], params.splits.validate)
                    ) as session:
                        from rotdet.pipeline.ray.training import train_on_ray

                        train_on_ray(run, resources, session, tracker.log_rows)
                result = train(run, on_report=tracker.log_rows)
                tracker.log_rows(result.history)
                tracker.log_files(result.weights_path)
    write_csv(workspace.results / "plots" / "training.csv", [row for row in result.history if "loss" in row])
    record = {"version": FORMAT_VERSION, "identity": run.identity, "data_hash": run.data_hash}
    write_atomically(workspace.run_record, json.dumps(record | {"mlflow_run_id": tracker.run_id}, indent=2) + "\n")
    log_message(f"the weights of run {run.identity} are in {workspace.weights.relative_to(workspace.root)}")
