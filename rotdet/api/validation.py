"""Scores a model on a workspace's splits, shared between the workers of a process group."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rotdet.api.prepared import fingerprint_splits, load_splits
from rotdet.api.runs import Run
from rotdet.evaluation.scoring import score_detections
from rotdet.inference.detector import Detector
from rotdet.inference.files import detect_files
from rotdet.models.base import DetectionModel
from rotdet.structures.detections import group_by_class
from rotdet.training.distributed import gather_all, get_rank_and_world_size
from rotdet.utils.errors import InputError


def score_model(run: Run, model: DetectionModel, splits: Sequence[str], fingerprint: str) -> dict[str, Any]:
    """Return the metrics of the model as it would be deployed. Raises if the splits do not have this fingerprint."""
    workspace, metadata, (rank, world_size) = run.workspace, run.get_metadata(), get_rank_and_world_size()
    dataset, detector = load_splits(workspace, splits), Detector(model, metadata.classes, **metadata.get_options())
    images = {scene.name: workspace.source / scene.image for scene in dataset.scenes[rank::world_size]}
    shards = gather_all(detect_files(detector, images, quiet=True).require_complete())
    if rank == 0 and fingerprint_splits(workspace, splits) != fingerprint:
        raise InputError(f"the scenes of {', '.join(splits)} changed while the command ran; repeat it")
    detections = {scene.name: shards[index % world_size][scene.name] for index, scene in enumerate(dataset.scenes)}
    settings = replace(workspace.params.evaluate, coco=False)
    return score_detections(dataset, group_by_class(detections, metadata.classes), settings).metrics
