"""Writes detections: Task1 files, JSON, CSV and map layers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rotdet.data.formats.task1 import TASK1_PATTERN, get_task1_name, write_task1
from rotdet.structures.detections import Detections, group_by_class
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix
from rotdet.utils.outputs import Output
from rotdet.utils.tables import write_csv

if TYPE_CHECKING:
    import pandas

JSON_VERSION = 1
MAP_SUFFIXES = (".geojson", ".gpkg", ".fgb", ".shp")
_FILE_SUFFIXES = (".zip", ".json", ".csv", *MAP_SUFFIXES)
# A user who types one of these expects a file, and not a directory of Task1 files.
_UNSUPPORTED_SUFFIXES = (
    ".txt", ".tsv", ".xml", ".kml", ".kmz", ".gml", ".gdb", ".parquet", ".geoparquet", ".jsonl", ".geojsonl", ".xlsx",
    ".sqlite", ".npz", ".pkl", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".gz", ".tar", ".html", ".yaml", ".dxf",
)  # fmt: skip
_SHAPEFILE_SUFFIXES = (".shp", ".shx", ".dbf", ".prj", ".cpg")
_TABLE_COLUMNS = ("scene", "class", "score", "cx", "cy", "w", "h", "angle")


def check_destination(destination: Path, classes: Sequence[str], overwrite: bool, inputs: Sequence[Path] = ()) -> None:
    """Raise if the destination's format is unknown, or if writing to it would replace a user's file."""
    if has_suffix(destination, *_UNSUPPORTED_SUFFIXES) and not destination.is_dir():
        raise InputError(f"{destination}: detections are written to a directory, or as {', '.join(_FILE_SUFFIXES)}")
    if has_suffix(destination, ".shp"):
        names = [destination.with_suffix(suffix).name for suffix in _SHAPEFILE_SUFFIXES]
    else:
        names = ["."] if has_suffix(destination, *_FILE_SUFFIXES) else list(map(get_task1_name, classes))
    _open_output(destination, overwrite, inputs).check(names)


def save_detections(scenes: Sequence[Detections], destination: Path, overwrite: bool = False) -> None:
    """Write the scenes' detections, without replacing a file that rotdet did not write."""
    classes = scenes[0].classes or [str(label) for label in range(scenes[0].labels.max(initial=0) + 1)]
    images = [scene.source.content for scene in scenes if scene.source and isinstance(scene.source.content, Path)]
    check_destination(destination, classes, overwrite, images)
    with _open_output(destination, overwrite).stage([TASK1_PATTERN]) as staged:
        write_detections(scenes, classes, staged / destination.name if has_suffix(destination, ".shp") else staged)


def _open_output(destination: Path, overwrite: bool, inputs: Sequence[Path] = ()) -> Output:
    """A Shapefile is several files side by side."""
    if has_suffix(destination, ".shp"):
        return Output(destination.parent, overwrite, inputs, sidecar_of=destination)
    return Output(destination, overwrite, inputs)


def write_detections(scenes: Sequence[Detections], classes: Sequence[str], destination: Path) -> None:
    """Write the format that the suffix names. Without a known suffix, write a directory of Task1 files."""
    if has_suffix(destination, *MAP_SUFFIXES):
        from rotdet.inference.maps import write_map

        write_map(scenes, destination)
    elif has_suffix(destination, ".csv"):
        write_csv(destination, [row for scene in scenes for row in _create_table_rows(scene)], _TABLE_COLUMNS)
    elif has_suffix(destination, ".json"):
        rows = [
            {"scene": scene.get_scene_name(), "class": name, "score": score, "box": box, "quad": quad}
            for scene in scenes
            for name, score, box, quad in zip(
                scene.class_names,
                scene.scores.tolist(),
                scene.boxes.tolist(),
                scene.quads.round(2).tolist(),
                strict=True,
            )
        ]
        write_atomically(
            destination, json.dumps({"version": JSON_VERSION, "classes": list(classes), "detections": rows})
        )
    else:
        write_task1(group_by_class({scene.get_scene_name(): scene for scene in scenes}, classes), destination)


def create_data_frame(detections: Detections) -> "pandas.DataFrame":
    """Return one row for each detection."""
    import pandas

    return pandas.DataFrame(_create_table_rows(detections), columns=_TABLE_COLUMNS)


def _create_table_rows(detections: Detections) -> list[dict[str, Any]]:
    scene_name = detections.get_scene_name()
    rows = zip(detections.class_names, detections.scores.tolist(), detections.boxes.tolist(), strict=True)
    return [dict(zip(_TABLE_COLUMNS, (scene_name, name, score, *box), strict=True)) for name, score, box in rows]
