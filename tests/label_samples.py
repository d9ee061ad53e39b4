"""Small label files for the tests of the data package."""

import json

import numpy as np

from rotdet.data.raster.images import write_image

QUAD = [10, 10, 50, 10, 50, 30, 10, 30]
POINTS = np.reshape(QUAD, (4, 2)).tolist()
DOTA_ROW = "10 10 50 10 50 30 10 30 ship 0\n"
YOLO_ROW = "0 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75\n"


def format_tags(names, values):
    return "".join(f"<{name}>{value}</{name}>\n" for name, value in zip(names, values, strict=True))


def format_voc(box):
    return f'<?xml version="1.0"?>\n<annotation>\n<object>\n<name>bâteau</name>\n{box}</object>\n</annotation>\n'


def format_coco(**annotation):
    tree = {"images": [{"id": 7, "file_name": "x\\a.b.png"}], "categories": [{"id": 0, "name": "bâteau"}]}
    return json.dumps(
        tree | {"annotations": [{"image_id": 7, "category_id": 0, **annotation}]}, indent=1, ensure_ascii=False
    )


def format_labelme(shape_type, points):
    return json.dumps(
        {"shapes": [{"label": "bâteau", "shape_type": shape_type, "points": points}]}, indent=1, ensure_ascii=False
    )


def write_files(root, files):
    """Write text files by relative path, and return root. A value of None writes a 100 x 40 image."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            write_image(root / name, np.ones((40, 100, 3), np.uint8))
        else:
            (root / name).write_bytes(text.encode())
    return root


def measure_corner_error(actual, expected):
    """Return the maximum distance from an expected corner to the nearest actual corner."""
    return np.linalg.norm(np.reshape(actual, (4, 1, 2)) - np.reshape(expected, (4, 2)), axis=2).min(axis=0).max()
