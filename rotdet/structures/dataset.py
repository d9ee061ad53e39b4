"""Scene and Dataset, the in-memory representation of labels, and their .npz format."""

import json
import zipfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rotdet.config.imagery import Imagery
from rotdet.utils.atomic import atomic_file
from rotdet.utils.errors import InputError, check_version

FORMAT_VERSION = 2  # adds pixel_aspects; data with square pixels is still written as version 1
UNLISTED = "unlisted"  # the split of scenes that the data set's splits do not include
STANDARD_SPLITS = ("train", "val", "test", UNLISTED)
_SCENE_FIELDS = ("name", "split", "image", "width", "height", "labelled", "deep", "metres_per_pixel", "stated_gsd")


@dataclass
class Scene:
    """One image and its annotated quadrilaterals."""

    name: str
    quads: np.ndarray = field(default_factory=lambda: np.empty((0, 8)))  # (N, 8) float64, pixels
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # (N,) indices into the classes
    difficult: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # (N,) DOTA's flag
    split: str = ""
    image: str = ""  # path relative to the data set's directory; empty if there is no image
    width: int = 0
    height: int = 0
    labelled: bool = True
    deep: bool = False  # True if its samples need scaling to 8 bits
    metres_per_pixel: float = 0.0  # from its georeference
    stated_gsd: float = 0.0  # metres per pixel according to the label file; reported, never used for resampling
    pixel_aspect: float = 1.0  # a pixel's ground width divided by its ground height


@dataclass
class Dataset:
    """Class names, scenes, and the settings needed to read and score them."""

    classes: list[str]
    scenes: list[Scene]
    count_difficult: bool = False  # score difficult objects like the others, as DOTA v1.5 does
    imagery: Imagery = field(default_factory=Imagery)
    image_directory: Path | None = field(default=None, compare=False)  # set by DatasetReader; not stored

    def select_splits(self, names: Iterable[str]) -> list[Scene]:
        """Return the scenes of the named splits. If there is no val split, "val" selects the training scenes."""
        present = {scene.split for scene in self.scenes}
        requested = {"train" if name == "val" and "val" not in present else name for name in names}
        if missing := requested - present:
            raise InputError(f"the data has no split {', '.join(sorted(missing))}; it has {', '.join(sorted(present))}")
        return [scene for scene in self.scenes if scene.split in requested]

    def save(self, path: Path, metadata: dict[str, Any] | None = None, **arrays: Any) -> None:
        """Write an .npz file. The tile index stores additional metadata and arrays in the same format."""
        header = {
            "version": 1,
            "classes": self.classes,
            "count_difficult": self.count_difficult,
            "imagery": asdict(self.imagery),
            "scenes": [[getattr(scene, key) for key in _SCENE_FIELDS] for scene in self.scenes],
            "facts": metadata or {},
        }
        if any(scene.pixel_aspect != 1 for scene in self.scenes):
            header |= {"version": FORMAT_VERSION, "pixel_aspects": [scene.pixel_aspect for scene in self.scenes]}
        for key in ("quads", "labels", "difficult"):
            arrays[key] = np.concatenate([getattr(scene, key) for scene in [Scene(""), *self.scenes]])
        arrays["counts"] = np.array([len(scene.quads) for scene in self.scenes], np.int64)
        with atomic_file(path) as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Dataset":
        """Read a file written by save."""
        with path.open("rb") as file:
            return read_dataset_archive(file, path)[0]


def read_dataset_archive(file: BinaryIO, name: object) -> tuple[Dataset, dict[str, Any], dict[str, np.ndarray]]:
    """Return the data set, metadata and arrays that Dataset.save wrote. name is used in error messages."""
    try:
        arrays = dict(np.load(file))
        header = json.loads(arrays["header"].tobytes())
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{name} is damaged or was not written by rotdet; generate it again") from error
    if header["version"] != 1:
        check_version(name, header["version"], FORMAT_VERSION)
    ends = np.cumsum(arrays["counts"])
    scenes = [
        Scene(
            **{key: arrays[key][end - count : end] for key in ("quads", "labels", "difficult")},
            **dict(zip(_SCENE_FIELDS, values, strict=True)),
        )
        for values, end, count in zip(header["scenes"], ends, arrays["counts"], strict=True)
    ]
    for scene, pixel_aspect in zip(scenes, header.get("pixel_aspects", ()), strict=False):
        scene.pixel_aspect = pixel_aspect
    dataset = Dataset(header["classes"], scenes, header["count_difficult"], Imagery.from_dict(header["imagery"]))
    return dataset, header["facts"], arrays


def count_objects_by_class(dataset: Dataset) -> list[list[object]]:
    """Return a table of object counts by class and split."""
    splits = Counter(scene.split for scene in dataset.scenes)
    counts = {split: np.zeros(len(dataset.classes), np.int64) for split in splits}
    for scene in dataset.scenes:
        counts[scene.split] += np.bincount(scene.labels, minlength=len(dataset.classes))
    return [
        ["class", *(split or "objects" for split in splits)],
        *([name, *(column[label] for column in counts.values())] for label, name in enumerate(dataset.classes)),
        ["all objects", *(column.sum() for column in counts.values())],
        ["scenes", *splits.values()],
    ]
