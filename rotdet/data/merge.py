"""Merges other tools' per-tile detections into per-scene detections."""

import numpy as np

from rotdet.data.tiles.names import TileName
from rotdet.geometry import nms
from rotdet.structures.detections import ClassDetections
from rotdet.utils.errors import InputError


def merge_tiles(detections: ClassDetections, iou_threshold: float) -> ClassDetections:
    """Translate one class's detections to scene coordinates and apply NMS per scene. A tie keeps the earlier row."""
    tile_indices = {name: index for index, name in enumerate(dict.fromkeys(detections.images))}
    index_by_scene: dict[str, int] = {}
    tile_table = np.empty((len(tile_indices), 5))
    for name, index in tile_indices.items():
        if not (tile := TileName.parse(name)):
            raise InputError(f"{detections.path}: {name!r} is not a tile name; expected the suffix __SCALE__LEFT___TOP")
        tile_table[index] = index_by_scene.setdefault(tile.scene, len(index_by_scene)), *tile[1:]
    rows = tile_table[[tile_indices[name] for name in detections.images]]
    scene_indices = rows[:, 0].astype(np.int64)
    quads = (detections.quads + np.tile(rows[:, 3:], 4)) / np.tile(rows[:, 1:3], 4)
    kept = nms(quads, detections.scores, iou_threshold, scene_indices)
    kept = kept[np.argsort(scene_indices[kept], kind="stable")]
    names = list(index_by_scene)
    images = [names[index] for index in scene_indices[kept].tolist()]
    return ClassDetections(images, detections.scores[kept], quads[kept])
