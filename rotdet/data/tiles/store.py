"""Reads a tile store: crops tiles from the stored scenes, under any affine transform."""

import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import fsspec
import numpy as np

from rotdet.config.data import TileSettings
from rotdet.data.formats.dota import format_labels
from rotdet.data.raster.images import FILL, write_image
from rotdet.data.tiles.blocks import BLOCK_SIZE, count_blocks, decode_blocks
from rotdet.data.tiles.names import TileName
from rotdet.data.tiles.windows import get_box_factors, resize_window, warp_window
from rotdet.data.tiles.writer import INDEX
from rotdet.geometry import quad_bounds, visible_fraction
from rotdet.geometry.bounds_index import BoundsIndex
from rotdet.structures.dataset import STANDARD_SPLITS, Scene, read_dataset_archive
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError
from rotdet.utils.logging import show_progress
from rotdet.utils.outputs import Output

_MIN_INDEXED_OBJECTS = 500  # below this, transforming all of a scene's objects is as fast as an index query


@dataclass
class Tile:
    """A tile's pixels, and every object that intersects it, unclipped and in tile coordinates."""

    pixels: np.ndarray  # (size, size, 3) uint8
    quads: np.ndarray  # (N, 8)
    labels: np.ndarray  # (N,)
    difficult: np.ndarray  # (N,)
    visible: np.ndarray  # (N,) the fraction of each object's area inside the tile


class TileStore:
    """The tiles that write_tiles stored at location, which is a directory or any URL that fsspec opens."""

    def __init__(self, location: str | Path) -> None:
        self.filesystem, self.root = fsspec.url_to_fs(str(location))
        content = self.filesystem.cat_file(f"{self.root}/{INDEX}")
        self.digest = hashlib.sha256(content).hexdigest()
        dataset, metadata, arrays = read_dataset_archive(io.BytesIO(content), f"{location}/{INDEX}")
        self.classes, self.scenes, self.imagery = dataset.classes, dataset.scenes, dataset.imagery
        self.settings = TileSettings(**metadata["tile"])
        # (N, 5): scene index, left, top, width, height. An index of square windows has no height column.
        self.tiles = arrays["tiles"][:, [0, 1, 2, 3, -1]]
        self._object_indexes: dict[int, BoundsIndex] = {}
        self._shards, self._shard_of_scene = metadata["shards"], arrays["shard_of_scene"]
        block_counts = [count_blocks(scene.width) * count_blocks(scene.height) for scene in self.scenes]
        self._first_block = np.cumsum([0, *block_counts])
        self._offsets = np.concatenate([[0], np.cumsum(arrays["block_sizes"], dtype=np.int64)])
        first_scenes = np.searchsorted(self._shard_of_scene, np.arange(len(self._shards) + 1))
        self._shard_offsets = self._offsets[self._first_block[first_scenes]]
        for name, size in zip(self._shards, np.diff(self._shard_offsets), strict=True):
            if self.filesystem.size(f"{self.root}/{name}") != size:
                raise InputError(f"{location}/{name} is truncated; tile the data again")

    def __len__(self) -> int:
        return len(self.tiles)

    def get_name(self, index: int) -> str:
        """Return the tile's name in the DOTA devkit's convention."""
        scene_index, left, top, width, height = self.tiles[index].tolist()
        scale_x, scale_y = self.settings.size / width, self.settings.size / height
        scene_name = self.scenes[scene_index].name
        return str(TileName(scene_name, scale_x, scale_y, round(left * scale_x), round(top * scale_y)))

    def get_objects(self, index: int, warp: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Return the quads, labels, difficult flags and visible fractions of read_tile, without decoding pixels."""
        scene_index, size = int(self.tiles[index, 0]), self.settings.size
        scene, matrix = self.scenes[scene_index], self._get_scene_transform(index, warp)
        nearby: slice | np.ndarray = slice(None)
        if len(scene.quads) >= _MIN_INDEXED_OBJECTS:
            if scene_index not in self._object_indexes:
                self._object_indexes[scene_index] = BoundsIndex(quad_bounds(scene.quads))
            nearby = self._object_indexes[scene_index].query(self._compute_bounds(np.linalg.inv(matrix)))[1]
        quads = (scene.quads[nearby].reshape(-1, 2) @ matrix[:2, :2].T + matrix[:2, 2]).reshape(-1, 8)
        visible = visible_fraction(quads, (0, 0, size, size))
        return tuple(column[visible > 0] for column in (quads, scene.labels[nearby], scene.difficult[nearby], visible))

    def read_tile(self, index: int, warp: np.ndarray | None = None) -> Tile:
        """Return a tile, transformed by warp (3, 3) if that is given. A warp can expose the surrounding scene."""
        scene_index, window, size = self.tiles[index, 0], self.tiles[index, 1:], self.settings.size
        if warp is None:
            pixels, origin = self._read_region(scene_index, window[:2], window[:2] + window[2:] - 1)
            left, top = window[:2] - origin
            resized = resize_window(pixels[top : top + window[3], left : left + window[2]], window[2:].tolist(), size)
            canvas = resized if resized.shape[:2] == (size, size) else np.full((size, size, 3), FILL, np.uint8)
            canvas[: resized.shape[0], : resized.shape[1]] = resized
        else:
            to_scene = np.linalg.inv(self._get_scene_transform(index, warp))
            bounds, margin = self._compute_bounds(to_scene), 2 * get_box_factors(window[2:].tolist(), size) - 1
            pixels, origin = self._read_region(scene_index, bounds[:2] - margin, bounds[2:] + margin)
            canvas = warp_window(pixels, origin, window, to_scene, size)
        return Tile(canvas, *self.get_objects(index, warp))

    def _get_scene_transform(self, index: int, warp: np.ndarray | None) -> np.ndarray:
        """Return the matrix (3, 3) from scene coordinates to tile coordinates."""
        left, top = self.tiles[index, 1:3]
        scale_x, scale_y = self.settings.size / self.tiles[index, 3:]
        matrix = np.array([[scale_x, 0, -left * scale_x], [0, scale_y, -top * scale_y], [0, 0, 1]])
        return matrix if warp is None else warp @ matrix

    def _compute_bounds(self, to_scene: np.ndarray) -> np.ndarray:
        """Return the left, top, right and bottom of a tile in its scene."""
        size = self.settings.size
        corners = to_scene[:2] @ [[0, size, size, 0], [0, 0, size, size], [1, 1, 1, 1]]
        return np.concatenate([corners.min(axis=1), corners.max(axis=1)])

    def _read_region(self, scene_index: int, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return pixels that cover (x, y) from low to high, clipped to the scene, and their origin."""
        scene, shard = self.scenes[scene_index], self._shard_of_scene[scene_index]
        last_pixel = np.array([scene.width, scene.height]) - 1
        first_block, last_block = (np.clip(corner, 0, last_pixel).astype(int) // BLOCK_SIZE for corner in (low, high))
        columns, rows = map(range, first_block, last_block + 1)

        def read_row(row: int) -> list[bytes]:
            first = self._first_block[scene_index] + row * count_blocks(scene.width) + columns.start
            offsets = (self._offsets[first : first + len(columns) + 1] - self._shard_offsets[shard]).tolist()
            content = self.filesystem.cat_file(f"{self.root}/{self._shards[shard]}", offsets[0], offsets[-1])
            return [content[start - offsets[0] : end - offsets[0]] for start, end in pairwise(offsets)]

        origin = first_block * BLOCK_SIZE
        pixels = decode_blocks(read_row, rows, columns, scene.height)
        return pixels[: scene.height - origin[1], : scene.width - origin[0]], origin

    def write_loose(self, destination: Path, overwrite: bool = False) -> None:
        """Write each tile to images/ and labelTxt/, under a directory per split if there are several splits.

        As in MMRotate, a truncated object is not clipped and has the difficult flag 2.
        """
        has_splits = len({scene.split for scene in self.scenes}) > 1
        with Output(destination, overwrite).stage(["*images/*___*", "*labelTxt/*___*"]) as staged:
            for index in show_progress(range(len(self)), "writing tiles"):
                tile, name = self.read_tile(index), self.get_name(index)
                directory = staged / self.scenes[self.tiles[index, 0]].split if has_splits else staged
                kept = tile.visible >= self.settings.min_visible
                flags = np.where(tile.visible < 1, 2, tile.difficult)
                labels = format_labels(Scene(name, tile.quads[kept], tile.labels[kept], flags[kept]), self.classes)
                write_image(directory / "images" / f"{name}.png", tile.pixels)
                write_atomically(directory / "labelTxt" / f"{name}.txt", labels)


def check_loose_destination(
    destination: Path, source_files: Iterable[Path], overwrite: bool, splits: Iterable[str] = STANDARD_SPLITS
) -> None:
    """Raise if loose tiles of these splits would be mixed with the source's files, or with another data set's."""
    directories = [destination / split / name for split in {"", *splits} for name in ("images", "labelTxt")]
    source_directories = {path.parent for path in source_files}
    if {path.resolve() for path in source_directories} & {path.resolve() for path in (destination, *directories)}:
        raise InputError(f"{destination} contains the source's scenes; write the tiles to another directory")
    if not overwrite:
        paths = [path for parent in directories for path in parent.rglob("[!.]*") if path.is_file()]
        existing = {path.relative_to(destination).as_posix() for path in paths}
        if foreign := existing - Output(destination).read_manifest().keys():
            raise InputError(
                f"{destination / min(foreign)} was not written by rotdet; choose another destination, or pass "
                "--overwrite to add the tiles to these files"
            )
