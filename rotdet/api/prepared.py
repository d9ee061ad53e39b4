"""Reads a workspace's prepared data."""

from collections.abc import Sequence
from dataclasses import replace

from rotdet.api.workspace import Workspace
from rotdet.config.data import SplitSettings
from rotdet.data.raster.fingerprint import fingerprint_image
from rotdet.data.splits import has_training_overlap
from rotdet.structures.dataset import Dataset
from rotdet.utils.fingerprint import fingerprint_value, persist_digests


def load_dataset(workspace: Workspace) -> Dataset:
    """Return the converted labels of all splits."""
    return Dataset.load(workspace.require_stage_output("convert", workspace.labels))


def load_splits(workspace: Workspace, splits: Sequence[str]) -> Dataset:
    """Return the converted labels of these splits."""
    dataset = load_dataset(workspace)
    return replace(dataset, scenes=dataset.select_splits(splits))


def select_scored_splits(splits: SplitSettings, dataset: Dataset) -> tuple[str, ...]:
    """Return splits.score or its default, which depends on the data."""
    if splits.score is not None:
        return splits.score
    has_test_labels = any(scene.split == "test" and scene.labelled for scene in dataset.scenes)
    return ("test",) if has_test_labels and "test" not in splits.train + splits.validate else ("val",)


def get_scored_splits(workspace: Workspace) -> tuple[str, ...]:
    """Return the splits that the pipeline scores."""
    return select_scored_splits(workspace.params.splits, load_dataset(workspace))


def fingerprint_splits(workspace: Workspace, splits: Sequence[str]) -> str:
    """Return a digest of these splits' labels and images."""
    dataset = load_splits(workspace, splits)
    with persist_digests(workspace.data / ".digests.json"):
        images = [fingerprint_image(workspace.source / scene.image) for scene in dataset.scenes]
    return fingerprint_value([list_objects(dataset), images, dataset.classes, dataset.count_difficult])


def list_objects(dataset: Dataset) -> list[list[object]]:
    """Return each scene's name and objects as plain values."""
    return [
        [scene.name, scene.quads.tolist(), scene.labels.tolist(), scene.difficult.tolist()] for scene in dataset.scenes
    ]


def overlaps_training(workspace: Workspace, splits: Sequence[str]) -> bool:
    """Return True if a scene of these splits is trained on."""
    dataset = load_dataset(workspace)
    training_scenes = dataset.select_splits(workspace.params.splits.train)
    return has_training_overlap(dataset.select_splits(splits), training_scenes, workspace.source)


def overlaps_validation(workspace: Workspace, splits: Sequence[str]) -> bool:
    """Return True if a scene of these splits chooses the checkpoint and the thresholds during training."""
    dataset, params = load_dataset(workspace), workspace.params
    validated = {scene.split for scene in dataset.select_splits(params.splits.validate)}
    return bool(params.train.validations) and any(scene.split in validated for scene in dataset.select_splits(splits))
