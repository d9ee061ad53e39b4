"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in percent of the image size."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from rotdet.data.formats.label_file import (
    LabelFile,
    parse_image_size,
    polygon_to_quad,
    rectangle_to_quad,
    rotate_quad,
    wrap_parse_errors,
)
from rotdet.data.raster.images import IMAGE_SUFFIXES

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")


def is_label_studio(tree: Any) -> bool:
    """Return True if parsed JSON is a list of Label Studio tasks."""
    first = tree[0] if isinstance(tree, list) and tree else None
    return isinstance(first, dict) and (isinstance(first.get("data"), dict) or "annotation_id" in first)


def parse_label_studio(path: Path, tasks: list[dict[str, Any]]) -> tuple[list[LabelFile], list[str]]:
    """Return one LabelFile per annotated task, and a note for each task without an annotation."""
    files, notes = [], []
    for task_index, task in enumerate(tasks, 1):
        with wrap_parse_errors(path, f" task {task_index}"):
            file = LabelFile.for_image(path, "label-studio", _find_image_path(task.get("data", task)), None)
            file.image_name, file.is_normalized = _UPLOAD_PREFIX.sub("", file.scene), True
            regions = _list_regions(task, file, task_index)
        if regions is None:
            notes.append(f"{path}: task {task_index}: {file.scene} is unlabelled, because it has no annotation")
            continue
        for region_index, region in enumerate(regions, 1):
            location = f" task {task_index}, region {region_index}"
            with wrap_parse_errors(path, location):
                _add_region(file, location, region)
        files.append(file)
    return files, notes


def _find_image_path(data: dict[str, Any]) -> str:
    """Return the path in the first of a task's values that is an image's URL or path."""
    for value in data.values():
        if isinstance(value, str):
            url = urlsplit(value)
            for candidate in (*parse_qs(url.query).get("d", ()), unquote(url.path), value):  # ?d= is local storage
                if candidate.lower().endswith(IMAGE_SUFFIXES):
                    return candidate
    raise ValueError("none of its data values is an image path")


def _list_regions(task: dict[str, Any], file: LabelFile, task_index: int) -> list[dict[str, Any]] | None:
    """Return a task's regions in the flat form of JSON-MIN, or None if it has no submitted annotation."""
    if "data" not in task:
        lists = [value for value in task.values() if isinstance(value, list)]
        return [region for value in lists for region in value if isinstance(region, dict)]
    submitted = [item for item in task.get("annotations", task.get("completions", ())) if not item.get("was_cancelled")]
    if not submitted:
        return None
    selected = max(reversed(submitted), key=lambda item: (bool(item.get("ground_truth")), item.get("updated_at") or ""))
    if len(submitted) > 1:
        file.drop(f" task {task_index}", "it has several annotations; only the ground truth or latest one is used")
    regions: dict[object, dict[str, Any]] = {}
    for index, result in enumerate(selected["result"]):
        if "value" in result:  # the results that describe one region share its id
            regions.setdefault(result.get("id", index), {}).update(result | result["value"])
    return list(regions.values())


def _add_region(file: LabelFile, location: str, region: dict[str, Any]) -> None:
    if not ("points" in region or "height" in region or "radiusX" in region):
        file.drop(location, "it is not a rectangle, polygon or ellipse")
        return
    file.size = parse_image_size(region["original_width"], region["original_height"])
    if file.size is None:
        raise ValueError("original_width and original_height must be positive")
    to_pixels, degrees = np.array(file.size) / 100, float(region.get("rotation") or 0)
    if "points" in region:
        corners = polygon_to_quad(np.array(region["points"], np.float64) * to_pixels)
    elif "radiusX" in region:
        x, y, radius_x, radius_y = _read_pixels(region, ("x", "y", "radiusX", "radiusY"), to_pixels)
        corners = rectangle_to_quad(x - radius_x, y - radius_y, x + radius_x, y + radius_y, degrees)
    else:
        x, y, width, height = _read_pixels(region, ("x", "y", "width", "height"), to_pixels)
        corners = rotate_quad(rectangle_to_quad(x, y, x + width, y + height), degrees, (x, y))
    names = next((region[key] for key in _LABEL_KEYS if region.get(key)), [None])
    if len(names) > 1:
        raise ValueError(f"a region must have one label, got {names}")
    file.add(location, (np.array(corners) / (file.size * 4)).tolist(), names[0])


def _read_pixels(region: dict[str, Any], keys: tuple[str, ...], to_pixels: np.ndarray) -> list[float]:
    return (np.array([float(region[key]) for key in keys]) * np.tile(to_pixels, 2)).tolist()
