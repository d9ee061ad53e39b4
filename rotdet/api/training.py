"""``train()``: the one way in which a model gets trained."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import torch

from rotdet.api.preparation import prepare_data
from rotdet.api.runs import CHECKPOINTS, HISTORY, INITIAL_WEIGHTS, WEIGHTS, Run
from rotdet.api.stamps import record_stamp
from rotdet.api.standalone import create_standalone_workspace
from rotdet.api.validation import score_model
from rotdet.api.workspace import Workspace
from rotdet.evaluation.scoring import TRAINED_ON_WARNING
from rotdet.models.base import DetectionModel
from rotdet.models.weights import Weights, replace_metadata
from rotdet.nn.devices import select_device
from rotdet.training.checkpoints import Row
from rotdet.training.dataset import TileSamples
from rotdet.training.distributed import get_rank_and_world_size, run_on_leader
from rotdet.training.loop import TrainingLoop
from rotdet.training.reporting import ProgressReporter
from rotdet.training.stopping import TrainingStopped, handle_sigterm
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import require
from rotdet.utils.logging import log_message
from rotdet.utils.memory import reuse_freed_memory
from rotdet.utils.parallel import get_cpu_count

_MAX_LOADER_PROCESSES = 8
ReportCallback = Callable[[list[Row]], None]


@dataclass(frozen=True)
class TrainingResult:
    """What ``train`` returns."""

    weights_path: Path  # for Detector.load
    metrics: dict[str, Any]  # on the validation scenes, with the keys of metrics.json; "map" is None without any
    history: list[Row]  # the losses and speed every ten steps, and "val_map" at each validation
    identity: str  # equal for runs with the same settings and data

    def __repr__(self) -> str:
        return f"TrainingResult(weights_path={str(self.weights_path)!r}, map={self.metrics['map']})"


def train(
    source: str | os.PathLike[str] | Run,
    recipe: str | os.PathLike[str] | None = None,
    output_directory: str | os.PathLike[str] = "runs/train",
    overrides: Mapping[str, Any] | None = None,
    *,
    plugins: Sequence[str | os.PathLike[str]] = (),
    overwrite: bool = False,
    on_report: ReportCallback | None = None,
    save_weights: bool = True,
) -> TrainingResult:
    """Train a detector. The same call resumes an interrupted run, and returns a finished one at once.

    It trains on one device, or on all members of an initialized torch process group, which must each call it.
    The caller's threads, random state, allocator and signal handlers are restored afterwards.

    Args:
        source: a directory of images and labels, or another value of ``data.source``. The pipeline passes a ``Run``.
        recipe: a recipe's name or a YAML file; by default "finetune" for a directory, and otherwise "quickstart".
        output_directory: receives the settings, the prepared data, checkpoints and ``results/model.safetensors``.
        overrides: settings by their dotted keys, such as ``{"train.steps": 300}``.
        plugins: the Python files that the settings name as ``my_file:callable``.
        overwrite: replace files in output_directory that rotdet did not write.
        on_report: called with the new rows of metrics, every 15 seconds and after each validation.
        save_weights: if False, the weights stay in the run's store, and ``weights_path`` is not written.
    """
    is_leader = get_rank_and_world_size()[0] == 0
    with _restore_process_state(), ExitStack() as locks:
        if not isinstance(source, Run):
            arguments = source, recipe, Path(output_directory), overrides or {}, plugins, overwrite
            source = run_on_leader(lambda: _prepare_run(create_standalone_workspace(*arguments)))
        run = source
        if is_leader:
            locks.enter_context(run.workspace.lock_data())
            locks.enter_context(run.lock())
            if save_weights:
                run.workspace.preserve_weights()  # fails now, and not after the training, on a file of the user's
            run.initialize()
        if not run_on_leader(run.is_complete):
            with handle_sigterm():
                _run_worker(run, on_report)
        return run_on_leader(lambda: _finish_run(run, save_weights))


def _prepare_run(workspace: Workspace) -> Run:
    worker_count = workspace.params.run.workers
    reason = f"is {worker_count}, but train() starts no processes; use torchrun or the pipeline"
    require(worker_count in (1, get_rank_and_world_size()[1]), "run.workers", reason)
    prepare_data(workspace)
    return Run.from_workspace(workspace)


def _run_worker(run: Run, on_report: ReportCallback | None) -> None:
    """Do this worker's part of the training, if any is left, and of the final validation."""
    params, is_leader = run.workspace.params, get_rank_and_world_size()[0] == 0
    device, cpu_count = (
        select_device(params.run.device),
        params.run.cpus or min(get_cpu_count(), torch.get_num_threads()),
    )
    loader_count = params.run.loader_processes
    if loader_count is None:
        loader_count = min(cpu_count - 1, _MAX_LOADER_PROCESSES) if device.type == "cuda" else 0
    torch.set_num_threads(max(1, cpu_count - loader_count))
    cv2.setNumThreads(0)  # loaders and workers already fill the cores
    is_validated = bool(params.splits.validate and params.train.validations)

    def validate(model: DetectionModel) -> dict[str, Any]:
        metrics = score_model(run, model, params.splits.validate, run.validation_fingerprint)
        return {"map": metrics["map"], "metrics": metrics, "key": run.validation_key}

    validation: dict[str, Any] = {}
    is_trained = run_on_leader(run.read_history) is not None
    model = run.load_weights(WEIGHTS if is_trained else INITIAL_WEIGHTS).model.to(device)
    if not is_trained:
        note = f" ({TRAINED_ON_WARNING})" if run.is_validation_trained_on else ""
        progress = TrainingLoop(
            model,
            TileSamples(run.open_tiles(), params.augment),
            params.train,
            run.store / CHECKPOINTS,
            validate if is_validated else None,
            ProgressReporter(run.step_count, params.train.batch_size, note, on_report),
            params.run.checkpoint_minutes,
            loader_count,
            compiled=params.run.compile,
        ).run()
        validation = progress.validation
        if is_leader:
            if params.train.keep == "best" and validation:
                log_message(f"keeping the weights of step {validation['step']}, whose mAP is {validation['map']:.4f}")
            run.store.write(WEIGHTS, Weights(model, run.get_metadata()).serialize())
            run.write_record(HISTORY, rows=progress.history)
    if is_validated and validation.get("key") != run.validation_key:  # the prediction settings have changed
        validation = validate(model)
    if is_leader:
        flags = {"scored_on_training_scenes": run.is_validation_trained_on, "scored_on_validation_scenes": True}
        run.write_validation(validation["metrics"] | flags if is_validated else {"map": None})
        with run.store.as_file(WEIGHTS) as path:  # a sweep's trial leaves only this file, so it gets the thresholds
            run.store.write(WEIGHTS, replace_metadata(path, run.get_metadata()))


def _finish_run(run: Run, save_weights: bool) -> TrainingResult:
    workspace = run.workspace
    run.delete_checkpoints()
    if save_weights:
        workspace.preserve_weights()
        with run.store.as_file(WEIGHTS) as path:
            write_atomically(workspace.weights, replace_metadata(path, run.get_metadata()))
        record_stamp(workspace, "train")
    return TrainingResult(workspace.weights, run.read_validation() or {}, run.read_history() or [], run.identity)


@contextmanager
def _restore_process_state() -> Iterator[None]:
    torch_threads, opencv_threads = torch.get_num_threads(), cv2.getNumThreads()
    # Reading a GPU's random state initializes CUDA, and without that the caller has none to restore.
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices), torch.enable_grad(), reuse_freed_memory():
            yield
    except TrainingStopped as stop:
        if get_rank_and_world_size()[0] == 0:
            log_message(str(stop))
        raise
    finally:
        torch.set_num_threads(torch_threads)
        cv2.setNumThreads(opencv_threads)
