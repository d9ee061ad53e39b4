"""A training run and the files that it stores."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from filelock import FileLock, Timeout

from rotdet.api.identity import find_identity
from rotdet.api.preparation import prepare_initial_weights
from rotdet.api.prepared import fingerprint_splits, overlaps_training
from rotdet.api.workspace import Workspace
from rotdet.data.tiles.store import TileStore
from rotdet.data.tiles.writer import INDEX
from rotdet.models.initialization import build_initial_model
from rotdet.models.plugins import allow_plugins
from rotdet.models.weights import Weights
from rotdet.structures.metadata import ModelMetadata
from rotdet.training.batches import count_steps
from rotdet.training.checkpoints import Row
from rotdet.utils.errors import InputError, check_version
from rotdet.utils.fingerprint import fingerprint_value
from rotdet.utils.storage import StorageDirectory

FORMAT_VERSION = 1
WEIGHTS, INITIAL_WEIGHTS, HISTORY, CHECKPOINTS = "model.safetensors", "start.safetensors", "history.json", "checkpoints"


@dataclass(frozen=True)
class Run:
    """Runs with equal identities give equal weights, so a run's store is also where it resumes."""

    workspace: Workspace
    identity: str
    data_hash: str
    validation_fingerprint: str
    is_validation_trained_on: bool
    step_count: int
    is_locked: bool = False  # by this process, or by the one that started it

    @classmethod
    def from_workspace(cls, workspace: Workspace) -> Self:
        """Identify the run that the workspace's settings and prepared data describe."""
        tiles = TileStore(workspace.require_stage_output("tile", workspace.tiles / INDEX).parent)
        validation = fingerprint_splits(workspace, workspace.params.splits.validate)
        identity = find_identity(workspace, tiles.digest, validation)
        is_trained_on = overlaps_training(workspace, workspace.params.splits.validate)
        step_count = count_steps(len(tiles), workspace.params.train)
        return cls(workspace, identity, tiles.digest, validation, is_trained_on, step_count)

    @property
    def store(self) -> StorageDirectory:
        """The directory of this run's checkpoints, weights and records."""
        return self.workspace.run_store / self.identity

    @property
    def validation_key(self) -> str:
        """A digest of what a validation score depends on, apart from the weights."""
        params = self.workspace.params
        return fingerprint_value([asdict(params.predict), params.evaluate.metric, self.validation_fingerprint])[:8]

    @contextmanager
    def lock(self, wait: bool = False) -> Iterator[Self]:
        """Yield this run, marked as locked. No other process on this machine can train it meanwhile."""
        if self.is_locked:
            yield self
            return
        lock = FileLock(self.workspace.runs / self.identity / "lock", timeout=-1 if wait else 0)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(f"another process is training the run {self.identity}") from error
        try:
            yield replace(self, is_locked=True)
        finally:
            lock.release()

    def read_record(self, name: str) -> dict[str, Any] | None:
        """Return a stored JSON record, or None."""
        if not self.store.exists(name):
            return None
        record = json.loads(self.store.read(name))
        check_version((self.store / name).location, record["version"], FORMAT_VERSION)
        return record

    def write_record(self, name: str, **content: Any) -> None:
        """Store a JSON record."""
        self.store.write(name, json.dumps({"version": FORMAT_VERSION, **content}))

    def read_history(self) -> list[Row] | None:
        """Return the rows of metrics if training has finished, or else None."""
        record = self.read_record(HISTORY)
        return record["rows"] if record and self.store.exists(WEIGHTS) else None

    def read_validation(self) -> dict[str, Any] | None:
        """Return the final weights' validation metrics under the current prediction settings, or None."""
        record = self.read_record(f"validation-{self.validation_key}.json")
        return record and record["metrics"]

    def write_validation(self, metrics: dict[str, Any]) -> None:
        """Store what read_validation returns."""
        self.write_record(f"validation-{self.validation_key}.json", metrics=metrics)

    def is_complete(self) -> bool:
        """Return True if nothing is left to train or validate."""
        return self.read_history() is not None and self.read_validation() is not None

    def open_tiles(self) -> TileStore:
        """Open the training tiles, after checking that they are those of this run's identity."""
        tiles = TileStore(self.workspace.tiles)
        if tiles.digest != self.data_hash:
            raise InputError(f"{self.workspace.tiles} changed after the run {self.identity} began; repeat the command")
        return tiles

    def get_metadata(self) -> ModelMetadata:
        """Return how this run's model predicts, with the thresholds of its validation if that has happened."""
        tiles, validation = self.open_tiles(), self.read_validation() or {}
        by_class = validation.get("classes")
        thresholds = by_class and tuple(by_class[name]["f1_score_threshold"] for name in tiles.classes)
        windows, predict = tiles.settings.for_prediction, self.workspace.params.predict
        return ModelMetadata(tuple(tiles.classes), windows, tiles.imagery, predict, thresholds)

    def load_weights(self, name: str = WEIGHTS) -> Weights:
        """Load one of the run's weight files."""
        with self.store.as_file(name) as path:
            return Weights.load(path, self.workspace.get_plugin_files())

    def initialize(self) -> None:
        """Store the initial weights, so that all workers have the same and a bad setting fails before they start."""
        if self.store.exists(INITIAL_WEIGHTS) or self.read_history() is not None:
            return
        params, metadata, start_from = (
            self.workspace.params,
            self.get_metadata(),
            prepare_initial_weights(self.workspace),
        )
        torch.manual_seed(params.train.seed)
        with allow_plugins(self.workspace.get_plugin_files()):
            model = build_initial_model(params.model, metadata.classes, start_from)
        self.store.write(INITIAL_WEIGHTS, Weights(model, metadata).serialize())

    def delete_checkpoints(self) -> None:
        """Keep only the weights and results of a run that has ended."""
        self.store.remove(CHECKPOINTS)
        self.store.remove(INITIAL_WEIGHTS)
