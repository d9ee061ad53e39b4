"""Ray for the duration of a stage: a local instance, or the cluster that ``RAY_ADDRESS`` names."""

import os
import signal
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rotdet.api.preparation import prepare_initial_weights
from rotdet.api.prepared import load_splits
from rotdet.api.workspace import Workspace
from rotdet.config.params import Params
from rotdet.data.raster.fingerprint import list_image_files
from rotdet.pipeline.ray.file_transfer import SharedFiles
from rotdet.pipeline.ray.local import start_local_ray
from rotdet.pipeline.ray.machines import is_on_cluster, list_machines

_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",  # the sweep decides how many start
}


@dataclass(frozen=True)
class Session:
    """The part of a Ray session that workers need."""

    temporary_directory: Path  # on the driver's machine
    on_cluster: bool = False
    shared_files: SharedFiles | None = None  # if workers may not see the workspace itself

    def localize_workspace(self, workspace: Workspace) -> Workspace:
        """Return the driver's workspace as a worker on this machine can read it."""
        return replace(workspace, root=self.shared_files.download(), is_copy=True) if self.shared_files else workspace


@contextmanager
def open_ray_session(workspace: Workspace, worker_files: Iterable[Path], dashboard: bool = False) -> Iterator[Session]:
    """Start or join Ray. worker_files are the workspace's paths that workers read. Import Ray only in the block."""
    os.environ.update(_ENVIRONMENT)
    if not is_on_cluster():
        with start_local_ray(list_machines(workspace.params.run)[0].gpus, dashboard) as temporary_directory:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # instead of Ray's, so that runs are closed
            yield Session(temporary_directory)
        return
    from rotdet.pipeline.ray.connection import check_storage_reachable

    check_storage_reachable(workspace)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="rotdet-") as directory:
        shared_files = SharedFiles.upload(workspace, worker_files) if workspace.params.run.storage else None
        yield Session(Path(directory), True, shared_files)


def list_training_files(workspace: Workspace, variants: Iterable[Params], splits: Iterable[str]) -> Iterator[Path]:
    """Yield the paths that workers read to train with these settings, and to score on these splits."""
    yield from (workspace.labels, workspace.tiles, workspace.plugins)
    for scene in load_splits(workspace, list(splits)).scenes:
        yield from list_image_files(workspace.source / scene.image)
    for params in variants:
        if path := prepare_initial_weights(replace(workspace, params=params), for_transfer=True):
            yield path
