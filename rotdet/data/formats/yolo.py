"""YOLO-OBB label files: one row ``class x1 y1 ... x4 y4`` per object, as fractions of the image size or in pixels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rotdet.data.formats.label_file import LabelFile, get_label_file_name
from rotdet.data.formats.rows import Row, is_number, split_rows
from rotdet.data.formats.yolo_description import DESCRIPTION_NAME, format_description
from rotdet.structures.dataset import Dataset
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError

_MAX_NORMALIZED_COORDINATE = 4  # above 1, because objects may extend past the image


def is_normalized_row(row: Row) -> bool:
    """Return True if row is all numbers, and those after the first are small enough to be fractions."""
    if len(row.fields) < 5 or not all(map(is_number, row.fields)):
        return False
    return all(abs(float(field)) < _MAX_NORMALIZED_COORDINATE for field in row.fields[1:])


def parse_yolo(path: Path, text: str, classes: Sequence[str] | None) -> LabelFile:
    """Parse the text of the label file at path. Without classes, the class ids become the names."""
    rows = list(split_rows(text))
    for row in rows:
        is_numeric = len(row.fields) == 9 and all(map(is_number, row.fields))
        if not is_numeric or not float(row.fields[0]).is_integer() or float(row.fields[0]) < 0:
            raise InputError(
                f"{path}:{row.line_number}: expected a class id and 8 coordinates, as in YOLO-OBB; {row.describe()}"
            )
    table = np.array([row.fields for row in rows], np.float64).reshape(-1, 9)
    is_large = np.abs(table[:, 1:]) >= _MAX_NORMALIZED_COORDINATE
    is_normalized = bool(2 * is_large.sum() < is_large.size) or not rows
    file = LabelFile(path, "yolo-obb", is_normalized=is_normalized)
    for row, (class_id, *corners), has_large in zip(rows, table.tolist(), is_large.any(axis=1), strict=True):
        if has_large == is_normalized:
            unit = "fractions of the image size" if is_normalized else "pixels"
            raise InputError(f"{path}:{row.line_number}: expected all coordinates in {unit}; {row.describe()}")
        if classes and class_id >= len(classes):
            raise InputError(f"{path}:{row.line_number}: class {class_id:.0f} is beyond the {len(classes)} class names")
        file.add(row.line_number, corners, classes[int(class_id)] if classes else int(class_id))
    return file


def write_yolo(dataset: Dataset, directory: Path, existing_description: Path) -> None:
    """Write labels/SPLIT/NAME.txt, and a data.yaml that extends existing_description. Difficult flags are lost."""
    scenes = [scene for scene in dataset.scenes if scene.labelled]
    if without_size := next((scene for scene in scenes if not scene.width), None):
        raise InputError(f"YOLO-OBB needs the size of {without_size.name}, and its image was not found")
    splits = {scene.split or "train": f"images/{scene.split}".rstrip("/") for scene in scenes}
    description = format_description(existing_description, splits, dataset.classes)
    for scene in scenes:
        normalized = (scene.quads / ([scene.width, scene.height] * 4)).tolist()
        lines = [
            f"{label} {' '.join(f'{value:.9f}' for value in quad)}\n"
            for label, quad in zip(scene.labels, normalized, strict=True)
        ]
        write_atomically(directory / "labels" / scene.split / get_label_file_name(scene), "".join(lines))
    write_atomically(directory / DESCRIPTION_NAME, description)
