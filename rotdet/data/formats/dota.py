"""DOTA label files: one row ``x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]`` per object."""

import re
from functools import cache
from pathlib import Path

import numpy as np

from rotdet.data.formats.label_file import DIFFICULT_FLAGS, MAX_OBJECT_COUNT, LabelFile, get_label_file_name
from rotdet.data.formats.rows import is_number, split_rows
from rotdet.structures.dataset import Dataset, Scene
from rotdet.structures.names import sanitize_class_name
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError

HEADER_KEYS = ("imagesource", "gsd", "acquisition dates")
_GSD = re.compile(r"^gsd: ?(\S+)", re.MULTILINE)
_COORDINATES = re.compile(r'(?:[\s,;|"]*+[^\s,;|"]++){8}"?')
_QUOTED = re.compile(r'"((?:[^"]|"")+)"')
_PLAIN_NAME = re.compile(r"[^\W\d_][\w.-]*")
_ROW_TYPE = np.dtype([("corners", np.float64, 8), ("name", object), ("difficult", object)])


def parse_dota(path: Path, text: str) -> LabelFile:
    """Parse the text of the label file at path."""
    gsd = _GSD.search(text, 0, 200)
    file = LabelFile(path, "dota", gsd=float(gsd[1]) if gsd and is_number(gsd[1]) else 0.0)
    if _parse_plain_rows(file, text):
        return file
    for row in split_rows(text):
        line = row.line.strip()
        line = line[1:-1] if line.count('"') == 2 and line[0] == line[-1] == '"' else line  # saved as one CSV cell
        coordinates = _COORDINATES.match(line) if all(map(is_number, row.fields[:8])) else None
        name, flag = _parse_class(line[coordinates.end() :], coordinates[0]) if coordinates else ("", "")
        if not name:
            raise InputError(
                f"{path}:{row.line_number}: expected 8 coordinates, a class and a difficult flag of 0, 1 or 2; "
                f"{row.describe()}"
            )
        file.add(row.line_number, [float(field) for field in row.fields[:8]], name, flag)
    return file


def _parse_plain_rows(file: LabelFile, text: str) -> bool:
    """Fill file and return True if text has the official form, which numpy parses several times faster."""
    lines = text.rstrip().splitlines()
    first_row = next((index for index, line in enumerate(lines) if not line.startswith(HEADER_KEYS)), len(lines))
    if not 0 < len(lines) - first_row <= MAX_OBJECT_COUNT:
        return False
    try:
        rows = np.loadtxt(lines[first_row:], _ROW_TYPE, comments=None, ndmin=1)
        difficult = [DIFFICULT_FLAGS[flag] for flag in rows["difficult"].tolist()]
    except (ValueError, KeyError):
        return False
    names = rows["name"].tolist()
    if len(rows) != len(lines) - first_row or not all(map(_PLAIN_NAME.fullmatch, set(names))):
        return False
    file.corners.frombytes(rows["corners"].tobytes())
    file.names, file.difficult = names, difficult
    file.locations = list(range(first_row + 1, len(lines) + 1))
    return True


def _parse_class(text: str, coordinates: str = "") -> tuple[str, str]:
    """Return the class name and difficult flag in the text that follows a row's coordinates, or "" for a bad name."""
    words = re.findall(r"[^\s,;|]+" if "|" in coordinates else r"[^\s,;]+", text)
    words = [word for word in words if word != '""']
    flag = words.pop().strip('"') if len(words) > 1 and words[-1].strip('"').lower() in DIFFICULT_FLAGS else "0"
    if quoted := _QUOTED.fullmatch(" ".join(words)):
        words = quoted[1].replace('""', '"').split()
        if '"' not in coordinates:  # only the name is quoted, so even a number is meant as a name
            return "-".join(words), flag
    else:
        words = [quoted[1] if (quoted := _QUOTED.fullmatch(word)) else word for word in words]
    # A number beside the name means that a field is missing or extra. A single integer is a valid class name.
    is_single_name = len(words) == 1 and (words[0][0].isalpha() or words[0].isdigit())
    return "-".join(words) if is_single_name or not any(map(is_number, words)) else "", flag


@cache
def _format_class(name: str) -> str:
    """Return the class field, with CSV quoting if the bare name would not be parsed back."""
    name = sanitize_class_name(name)
    return name if _parse_class(f"{name} 0")[0] == name else '"' + name.replace('"', '""') + '"'


def format_labels(scene: Scene, classes: list[str]) -> str:
    """Return the text of a scene's label file."""
    return "".join(
        " ".join(f"{value:.12g}" for value in quad) + f" {_format_class(classes[label])} {flag}\n"
        for quad, label, flag in zip(scene.quads.tolist(), scene.labels, scene.difficult, strict=True)
    )


def write_dota(dataset: Dataset, directory: Path) -> None:
    """Write [SPLIT/]labelTxt/NAME.txt for each labelled scene."""
    for scene in dataset.scenes:
        if scene.labelled:
            path = directory / scene.split / "labelTxt" / get_label_file_name(scene)
            write_atomically(path, format_labels(scene, dataset.classes))
