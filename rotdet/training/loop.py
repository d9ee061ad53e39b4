"""The training loop, for one process or for each member of a torch process group."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from rotdet.config.training import TrainSettings
from rotdet.models.base import DetectionModel
from rotdet.training.batches import MicroBatches, Samples, count_steps
from rotdet.training.checkpoints import Checkpoint, Progress, Row, load_checkpoint, save_checkpoint
from rotdet.training.distributed import get_rank_and_world_size, run_on_leader
from rotdet.training.optimizer import compute_learning_rate
from rotdet.training.step import TrainingStep
from rotdet.training.stopping import TrainingStopped, stop_requested
from rotdet.utils.errors import InputError
from rotdet.utils.logging import log_message
from rotdet.utils.storage import StorageDirectory

# Raise this when the same settings and data give other weights. A test on recorded losses enforces that.
ALGORITHM_VERSION = 1
_STEPS_PER_ROW = 10  # metrics are read back from a GPU this often
_MIN_EPOCH_SECONDS = 30  # shorter epochs do not each get a checkpoint


@dataclass
class TrainingLoop:
    """Trains a model, resuming from the newest checkpoint in checkpoint_directory if there is one."""

    model: DetectionModel
    samples: Samples
    settings: TrainSettings
    checkpoint_directory: StorageDirectory
    validate: Callable[[DetectionModel], dict[str, Any]] | None = None  # on every worker; returns at least "map"
    report: Callable[[Row], None] | None = None  # on every worker
    checkpoint_minutes: float = 10.0
    loader_processes: int = 0
    should_stop: Callable[[], bool] = stop_requested.is_set  # True on one worker stops all at the same step
    compiled: bool = False

    def run(self) -> Progress:
        """Train to the last step, and leave the model with the weights that train.keep selects."""
        rank, world_size = get_rank_and_world_size()
        self.settings.check_workers(world_size)
        self.is_leader, self.batches = rank == 0, MicroBatches(self.samples, self.settings)
        self.step_count = step_count = count_steps(len(self.samples), self.settings)
        self.training_step = TrainingStep(self.model, self.settings, self.compiled)
        self.progress, self.best_state = Progress(), dict[str, Tensor]()
        self._resume()
        steps, indices = range(self.progress.step, step_count), range(rank, self.settings.micro_batch_count, world_size)
        loader = iter(self._create_loader([(step, index) for step in steps for index in indices]))
        validation_count = self.settings.validations
        validation_steps = {round(step_count * (n + 1) / validation_count) for n in range(validation_count)}
        pending: list[dict[str, Tensor]] = []
        self.saved_at = started_at = time.monotonic()
        for step in steps:
            learning_rate = compute_learning_rate(self.settings, step, step_count)
            micro_batches = ((index, next(loader)) for index in indices)
            pending.append(self.training_step.run(step, learning_rate, micro_batches, self.should_stop()))
            self.progress.step = completed_steps = step + 1
            is_milestone = completed_steps == step_count or completed_steps in validation_steps
            is_row_due, is_epoch_end = (
                is_milestone or completed_steps % _STEPS_PER_ROW == 0,
                completed_steps % self.batches.steps_per_epoch == 0,
            )
            if not (is_row_due or is_epoch_end or self.model.mean.is_cpu):
                continue
            stop = self._collect_step_metrics(pending, started_at)
            row = self._create_row(learning_rate, completed_steps in validation_steps) if is_row_due else None
            if self.is_leader and (stop or is_milestone or self._is_checkpoint_due(is_epoch_end)):
                self._save()
            if self.report and row:
                self.report(row)
            if stop and completed_steps < step_count:
                run_on_leader(bool)  # no worker may exit before the checkpoint is complete
                raise TrainingStopped(f"stopped with a checkpoint at step {completed_steps} of {step_count}")
            pending, started_at = [], time.monotonic()
        if self.best_state:
            self.model.load_state_dict(self.best_state)
        return self.progress

    def _resume(self) -> None:
        if checkpoint := run_on_leader(lambda: load_checkpoint(self.checkpoint_directory, self.model)):
            self.training_step.load_state(checkpoint.tensors)
            self.progress, self.best_state = checkpoint.progress, checkpoint.get_section("best")
            if self.is_leader:
                log_message(f"resuming from step {self.progress.step} of {self.step_count}")

    def _is_checkpoint_due(self, is_epoch_end: bool) -> bool:
        elapsed = time.monotonic() - self.saved_at
        return elapsed > 60 * self.checkpoint_minutes or (is_epoch_end and elapsed > _MIN_EPOCH_SECONDS)

    def _save(self) -> None:
        best = {f"best/{name}": tensor for name, tensor in self.best_state.items()}
        save_checkpoint(self.checkpoint_directory, Checkpoint(self.training_step.get_state() | best, self.progress))
        self.saved_at = time.monotonic()

    def _create_loader(self, keys: list[tuple[int, int]]) -> DataLoader:
        # Unlike Python's default, fork needs no __main__ guard in the caller's script, and shares the parent's memory.
        context = "fork" if self.loader_processes and sys.platform == "linux" else None
        return DataLoader(
            self.batches,
            batch_size=None,
            sampler=keys,
            num_workers=self.loader_processes,
            pin_memory=self.model.mean.is_cuda,
            multiprocessing_context=context,
        )

    def _collect_step_metrics(self, pending: list[dict[str, Tensor]], started_at: float) -> bool:
        """Read the latest steps' metrics from the device, and return True if a worker asked to stop."""
        table = torch.stack([torch.stack(list(metrics.values())) for metrics in pending]).tolist()
        progress, seconds, stop = self.progress, (time.monotonic() - started_at) / len(pending), False
        for step, values in enumerate(table, progress.step - len(pending)):
            metrics = dict(zip(pending[0], values, strict=True))
            stop, is_skipped = bool(metrics.pop("stop")) or stop, bool(metrics.pop("skipped"))
            progress.skipped += is_skipped
            progress.consecutive_skipped = progress.consecutive_skipped + 1 if is_skipped else 0
            progress.pending_metrics.append({"seconds": seconds} | ({} if is_skipped else metrics))
            if not is_skipped:
                continue
            tiles = ", ".join(map(self.samples.get_name, self.batches.get_indices(step)))
            if progress.consecutive_skipped >= self.settings.most_bad_steps:
                raise InputError(
                    f"the loss or gradient was not finite for {progress.consecutive_skipped} steps in a row, last at "
                    f"step {step + 1} on the tiles {tiles}. Lower train.lr, or check those tiles' labels"
                )
            if self.is_leader:
                log_message(f"step {step + 1} was skipped: its loss or gradient is not finite on the tiles {tiles}")
        return stop

    def _create_row(self, learning_rate: float, is_validation_due: bool) -> Row:
        """Return the mean metrics of the steps since the previous row, and add them to the history."""
        progress = self.progress
        row = {"step": progress.step, "epoch": progress.step / self.batches.steps_per_epoch, "lr": learning_rate}
        for name in max(progress.pending_metrics, key=len):
            row[name] = statistics.fmean(metrics[name] for metrics in progress.pending_metrics if name in metrics)
        row |= {"tiles_per_second": self.settings.batch_size / row.pop("seconds"), "skipped": progress.skipped}
        if is_validation_due and self.validate and (result := self.validate(self.model))["map"] is not None:
            row["val_map"] = result["map"]
            if self.settings.keep == "last" or result["map"] >= progress.validation.get("map", 0):
                progress.validation = result | {"step": progress.step}
                if self.settings.keep == "best":
                    self.best_state = {name: x.to("cpu", copy=True) for name, x in self.model.state_dict().items()}
        progress.history.append(row)
        progress.pending_metrics = []
        return row
