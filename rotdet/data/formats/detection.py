"""Detects a label file's format from its content, and calls that format's parser."""

import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rotdet.data.formats.dota import HEADER_KEYS
from rotdet.data.formats.label_file import LabelFile, UnknownFormatError
from rotdet.data.formats.rows import is_number, split_fields, split_rows
from rotdet.data.formats.yolo import is_normalized_row
from rotdet.utils.errors import InputError
from rotdet.utils.files import read_text

if TYPE_CHECKING:
    from rotdet.data.formats.vector import Layer

NUMERIC = "numeric"  # text of only numbers in pixels: DOTA with integer class names, or YOLO-OBB in pixels
_XML_FORMATS = ("hrsc2016", "dior-r", "fair1m", "ssdd", "rolabelimg", "cvat")
_SUFFIXES: dict[str, tuple[str, ...]] = dict.fromkeys(_XML_FORMATS, (".xml",))
_SUFFIXES |= dict.fromkeys(("dota", "yolo-obb"), (".txt",))
_SUFFIXES |= dict.fromkeys(("coco", "labelme", "x-anylabeling", "label-studio"), (".json",))
_SUFFIXES |= {"geojson": (".json", ".geojson"), "shapefile": (".shp",), "geopackage": (".gpkg",)}


def has_format_suffix(path: Path, format_name: str) -> bool:
    """Return True if path can be in the named format. Any path can be in the format "auto"."""
    return format_name == "auto" or path.suffix.lower() in _SUFFIXES[format_name]


def detect_text_format(path: Path, text: str) -> str | None:
    """Return "dota", "yolo-obb" or NUMERIC, or None for a file of only header lines, which has no objects."""
    if row := next(split_rows(text), None):
        if is_normalized_row(row):
            return "yolo-obb"
        return NUMERIC if len(row.fields) in (9, 10) and all(map(is_number, row.fields)) else "dota"
    lines = [(index, " ".join(split_fields(line)).casefold()) for index, line in enumerate(text.splitlines(), 1)]
    unknown = [(index, line) for index, line in lines if line and not line.startswith(("#", *HEADER_KEYS))]
    if unknown and "x1" not in unknown[-1][1].split():  # titles may precede a row of column names
        raise UnknownFormatError(f"{path}:{unknown[0][0]}: this is neither a DOTA nor a YOLO-OBB row")
    return None


def resolve_numeric_format(texts: Sequence[str]) -> str | None:
    """Decide whether NUMERIC rows have the class first ("yolo-obb") or after the corners ("dota"), or return None.

    A class must be a non-negative integer. If both columns are, the corners should form parallelograms.
    """
    fields = [row.fields[:9] for text in texts for row in islice(split_rows(text), 20)]
    table = np.array([row for row in fields if len(row) == 9 and all(map(is_number, row))], np.float64)
    errors = {}
    for format_name, class_ids, quads in (("yolo-obb", table[:, 0], table[:, 1:]), ("dota", table[:, 8], table[:, :8])):
        if (np.nan_to_num(class_ids, nan=-1, posinf=-1) == np.abs(class_ids).round()).all():
            with np.errstate(invalid="ignore"):
                errors[format_name] = np.median(
                    np.abs(quads[:, :2] - quads[:, 2:4] + quads[:, 4:6] - quads[:, 6:]).sum(1)
                )
    if len(errors) < 2:
        return next(iter(errors), "dota")  # if neither is valid, the parser reports the line
    best, other = sorted(errors, key=errors.__getitem__)
    return best if 2 * errors[best] + 2 < errors[other] else None


def read_structured(path: Path, format_name: str) -> tuple[Sequence["LabelFile | Layer"], list[str]]:
    """Return the labels and notes of an XML, JSON or vector file. A format other than format_name gives none."""
    suffix = path.suffix.lower()
    if suffix in (".shp", ".gpkg"):
        from rotdet.data.formats.vector import Layer

        return [Layer.from_file(path)], []
    if suffix == ".xml":
        return _read_xml(path, format_name), []
    if suffix in (".json", ".geojson"):
        return _read_json(path, format_name)
    raise UnknownFormatError(f"{path}:1: {suffix} files are not a supported label format")


def _read_xml(path: Path, format_name: str) -> list[LabelFile]:
    from rotdet.data.formats.cvat import parse_cvat
    from rotdet.data.formats.xml import ROOT_TAGS, parse_xml
    from rotdet.data.formats.xml_tree import read_xml_tree

    root = read_xml_tree(path)
    if root.tag == "annotations" and any(child.tag in ("image", "track") for child in root):
        return parse_cvat(path, root) if format_name in ("auto", "cvat") else []
    if root.tag in ROOT_TAGS:
        return [parse_xml(path, root)] if format_name != "cvat" else []
    raise UnknownFormatError(f"{path}:{root.attrib['@line']}: <{root.tag}> is not the root of a known label format")


def _read_json(path: Path, format_name: str) -> tuple[Sequence["LabelFile | Layer"], list[str]]:
    from rotdet.data.formats.coco import parse_coco
    from rotdet.data.formats.label_studio import is_label_studio, parse_label_studio
    from rotdet.data.formats.labelme import parse_labelme

    tree = _parse_json(path)
    keys = tree if isinstance(tree, dict) else {}
    if is_label_studio(tree):
        return parse_label_studio(path, tree) if format_name in ("auto", "label-studio") else ([], [])
    if "shapes" in keys:
        return [parse_labelme(path, tree)] if format_name in ("auto", "labelme", "x-anylabeling") else [], []
    if "images" in keys and "categories" in keys:
        return parse_coco(path, tree) if format_name in ("auto", "coco") else ([], [])
    if "features" in keys:
        from rotdet.data.formats.vector import Layer

        return [Layer.from_geojson(path, tree)] if format_name in ("auto", "geojson") else [], []
    raise UnknownFormatError(f"{path}:1: this JSON is not COCO, labelme, Label Studio or a GeoJSON FeatureCollection")


def _parse_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}") from error
    except RecursionError as error:
        raise InputError(f"{path}:1: this JSON is nested too deeply") from error
