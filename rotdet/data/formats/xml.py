"""The per-image XML formats: HRSC2016, DIOR-R, FAIR1M, SSDD and roLabelImg. Each object's tags identify its format."""

from pathlib import Path

from rotdet.data.conventions import split_image_path
from rotdet.data.formats.label_file import (
    LabelFile,
    UnknownFormatError,
    parse_image_size,
    polygon_to_quad,
    rectangle_to_quad,
    wrap_parse_errors,
)
from rotdet.data.formats.xml_tree import Element
from rotdet.geometry import boxes_to_quads

ROOT_TAGS = ("annotation", "hrsc_image")
_DIOR_CORNERS = [
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]
_GEOMETRY_TAGS = (
    "bndbox",
    "robndbox",
    "rotated_bndbox",
    "box",
    "bbox",
    "polygon",
    "points",
    "point",
    "xmin",
    "x",
    "x1",
)
_ANGLE_TAGS = ("angle", "rotation", "theta")


def parse_xml(path: Path, root: Element) -> LabelFile:
    """Parse a tree whose root is one of ROOT_TAGS."""
    with wrap_parse_errors(path, 1):
        width, height = (
            _find_text(root, "size/width", "img_sizewidth"),
            _find_text(root, "size/height", "img_sizeheight"),
        )
        file = LabelFile(
            path,
            "xml",
            image_name=split_image_path(_find_text(root, "filename", "source/filename", "img_filename"))[1],
            size=parse_image_size(width, height),
            gsd=float(_find_text(root, "img_resolution") or 0),
        )
    objects = [*root.iter("object"), *root.iter("hrsc_object")]
    if not objects and (shape := next((item for item in root.iter() if item.tag in _GEOMETRY_TAGS), None)) is not None:
        raise UnknownFormatError(f"{path}:{shape.attrib['@line']}: <{shape.tag}> is not inside an <object>")
    for item in objects:
        line_number = int(item.attrib["@line"])
        with wrap_parse_errors(path, line_number):
            name = _find_text(item, "name", "possibleresult/name", "class_id")
            file.add(line_number, _parse_corners(item), name, _find_text(item, "difficult"))
    return file


def _parse_corners(item: Element) -> list[float]:
    """Return an object's corners. If it has both corners and an angle, the angle is unused: its sign is disputed."""
    if (box := item.find("rotated_bndbox")) is not None:
        return _parse_floats(box, *(f"{axis}{index}" for index in "1234" for axis in "xy"))
    if (box := item.find("robndbox")) is not None:
        if box.find("cx") is None:
            return _parse_floats(box, *_DIOR_CORNERS)
        return boxes_to_quads(_parse_floats(box, "cx", "cy", "w", "h", "angle"))[0].tolist()
    if item.tag == "hrsc_object":
        return boxes_to_quads(_parse_floats(item, "mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang"))[0].tolist()
    if points := item.findall("points/point"):
        return polygon_to_quad([[float(part) for part in (point.text or "").split(",")] for point in points])
    if (box := item.find("polygon")) is not None:
        tags = [f"{axis}{index}" for index in range(1, max(len(box) // 2, 3) + 1) for axis in "xy"]
        return polygon_to_quad(_parse_floats(box, *tags))
    if (box := item.find("bndbox")) is None:
        raise ValueError("an object needs rotated_bndbox, robndbox, points, polygon or bndbox")
    if float(_find_text(box, *_ANGLE_TAGS) or _find_text(item, *_ANGLE_TAGS) or 0):
        raise ValueError("this bndbox has an angle of unknown unit and direction; export the corners instead")
    # CVAT writes the rotation as a custom attribute.
    attributes = {_find_text(entry, "name"): _find_text(entry, "value") for entry in item.iter("attribute")}
    left, top, right, bottom = _parse_floats(box, "xmin", "ymin", "xmax", "ymax")
    return rectangle_to_quad(left, top, right, bottom, float(attributes.get("rotation") or 0))


def _find_text(element: Element, *paths: str) -> str:
    return next((text for path in paths if (text := element.findtext(path, "").strip())), "")


def _parse_floats(element: Element, *tags: str) -> list[float]:
    for tag in tags:
        if not _find_text(element, tag):
            raise KeyError(tag)
    return [float(_find_text(element, tag)) for tag in tags]
