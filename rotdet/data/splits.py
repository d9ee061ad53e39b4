"""Holds scenes out for validation, and detects scores on content that was trained on."""

import zlib
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from rotdet.data.leakage import (
    find_copy_groups,
    find_overlap_groups,
    find_tile_groups,
    get_scene_qualifiers,
    have_overlap,
    list_source_names,
    read_footprints,
)
from rotdet.structures.dataset import Dataset, Scene
from rotdet.structures.names import normalize_scene_name, repair_encoding
from rotdet.utils.errors import InputError
from rotdet.utils.logging import log_message


def hold_out_validation(dataset: Dataset, val_fraction: float) -> None:
    """Assign scenes without a split to "train" and, if there is no "val", move about val_fraction of them there.

    Tiles of one scene, overlapping rasters and copies of one image stay together. A group's split depends on a hash
    of its name, so adding scenes does not move it. Images are compared only if dataset.image_directory is set.
    """
    for scene in dataset.scenes:
        scene.split = scene.split or "train"
    if val_fraction == 0 or any(scene.split == "val" for scene in dataset.scenes):
        return
    scenes, directory = dataset.select_splits(["train"]), dataset.image_directory
    if len(scenes) < 2:
        raise InputError("one scene cannot be split; set data.val_fraction to 0 to score the scene that is trained on")
    copies = list(find_copy_groups(scenes, directory)) if directory else []
    overlaps = find_overlap_groups(read_footprints(scenes, directory)) if directory else ()
    groups = _merge_groups(len(scenes), chain(copies, overlaps, find_tile_groups(scenes)))
    names = list_source_names(scenes)
    if len(groups) == 1:
        log_message(
            "all training scenes are tiles, overlaps or copies of each other, so the validation score will be too "
            "high; add independent scenes for a true score"
        )
        groups, names = _merge_groups(len(scenes), copies), [scene.name.rpartition("/")[2] for scene in scenes]
        groups = groups if len(groups) > 1 else _merge_groups(len(scenes), ())
    keys = [_get_key(scene, name) for scene, name in zip(scenes, names, strict=True)]
    for group in _select_groups(groups, keys, val_fraction):
        for index in group:
            scenes[index].split = "val"


def _get_key(scene: Scene, source_name: str) -> str:
    """Return the name to hash. It does not depend on the other scenes, unlike scene.name."""
    stem = scene.name.rpartition("/")[2]
    name = stem if normalize_scene_name(stem) == source_name else source_name
    return repair_encoding("/".join([*get_scene_qualifiers(scene), name]))


def _select_groups(groups: list[list[int]], keys: list[str], val_fraction: float) -> list[list[int]]:
    """Return the validation groups: at least one, and not all."""

    def compute_hash(group: list[int]) -> float:
        # The shortest name is the likeliest to be the original, and to stay when copies or later images are added.
        key = min((keys[index] for index in group), key=lambda key: (len(key), key))
        return zlib.crc32(key.encode()) / 2**32

    # A group with most of the scenes would leave little to train on.
    candidates = [group for group in groups if len(group) <= max(0.5, val_fraction) * len(keys)]
    ranked = sorted((compute_hash(group), group) for group in candidates)
    count = sum(value < val_fraction for value, _ in ranked)
    return [group for _, group in ranked[: min(max(count, 1), len(groups) - 1)]]


def _merge_groups(count: int, groups: Iterable[list[int]]) -> list[list[int]]:
    """Return the connected components of range(count), where each of groups connects its members."""
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(range(count))
    for group in groups:
        for index in group[1:]:
            components.merge(group[0], index)
    return [sorted(component) for component in components.subsets()]


def has_training_overlap(scored: Sequence[Scene], trained: Sequence[Scene], directory: Path) -> bool:
    """Return True if a scored scene is a training scene, a copy or tile of the same image, or overlaps one on the map.

    The scenes' image paths are relative to directory.
    """
    if not scored or not trained:
        return False
    if {scene.image for scene in scored} & {scene.image for scene in trained} - {""}:
        return True
    scenes = [*scored, *trained]
    groups = chain(find_tile_groups(scenes), find_copy_groups(scenes, directory))
    if any(min(group) < len(scored) <= max(group) for group in groups):
        return True
    footprints = read_footprints(scored, directory)
    return bool(footprints) and have_overlap(footprints.values(), read_footprints(trained, directory).values())
