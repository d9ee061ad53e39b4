"""CVAT's "CVAT for images" XML, which describes all of a task's images in one file."""

from pathlib import Path
from typing import Any

from rotdet.data.conventions import parse_split_name
from rotdet.data.formats.label_file import (
    LabelFile,
    parse_image_size,
    polygon_to_quad,
    rectangle_to_quad,
    wrap_parse_errors,
)
from rotdet.data.formats.masks import rle_to_quad
from rotdet.data.formats.xml_tree import Element
from rotdet.utils.errors import InputError


def parse_cvat(path: Path, root: Element) -> list[LabelFile]:
    """Return one LabelFile per image. Shapes without an area, such as points and polylines, are reported as dropped."""
    if (track := root.find("track")) is not None:
        raise InputError(f'{path}:{track.attrib["@line"]}: tracks are not read; export the task as "CVAT for images"')
    files = []
    for image in root.findall("image"):
        with wrap_parse_errors(path, image.attrib["@line"]):
            size = parse_image_size(image.get("width"), image.get("height"))
            file = LabelFile.for_image(path, "cvat", image.attrib["name"], size)
        file.split = parse_split_name(image.get("subset", ""))
        for shape in image:
            line_number = int(shape.attrib["@line"])
            with wrap_parse_errors(path, line_number):
                if corners := _parse_corners(shape.tag, shape.attrib):
                    difficult = shape.findtext("attribute[@name='difficult']", "").strip()
                    file.add(line_number, corners, shape.attrib["label"], difficult)
                else:
                    file.drop(line_number, f"a {shape.tag} is not a box, polygon, ellipse or mask")
        files.append(file)
    return files


def _parse_corners(shape_type: str, attributes: dict[str, Any]) -> list[float] | None:
    degrees = float(attributes.get("rotation") or 0)
    if shape_type == "box":
        left, top, right, bottom = (float(attributes[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
        return rectangle_to_quad(left, top, right, bottom, degrees)
    if shape_type == "ellipse":
        x, y, radius_x, radius_y = (float(attributes[key]) for key in ("cx", "cy", "rx", "ry"))
        return rectangle_to_quad(x - radius_x, y - radius_y, x + radius_x, y + radius_y, degrees)
    if shape_type == "polygon":
        return polygon_to_quad([point.split(",") for point in attributes["points"].split(";")])
    if shape_type == "mask":
        # CVAT's runs are row-major and COCO's column-major, so the mask is decoded transposed.
        counts = [int(count) for count in attributes["rle"].split(",")]
        transposed = rle_to_quad({"size": [attributes["width"], attributes["height"]], "counts": counts})
        left, top = float(attributes["left"]), float(attributes["top"])
        return [value for y, x in zip(transposed[::2], transposed[1::2], strict=True) for value in (x + left, y + top)]
    return None
