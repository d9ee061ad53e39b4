"""The predict stage. With several workers, or on a cluster, Ray distributes the scenes."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from rotdet.api.prepared import load_dataset, select_scored_splits
from rotdet.api.stamps import check_earlier_stages, record_stamp
from rotdet.api.workspace import Workspace
from rotdet.data.raster.fingerprint import list_image_files
from rotdet.inference.cache import PredictionCache, clear_cache
from rotdet.inference.detector import Detector
from rotdet.inference.files import FileResults, detect_files
from rotdet.inference.outputs import write_detections
from rotdet.models.weights import read_classes
from rotdet.pipeline.ray.machines import allocate_stage_resources, needs_ray
from rotdet.pipeline.ray.session import Session, open_ray_session
from rotdet.pipeline.resources import WorkerResources
from rotdet.structures.dataset import Scene
from rotdet.structures.detections import ImageSource
from rotdet.utils.logging import log_message
from rotdet.utils.memory import reuse_freed_memory

_CACHE_NAME = "predicted"


def run_predict_stage(workspace: Workspace) -> None:
    """Write the detections on splits.score, and a submission zip for each of splits.predict."""
    params, dataset = workspace.params, load_dataset(workspace)
    check_earlier_stages(workspace, "train")
    classes = read_classes(workspace.require_stage_output("train", workspace.weights))
    scored = dataset.select_splits(select_scored_splits(params.splits, dataset))
    submitted = {f"{name}.zip": dataset.select_splits([name]) for name in params.splits.predict}
    images = list(dict.fromkeys(scene.image for scenes in (scored, *submitted.values()) for scene in scenes))
    resources = allocate_stage_resources(params.run)
    with workspace.lock_data():
        shards = (
            _predict_on_ray(workspace, images, resources)
            if needs_ray(params.run)
            else [_predict_shard(workspace, images, resources)]
        )
    by_image = {image: detections for shard in shards for image, detections in shard.require_complete().items()}

    def write_scenes(scenes: list[Scene], staged: Path, destination: Path) -> None:
        named = [replace(by_image[scene.image], source=ImageSource(scene.name, Path(scene.image))) for scene in scenes]
        write_detections(named, classes, staged)
        log_message(f"wrote the detections of {len(scenes)} scenes to {destination.relative_to(workspace.root)}")

    with workspace.open_output(workspace.detections, versioned=True).stage(["*"]) as staged:
        write_scenes(scored, staged, workspace.detections)
    (submissions := workspace.results / "submission").mkdir(exist_ok=True)
    with workspace.open_output(submissions, versioned=True).stage(["*"]) as staged:
        for name, scenes in submitted.items():
            write_scenes(scenes, staged / name, submissions / name)
    record_stamp(workspace, "predict")
    clear_cache(workspace.runs / _CACHE_NAME)


@reuse_freed_memory()
def _predict_shard(
    workspace: Workspace, images: list[str], resources: WorkerResources, session: Session | None = None
) -> FileResults:
    workspace = session.localize_workspace(workspace) if session else workspace
    torch.set_num_threads(resources.cpus)
    device, plugins = "cuda" if resources.gpus else "cpu", workspace.get_plugin_files()
    detector = Detector.load(workspace.weights, device, plugins, **asdict(workspace.params.predict))
    cache = PredictionCache(workspace.runs / _CACHE_NAME, detector.metadata, [workspace.weights, *plugins])
    return detect_files(detector, {image: workspace.source / image for image in images}, cache)


def _predict_on_ray(workspace: Workspace, images: list[str], resources: WorkerResources) -> list[FileResults]:
    worker_count = workspace.params.run.workers
    image_files = [path for image in images for path in list_image_files(workspace.source / image)]
    with open_ray_session(workspace, [workspace.weights, workspace.plugins, *image_files]) as session:
        import ray

        log_message(f"predicting {len(images)} scenes on {worker_count} workers")
        task: Any = ray.remote(_predict_shard).options(num_cpus=resources.cpus, num_gpus=resources.gpus)
        return ray.get(
            [task.remote(workspace, images[rank::worker_count], resources, session) for rank in range(worker_count)]
        )
