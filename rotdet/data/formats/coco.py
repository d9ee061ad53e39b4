"""COCO JSON. Each quadrilateral is written as a polygon."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from rotdet.data.formats.label_file import (
    LabelFile,
    parse_image_size,
    polygon_to_quad,
    rectangle_to_quad,
    wrap_parse_errors,
)
from rotdet.data.formats.masks import rle_to_quad
from rotdet.geometry import boxes_to_quads, quad_areas, quad_bounds
from rotdet.structures.dataset import Dataset, Scene
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError

_DETECTRON2_ROTATED_MODE = 4  # BoxMode.XYWHA_ABS
_UNKNOWN_ROTATION_KEYS = ("angle", "rotation", "theta", "rbox", "rbbox", "obb")


def parse_coco(path: Path, tree: dict[str, Any]) -> tuple[list[LabelFile], list[str]]:
    """Return one LabelFile per image, and notes. A crowd is difficult. A file without annotations labels nothing."""
    with wrap_parse_errors(path, 1):
        names = {_parse_id(category["id"]): category["name"] for category in tree["categories"]}
        files = {
            _parse_id(image["id"]): LabelFile.for_image(
                path, "coco", image["file_name"], parse_image_size(image.get("width"), image.get("height"))
            )
            for image in tree["images"]
        }
        annotations = list(tree.get("annotations") or ())
    if len(files) < len(tree["images"]) or len(names) < len(tree["categories"]):
        raise InputError(f"{path}:1: two images or two categories have the same id")
    if not annotations:
        return [], [f"{path}: its {len(files)} images are unlabelled, because it has no annotations"]
    uses_degrees = any(map(_has_angle_above_two_pi, annotations))
    for index, item in enumerate(annotations, 1):
        location = f" annotation {index}"
        with wrap_parse_errors(path, location):
            image_id, category_id = _parse_id(item["image_id"]), _parse_id(item["category_id"])
            if image_id not in files or category_id not in names:
                raise ValueError(f"the file does not list both the image {image_id} and the category {category_id}")
            attributes = item["attributes"] if isinstance(item.get("attributes"), dict) else {}
            corners = _parse_corners(item, float(attributes.get("rotation") or 0), uses_degrees)
            difficult = item.get("difficult") or attributes.get("difficult") or item.get("iscrowd")
            files[image_id].add(location, corners, names[category_id], difficult)
    return list(files.values()), []


def _parse_id(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _has_angle_above_two_pi(item: Any) -> bool:
    try:
        return abs(float(item["bbox"][4])) > 2 * math.pi + 0.01
    except (LookupError, TypeError, ValueError):
        return False


def _parse_corners(item: dict[str, Any], cvat_rotation: float, uses_degrees: bool) -> list[float]:
    segmentation = item.get("segmentation")
    if isinstance(segmentation, dict):
        return rle_to_quad(segmentation)
    if segmentation and isinstance(segmentation[0], list):
        segmentation = [value for part in segmentation for value in part]
    if segmentation:
        corners = polygon_to_quad(segmentation)
        left, top, right, bottom = quad_bounds(corners)[0].tolist() if cvat_rotation else (0, 0, 0, 0)
        if cvat_rotation and np.isclose(quad_areas(corners)[0], (right - left) * (bottom - top)):
            return rectangle_to_quad(left, top, right, bottom, cvat_rotation)  # the outline of the unrotated box
        return corners
    box = [float(value) for value in item["bbox"]]
    if len(box) == 5:
        if not uses_degrees and item.get("bbox_mode") != _DETECTRON2_ROTATED_MODE:
            raise ValueError(
                "a five-number bbox is ambiguous when all angles could be radians: tools differ in origin, unit and "
                'direction. Export polygons, or add "bbox_mode": 4 if it is Detectron2\'s (center, size, degrees)'
            )
        return boxes_to_quads([*box[:4], -math.radians(box[4])])[0].tolist()  # Detectron2's is counter-clockwise
    if len(box) != 4:
        raise ValueError(f"a bbox must have 4 or 5 numbers, got {len(box)}")
    if key := next((key for key in _UNKNOWN_ROTATION_KEYS if item.get(key)), None):
        raise ValueError(f"its field {key!r} has an unknown unit and direction; export polygons instead")
    left, top, width, height = box
    return rectangle_to_quad(left, top, left + width, top + height, cvat_rotation)


def build_coco_document(scenes: Sequence[Scene], classes: Sequence[str]) -> dict[str, Any]:
    """Return COCO's dictionary, with 1-based ids and an additional field, difficult.

    COCO treats an image without annotations as background, so unlabelled scenes are omitted. If all scenes are
    unlabelled, they are listed without an annotations key, as in COCO's test sets.
    """
    labelled = [scene for scene in scenes if scene.labelled]
    name_counts = Counter(scene.name for scene in labelled or scenes)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, scene in enumerate(labelled or scenes, 1):
        directory = f"{scene.split}/" if scene.split and name_counts[scene.name] > 1 else ""
        file_name = f"{directory}{scene.name}{PurePath(scene.image).suffix or '.png'}"
        images.append({"id": image_id, "file_name": file_name, "width": scene.width, "height": scene.height})
        columns = scene.quads, quad_bounds(scene.quads), quad_areas(scene.quads), scene.labels, scene.difficult
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for quad, (left, top, right, bottom), area, label, flag in rows:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label + 1,
                    "segmentation": [quad],
                    "bbox": [left, top, right - left, bottom - top],
                    "area": area,
                    "iscrowd": 0,
                    "difficult": flag,
                }
            )
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(classes, 1)]
    return {
        "info": {},
        "images": images,
        **({"annotations": annotations} if labelled else {}),
        "categories": categories,
    }


def write_coco(dataset: Dataset, destination: Path) -> None:
    """Write SPLIT.json for each split in the destination directory, or a single file if it ends in .json."""
    scenes_by_path: dict[Path, list[Scene]] = {}
    is_single_file = destination.suffix.lower() == ".json"
    for scene in dataset.scenes:
        path = destination if is_single_file else destination / f"{scene.split or 'annotations'}.json"
        scenes_by_path.setdefault(path, []).append(scene)
    for path, scenes in scenes_by_path.items():
        write_atomically(path, json.dumps(build_coco_document(scenes, dataset.classes)))
