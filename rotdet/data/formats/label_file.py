"""LabelFile, the output of every label parser, and helpers that the parsers share."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from rotdet.data.conventions import split_image_path
from rotdet.geometry import untangle
from rotdet.structures.dataset import Scene
from rotdet.structures.names import repair_encoding
from rotdet.utils.errors import InputError

MAX_COORDINATE = 1e7
MAX_OBJECT_COUNT = 5_000_000
DIFFICULT_FLAGS = {"0": 0, "1": 1, "2": 2, "0.0": 0, "1.0": 1, "2.0": 2, "false": 0, "true": 1}
Location = int | str  # a line number, or a phrase such as " shape 3" for formats without meaningful lines


class UnknownFormatError(InputError):
    """A file that is in none of the label formats. Whether that is fatal depends on the rest of the data set."""


@dataclass
class LabelFile:
    """One scene's objects, before they are paired with an image and their class names are mapped to ids."""

    path: Path
    format_name: str = ""
    scene: str = ""  # the image's stem; by default, the label file's
    image_name: str = ""  # another stem to try, if no image has that one
    image_directories: tuple[str, ...] = ()  # the directories in the image path that the file states
    image: Path | None = None  # set if the parser has already identified the image
    split: str = ""  # the split that the file states
    size: tuple[int, int] | None = None  # the image width and height that the file states
    gsd: float = 0.0  # the metres per pixel that the file states
    is_multi_scene: bool = False  # the file at path describes several images
    is_normalized: bool = False  # coordinates are fractions of the image's width and height
    is_implied: bool = False  # empty, and the file does not confirm that the image was annotated
    corners: "array[float]" = field(default_factory=lambda: array("d"))  # eight per object
    names: list[str] = field(default_factory=list)
    difficult: list[int] = field(default_factory=list)
    locations: list[Location] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.scene = self.scene or self.path.stem

    @classmethod
    def for_image(cls, path: Path, format_name: str, image_path: object, size: tuple[int, int] | None) -> "LabelFile":
        """Create the entry for one image of a file that describes several."""
        directories, stem = split_image_path(image_path)
        if not stem:
            raise ValueError("an image has no file name")
        return cls(path, format_name, stem, image_directories=directories, size=size, is_multi_scene=True)

    def add(self, location: Location, corners: list[float], name: object, difficult: object = 0) -> None:
        """Validate and append one object."""
        flag, name = DIFFICULT_FLAGS.get(str(difficult or 0).lower()), "" if name is None else str(name).strip()
        if flag is None or not name:
            error_message = f"difficult must be 0, 1 or 2, got {difficult!r}" if name else "this object has no class"
            raise InputError(f"{self.path}:{location}: {error_message}")
        if not name.isprintable() and any(character < " " for character in name):
            raise InputError(f"{self.path}:{location}: the class {name!r} contains a control character")
        if len(self.names) >= MAX_OBJECT_COUNT:
            raise InputError(f"{self.path}:{location}: a scene may contain at most {MAX_OBJECT_COUNT:,} objects")
        self.corners.extend(corners)
        self.names.append(name)
        self.difficult.append(flag)
        self.locations.append(location)

    def drop(self, location: Location, reason: str) -> None:
        """Record that an item of the file is not used."""
        self.notes.append(f"{self.path}:{location}: dropped, because {reason}")

    @property
    def quads(self) -> np.ndarray:
        """The corners (N, 8), validated and with self-intersections removed."""
        quads = np.array(self.corners, np.float64).reshape(-1, 8)
        if not (is_valid := np.abs(quads) < MAX_COORDINATE).all():
            location = self.locations[is_valid.all(axis=1).argmin()]
            raise InputError(f"{self.path}:{location}: coordinates must be finite and below {MAX_COORDINATE:,.0f}")
        return untangle(quads)


@contextmanager
def wrap_parse_errors(path: Path, location: Location) -> Iterator[None]:
    """Convert the exceptions that a missing or malformed field causes to an InputError with path and location."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path}:{location}: {error} is missing") from error
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"{path}:{location}: cannot be read: {error}") from error


def get_label_file_name(scene: Scene) -> str:
    """Return the relative path of a scene's text label file. Its stem has the image's bytes, even if not UTF-8."""
    stem = PurePath(scene.image).stem
    if stem and scene.name.endswith(repair_encoding(stem)):
        return f"{scene.name.removesuffix(repair_encoding(stem))}{stem}.txt"
    return f"{scene.name}.txt"


def parse_image_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return the size as integers, or None if it is absent or not positive."""
    size = int(float(width or 0)), int(float(height or 0))
    return size if min(size) > 0 else None


def rectangle_to_quad(left: float, top: float, right: float, bottom: float, degrees: float = 0) -> list[float]:
    """Return a rectangle's corners, rotated about its center by degrees, clockwise on screen."""
    corners = [left, top, right, top, right, bottom, left, bottom]
    return rotate_quad(corners, degrees, ((left + right) / 2, (top + bottom) / 2))


def rotate_quad(corners: list[float], degrees: float, pivot: tuple[float, float]) -> list[float]:
    """Rotate corners about pivot by degrees, clockwise on screen."""
    if not degrees:
        return corners
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return ((np.reshape(corners, (4, 2)) - pivot) @ [[cos, sin], [-sin, cos]] + pivot).ravel().tolist()


def polygon_to_quad(points: Any) -> list[float]:
    """Return a polygon's corners if it has four, or else the corners of its minimum-area rectangle."""
    ring = np.asarray(points, np.float64).reshape(-1, 2)
    if len(ring) < 3 or not np.isfinite(ring).all():
        raise ValueError("a polygon needs three or more finite points")
    corners = ring[:-1] if (ring[0] == ring[-1]).all() else ring
    if len(corners) == 4 and len({*map(tuple, corners.tolist())}) == 4:
        return corners.ravel().tolist()
    import shapely

    center = ring.mean(axis=0)  # subtracting it preserves precision
    rectangle = shapely.get_coordinates(shapely.oriented_envelope(shapely.linestrings(ring - center)))
    return (np.resize(rectangle[:4], (4, 2)) + center).ravel().tolist()
