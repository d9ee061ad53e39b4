"""Detections, by scene and by class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rotdet.config.imagery import Imagery
from rotdet.geometry import boxes_to_quads

if TYPE_CHECKING:
    import geopandas
    import pandas
    import PIL.Image


@dataclass(frozen=True)
class ImageSource:
    """The image that detections were made in."""

    name: str
    content: Path | np.ndarray  # a file, or RGB uint8 pixels
    imagery: Imagery = field(default_factory=Imagery)


@dataclass(eq=False)
class Detections:
    """The detections in one image. ``Detector`` returns them by descending score, with their classes and source.

    Indexing with a mask, a slice or indices selects rows.
    """

    boxes: np.ndarray  # (N, 5) float32: cx, cy, w, h and angle, in pixels and radians
    scores: np.ndarray  # (N,) float32
    labels: np.ndarray  # (N,) int64 indices into classes
    classes: tuple[str, ...] = ()
    source: ImageSource | None = field(default=None, repr=False)
    # (N, 8). In a raster whose pixels are not square, an object is a parallelogram, and its box only approximates it.
    corners: np.ndarray | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.boxes, self.scores = np.asarray(self.boxes, np.float32), np.asarray(self.scores, np.float32)
        self.labels = np.asarray(self.labels).astype(np.int64, copy=False)
        if not self.boxes.size:
            self.boxes = self.boxes.reshape(0, 5)
        if self.scores.ndim != 1 or self.boxes.shape != (len(self.scores), 5) or self.labels.shape != self.scores.shape:
            shapes = f"{self.boxes.shape}, {self.scores.shape} and {self.labels.shape}"
            raise ValueError(f"expected boxes (N, 5), scores (N,) and labels (N,), got {shapes}")

    @classmethod
    def concatenate(cls, parts: Sequence["Detections"]) -> Self:
        """Return the rows of all parts, without classes or a source."""
        columns = [(np.empty((0, 5)), [], []), *((part.boxes, part.scores, part.labels) for part in parts)]
        boxes, scores, labels = map(np.concatenate, zip(*columns[bool(parts) :], strict=True))
        is_skewed = any(part.corners is not None for part in parts)
        return cls(boxes, scores, labels, corners=np.concatenate([part.quads for part in parts]) if is_skewed else None)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> Self:
        rows = [rows] if isinstance(rows, int | np.integer) else rows
        corners = None if self.corners is None else self.corners[rows]
        return replace(
            self, boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows], corners=corners
        )

    @property
    def quads(self) -> np.ndarray:
        """The corners (N, 8) of the objects, in pixels."""
        return boxes_to_quads(self.boxes) if self.corners is None else self.corners

    @property
    def class_names(self) -> list[str]:
        """The class of each detection; its label as text if the classes are unknown."""
        return [self.classes[label] if self.classes else str(label) for label in self.labels.tolist()]

    def get_scene_name(self) -> str:
        """Return the name under which output files list these detections."""
        return self.source.name if self.source else "image"

    def plot(self, max_size: int = 2048) -> "PIL.Image.Image":
        """Return the source image with the boxes and a legend, reduced to at most max_size pixels."""
        return import_module("rotdet.inference.drawing").plot_detections(self, max_size)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a table with the columns scene, class, score, cx, cy, w, h and angle."""
        return import_module("rotdet.inference.outputs").create_data_frame(self)

    def to_geopandas(self) -> "geopandas.GeoDataFrame":
        """Return the polygons in the raster's coordinate system, with the fields of a map output."""
        return import_module("rotdet.inference.maps").create_geo_data_frame([self])

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write all rows in the format that the suffix names, as `rotdet predict --out` does."""
        import_module("rotdet.inference.outputs").save_detections([self], Path(path), overwrite)


@dataclass
class ClassDetections:
    """One class's detections in any number of images, as a Task1 file gives them: any quadrilateral, in file order."""

    images: list[str]
    scores: np.ndarray  # (N,) float64
    quads: np.ndarray  # (N, 8) float64
    path: Path | None = None  # the file that they came from

    @classmethod
    def empty(cls) -> Self:
        """Return a table with no rows."""
        return cls([], np.empty(0), np.empty((0, 8)))


def group_by_class(scenes: Mapping[str, Detections], classes: Sequence[str]) -> dict[str, ClassDetections]:
    """Regroup detections from scene name to class name, keeping their order."""
    merged = Detections.concatenate(list(scenes.values()))
    scene_indices = np.repeat(np.arange(len(scenes), dtype=np.int32), [len(part) for part in scenes.values()] or 0)
    # With a narrow type, the stable sort is a radix sort.
    order = np.argsort(merged.labels.astype(np.min_scalar_type(len(classes))), kind="stable")
    images = np.array(list(scenes), object).take(scene_indices.take(order))
    scores, quads = merged.scores.take(order).astype(np.float64), merged.quads.take(order, axis=0)
    bounds = pairwise([0, *np.bincount(merged.labels, minlength=len(classes)).cumsum().tolist()])
    return {
        name: ClassDetections(images[start:end].tolist(), scores[start:end], quads[start:end])
        for name, (start, end) in zip(classes, bounds, strict=True)
    }
