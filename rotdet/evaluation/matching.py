"""Finds the pairs of detections and ground truth objects with IoU of at least 0.5. All metrics use these pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rotdet.geometry import iou, quad_bounds
from rotdet.geometry.bounds_index import BoundsIndex
from rotdet.structures.dataset import Scene

MIN_IOU = 0.5
_MAX_DENSE_PAIRS = 1 << 22  # above this, a spatial index is faster than the full IoU matrix
_QUERY_BATCH_SIZE = 1024

_Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]  # detection indices, object indices, IoUs


@dataclass
class ClassOverlaps:
    """One class's N detections, in descending order of score, and their P overlaps with its M objects."""

    scores: np.ndarray  # (N,)
    scene_indices: np.ndarray  # (N,)
    is_ignored: np.ndarray  # (M,) True for difficult objects that do not count
    detection_indices: np.ndarray  # (P,)
    object_indices: np.ndarray  # (P,)
    ious: np.ndarray  # (P,)

    @property
    def ground_truth_count(self) -> int:
        """The number of objects that count toward recall."""
        return int((~self.is_ignored).sum())


class GroundTruth:
    """The objects of all scenes, in one table that is sorted by class and then by scene."""

    def __init__(self, scenes: Sequence[Scene], count_difficult: bool) -> None:
        scenes = [*scenes, Scene("")]  # np.concatenate needs at least one array
        labels = np.concatenate([scene.labels for scene in scenes])
        order = np.argsort(labels, kind="stable")
        self._labels = labels[order]
        self._scene_indices = np.repeat(np.arange(len(scenes)), [len(scene.labels) for scene in scenes])[order]
        self._quads = np.concatenate([scene.quads for scene in scenes])[order]
        self._is_ignored = (np.concatenate([scene.difficult for scene in scenes])[order] != 0) & (not count_difficult)

    def find_overlaps(
        self, label: int, scene_indices: np.ndarray, scores: np.ndarray, quads: np.ndarray
    ) -> ClassOverlaps:
        """Compare one class's detections with the objects in the same scenes. Equal scores keep their order."""
        order = np.argsort(-scores, kind="stable")
        scene_indices = scene_indices[order]
        objects = slice(*np.searchsorted(self._labels, [label, label + 1]))
        gt_quads, gt_scene_indices = self._quads[objects], self._scene_indices[objects]
        by_scene = np.argsort(scene_indices, kind="stable")
        gt_scenes = np.flatnonzero(np.bincount(gt_scene_indices))
        quads = quads.take(order[by_scene], axis=0)
        ranges = [
            np.searchsorted(sorted_indices, [gt_scenes, gt_scenes + 1]).T.tolist()
            for sorted_indices in (scene_indices[by_scene], gt_scene_indices)
        ]
        pairs: list[_Pairs] = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
        for (start, end), (gt_start, gt_end) in zip(*ranges, strict=True):
            for rows, columns, ious in _find_pairs(quads[start:end], gt_quads[gt_start:gt_end]) if end > start else ():
                pairs.append((by_scene[rows + start], columns + gt_start, ious))
        columns_of_pairs = map(np.concatenate, zip(*pairs, strict=True))
        return ClassOverlaps(scores[order], scene_indices, self._is_ignored[objects], *columns_of_pairs)


def _find_pairs(quads: np.ndarray, gt_quads: np.ndarray) -> Iterator[_Pairs]:
    """Yield, in batches, the pairs in one scene whose IoU is at least MIN_IOU."""
    if len(quads) * len(gt_quads) <= _MAX_DENSE_PAIRS:
        ious = iou(quads, gt_quads).ravel()
        (selected,) = (ious >= MIN_IOU).nonzero()
        rows, columns = np.divmod(selected, len(gt_quads))
        yield rows, columns, ious[selected]
        return
    index = BoundsIndex(quad_bounds(gt_quads))
    for start in range(0, len(quads), _QUERY_BATCH_SIZE):
        batch = quads[start : start + _QUERY_BATCH_SIZE]
        rows, columns = index.query(quad_bounds(batch))
        ious = iou(batch[rows], gt_quads[columns], aligned=True)
        is_match = ious >= MIN_IOU
        yield rows[is_match] + start, columns[is_match], ious[is_match]
