"""DOTA's Task1 detections: files ``Task1_CLASS.txt`` with one row ``image score x1 y1 ... x4 y4`` per detection."""

import json
import math
import re
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from rotdet.data.formats.rows import SEPARATORS, is_number, split_fields, split_rows
from rotdet.structures.detections import ClassDetections
from rotdet.structures.names import normalize_class_name, repair_encoding, sanitize_class_name
from rotdet.utils.archives import read_text_files
from rotdet.utils.atomic import atomic_file, write_atomically
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix

TASK1_PATTERN = "Task1_*.txt"
_ROW_TYPE = np.dtype([("image", object), ("numbers", np.float64, 9)])
_QUOTED_NAME = re.compile(r'\s*("(?:[^"\\]|\\.)+")[\s,;|]')


def read_task1(source: Path) -> dict[str, ClassDetections]:
    """Return the detections by class name, from a directory, a zip or a single file."""
    detections: dict[str, ClassDetections] = {}
    path_by_class: dict[str, Path] = {}
    for path, text in read_text_files(source):
        if match := re.fullmatch(r"task1_(.+)", repair_encoding(path.stem), re.IGNORECASE):
            if (duplicate := path_by_class.setdefault(normalize_class_name(match[1]), path)) is not path:
                raise InputError(f"{path} and {duplicate} contain the same class")
            detections[match[1]] = _parse_plain_rows(path, text) or _parse_rows(path, text)
    if not detections:
        raise InputError(f"{source} contains no file named Task1_CLASS.txt")
    return detections


def _parse_plain_rows(path: Path, text: str) -> ClassDetections | None:
    """Parse the official form with numpy, or return None if text has another form."""
    try:
        with warnings.catch_warnings(action="ignore"):  # numpy warns about an empty file
            rows = np.loadtxt(text.splitlines(), _ROW_TYPE, comments=None, ndmin=1)
    except ValueError:
        return None
    names, numbers = rows["image"].tolist(), rows["numbers"]
    if not np.isfinite(numbers).all() or any(separator in text for separator in SEPARATORS):
        return None
    return ClassDetections(names, numbers[:, 0], numbers[:, 1:], path)


def _parse_rows(path: Path, text: str) -> ClassDetections:
    """Parse text that may have other separators, header lines, comments, or spaces in image names."""
    names, numbers = [], []
    for row in split_rows(text, skip_comments=False):  # an image name may start with #
        if parsed := _parse_line(row.line):
            names.append(parsed[0])
            numbers.append(parsed[1])
        elif row.fields[0] != "#":
            raise InputError(
                f"{path}:{row.line_number}: expected an image, a score and 8 coordinates; {row.describe()}"
            )
    if not names and not all(
        line.startswith("#") or "score" in line.lower() for line in text.split("\n") if line.strip()
    ):
        raise InputError(f"{path}:1: expected rows of an image, a score and 8 coordinates, and there are none")
    table = np.reshape(numbers, (-1, 9))
    return ClassDetections(names, table[:, 0], table[:, 1:], path)


def _parse_line(line: str) -> tuple[str, list[float]] | None:
    """Return a row's image name and nine numbers, or None if it is malformed."""
    fields = split_fields(line)
    numbers = [float(field) for field in fields[-9:] if is_number(field)]
    if len(numbers) < 9 or not all(map(math.isfinite, numbers)):
        return None
    if (quoted := _QUOTED_NAME.match(line)) and len(split_fields(line[quoted.end() :])) == 9:
        with suppress(ValueError):
            return json.loads(quoted[1]), numbers
    # An unquoted name may end in an integer, as in "scene 2". Any other number there is an extra field.
    has_extra_field = (
        len(fields) > 10 and is_number(fields[-10]) and not (fields[-10].isdigit() and 0 <= numbers[0] <= 1)
    )
    if len(fields) < 10 or has_extra_field:
        return None
    for field in reversed(fields[-9:]):  # the remainder is the name, which may contain separators
        line = line[: line.rindex(field)]
    return line.strip(f"{SEPARATORS} \t"), numbers


def _format_image_name(name: str, example_score: float) -> str:
    """Return the image field: the bare name if that is parsed back unchanged, or else a JSON string."""
    name = repair_encoding(name)
    parsed = _parse_line(f"{name} {example_score}{' 0' * 8}")
    is_plain = name.isprintable() and name == name.strip() and parsed is not None and parsed[0] == name
    return name if is_plain else json.dumps(name, ensure_ascii=not name.isprintable())


def _format_detections(detections: ClassDetections) -> str:
    example_score = 1 if ((detections.scores >= 0) & (detections.scores <= 1)).all() else 2
    fields = {name: _format_image_name(name, example_score) for name in set(detections.images)}
    columns = map(fields.__getitem__, detections.images), detections.scores.tolist(), *detections.quads.T.tolist()
    line = "%s %.9g" + " %.2f" * 8 + "\n"
    return "".join([line % row for row in zip(*columns, strict=True)])


def get_task1_name(class_name: str) -> str:
    """Return the name of the file for this class's detections."""
    return f"Task1_{sanitize_class_name(class_name)}.txt"


def write_task1(detections: dict[str, ClassDetections], destination: Path) -> None:
    """Write one file per class, even if empty, to a directory or to a flat zip as the DOTA server expects."""
    files = {get_task1_name(name): _format_detections(value) for name, value in detections.items()}
    if not has_suffix(destination, ".zip"):
        for name, text in files.items():
            write_atomically(destination / name, text)
        return
    with atomic_file(destination) as file, zipfile.ZipFile(file, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
