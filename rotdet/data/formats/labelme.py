"""labelme JSON, and X-AnyLabeling JSON, which adds rotated rectangles and a difficult flag."""

from pathlib import Path
from typing import Any

from rotdet.data.conventions import split_image_path
from rotdet.data.formats.label_file import (
    LabelFile,
    parse_image_size,
    polygon_to_quad,
    rectangle_to_quad,
    wrap_parse_errors,
)

_SUPPORTED_SHAPES = ("rectangle", "polygon", "rotation", "quadrilateral", "oriented_rectangle")
_DROPPED_SHAPES = ("point", "points", "line", "linestrip", "circle", "mask", "cuboid")


def parse_labelme(path: Path, tree: dict[str, Any]) -> LabelFile:
    """Parse one image's shapes. Shapes that are not rectangles or polygons are reported as dropped."""
    with wrap_parse_errors(path, 1):
        size, shapes = parse_image_size(tree.get("imageWidth"), tree.get("imageHeight")), list(tree["shapes"])
    file = LabelFile(path, "labelme", image_name=split_image_path(tree.get("imagePath"))[1], size=size)
    for index, shape in enumerate(shapes, 1):
        location = f" shape {index}"
        with wrap_parse_errors(path, location):
            shape_type, points = (shape.get("shape_type") or "polygon").strip().lower(), shape["points"]
            if shape_type not in _SUPPORTED_SHAPES + _DROPPED_SHAPES:
                raise ValueError(f"unknown shape_type {shape_type!r}")
            if shape_type in _DROPPED_SHAPES:
                file.drop(location, f"a {shape_type} is neither a rectangle nor a polygon")
                continue
            if shape_type == "rectangle" and len(points) == 2:
                (left, right), (top, bottom) = (sorted(map(float, axis)) for axis in zip(*points, strict=True))
                corners = rectangle_to_quad(left, top, right, bottom)
            else:  # the points of a rotation shape are already rotated, so its direction field is not used
                corners = polygon_to_quad(points)
            file.add(location, corners, shape["label"], shape.get("difficult"))
    return file
