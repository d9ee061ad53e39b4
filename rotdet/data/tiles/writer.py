"""Writes a tile store: each scene's pixels once, and an index of the windows to crop from them."""

import hashlib
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from rotdet.config.data import TileSettings
from rotdet.config.imagery import Imagery
from rotdet.data.raster.reader import Raster
from rotdet.data.tiles.blocks import BLOCK_SIZE, encode_blocks
from rotdet.data.tiles.windows import compute_windows
from rotdet.geometry import quad_bounds, visible_fraction
from rotdet.geometry.bounds_index import BoundsIndex
from rotdet.structures.dataset import Dataset, Scene, read_dataset_archive
from rotdet.utils.atomic import partial_directory
from rotdet.utils.errors import InputError
from rotdet.utils.logging import log_message, show_progress
from rotdet.utils.outputs import refuse_replacing
from rotdet.utils.parallel import get_cpu_count, map_ahead

INDEX = "index.npz"
_SHARD_PIXELS = 4 << 30
_STRIP_HEIGHT = 4 * BLOCK_SIZE
_BYTES_PER_PIXEL = 1.0  # measured on DOTA; noise needs 3


def select_tiles(scene: Scene, settings: TileSettings, imagery: Imagery) -> np.ndarray:
    """Return the windows (N, 4) that contain an object, and the fraction settings.background of the others."""
    zoom = imagery.get_axis_zoom(scene.image, scene.metres_per_pixel, scene.pixel_aspect)
    windows = compute_windows(scene.width, scene.height, settings, zoom)
    is_selected = np.random.default_rng(zlib.crc32(scene.name.encode())).random(len(windows)) < settings.background
    bounds = np.concatenate([windows[:, :2], windows[:, :2] + windows[:, 2:]], axis=1)
    window_indices, object_indices = BoundsIndex(quad_bounds(scene.quads)).query(bounds)
    visible = visible_fraction(scene.quads[object_indices], bounds[window_indices])
    is_selected[window_indices[visible >= settings.min_visible]] = True
    return windows[is_selected]


def write_tiles(
    dataset: Dataset, image_directory: Path, destination: Path, settings: TileSettings, overwrite: bool = False
) -> int:
    """Store the tiles of all scenes, whose image paths are relative to image_directory. Return the tile count."""
    scenes, imagery = dataset.scenes, dataset.imagery
    if not overwrite and not _is_replaceable_index(destination / INDEX):
        refuse_replacing([destination / INDEX])
    if unlabelled := next((scene for scene in scenes if not scene.labelled), None):
        raise InputError(f"{image_directory / unlabelled.image} has no labels, so it cannot be trained on")
    selected = [(scene, tiles) for scene in scenes if len(tiles := select_tiles(scene, settings, imagery))]
    if not selected:
        raise InputError(
            f"no tile contains {settings.min_visible:.0%} of any object; check the labels and the tile size"
        )
    tiled_scenes = [scene for scene, _ in selected]
    tiles = np.concatenate([np.insert(tiles, 0, index, axis=1) for index, (_, tiles) in enumerate(selected)])
    if (tiles[:, 3] == tiles[:, 4]).all():  # the index's digest identifies training runs, so version 1 must not change
        tiles = np.ascontiguousarray(tiles[:, :4])
    destination.mkdir(parents=True, exist_ok=True)
    _check_disk_space(tiled_scenes, len(tiles), destination)

    shards: list[str] = []
    shard_of_scene: list[int] = []
    block_sizes: list[int] = []
    with show_progress(
        None, "tiling", total=sum(s.width * s.height for s in tiled_scenes), unit="px", unit_scale=True
    ) as bar:
        for group in _group_by_shard(tiled_scenes):
            digest = hashlib.sha256()
            with partial_directory(destination) as directory, (directory / "pixels").open("wb") as file:
                for pixel_count, blocks in map_ahead(
                    _encode_strip, _generate_strip_readers(group, image_directory, imagery), get_cpu_count()
                ):
                    content = b"".join(blocks)
                    file.write(content)
                    digest.update(content)
                    block_sizes += map(len, blocks)
                    bar.update(pixel_count)
                file.close()
                shard_of_scene += [len(shards)] * len(group)
                # Named by content, so that the index's digest covers the pixels and an older index stays valid.
                shards.append(
                    (directory / "pixels").replace(destination / f"pixels-{digest.hexdigest()[:24]}.bin").name
                )
    replace(dataset, scenes=tiled_scenes).save(
        destination / INDEX,
        {"tile": asdict(settings), "shards": shards},
        tiles=tiles,
        shard_of_scene=np.array(shard_of_scene),
        block_sizes=np.array(block_sizes, np.uint32),
    )
    for stale in destination.glob(f"pixels-{'[0-9a-f]' * 24}.bin"):
        if stale.name not in shards:
            stale.unlink()
    return len(tiles)


def _is_replaceable_index(path: Path) -> bool:
    """Return True if path does not exist or is a tile index, which identifies itself by its header."""
    try:
        with path.open("rb") as file:
            return "shards" in read_dataset_archive(file, path)[1]
    except FileNotFoundError:
        return True
    except (InputError, KeyError, TypeError):
        return False


def _generate_strip_readers(
    scenes: list[Scene], image_directory: Path, imagery: Imagery
) -> Iterator[Callable[[], np.ndarray]]:
    """Yield functions that return the pixels in order: a small scene whole, a large one in strips to bound memory."""
    for scene in scenes:
        raster = Raster(image_directory / scene.image, imagery)
        if (raster.width, raster.height) != (scene.width, scene.height):
            raise InputError(f"{raster.path} has changed size since its labels were converted; convert again")
        if raster.fits_in_memory:
            yield raster.read
            continue
        with raster:
            for top in range(
                0, scene.height, _STRIP_HEIGHT
            ):  # read in order, because striped files decode sequentially
                yield partial(np.asarray, raster.read((0, top, scene.width, min(_STRIP_HEIGHT, scene.height - top))))


def _encode_strip(read: Callable[[], np.ndarray]) -> tuple[int, list[bytes]]:
    pixels = read()
    return pixels.size // 3, encode_blocks(pixels)


def _group_by_shard(scenes: list[Scene]) -> Iterator[list[Scene]]:
    shard = np.cumsum([scene.width * scene.height for scene in scenes]) // _SHARD_PIXELS
    for index in np.unique(shard):
        yield [scenes[index] for index in np.flatnonzero(shard == index)]


def _check_disk_space(scenes: list[Scene], tile_count: int, destination: Path) -> None:
    pixel_count, free_bytes = sum(scene.width * scene.height for scene in scenes), shutil.disk_usage(destination).free
    requirement = f"about {pixel_count * _BYTES_PER_PIXEL / 1e6:,.0f} MB of disk (at most {pixel_count * 3 / 1e6:,.0f})"
    requirement += f"; {free_bytes / 1e6:,.0f} MB are free"
    if pixel_count * _BYTES_PER_PIXEL > free_bytes:
        raise InputError(f"the tiles in {destination} need {requirement}")
    log_message(f"{tile_count:,} tiles of {len(scenes):,} scenes need {requirement}")
