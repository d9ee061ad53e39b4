"""Finds scenes that show the same content: tiles of one scene, overlapping rasters, and copies of one image."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from rotdet.data.conventions import get_qualifiers
from rotdet.data.tiles.names import TileName
from rotdet.structures.dataset import Scene
from rotdet.structures.names import normalize_scene_name
from rotdet.utils.files import has_suffix
from rotdet.utils.fingerprint import hash_file
from rotdet.utils.logging import log_message

_DERIVED_NAME = re.compile(
    r"(.+)_(?:jpe?g|png|tiff?|bmp|webp)\.rf\.[0-9a-z]+"  # Roboflow's augmented copies
    r"|(.+)[-_](?:x\d+[-_]?y|y\d+[-_]?x|r(?:ow)?\d+[-_]?c(?:ol)?)\d+"
    r"|(.+?)[-_](?:tile|chip|patch|crop)(?:[-_]?\d+)+"
)
_GRID_NAME = re.compile(r"(.+)[-_](\d+)[-_](\d+)")
_SLICE_NAME = re.compile(r"(.+)_(\d+)_(\d+)_(\d+)_(\d+)")  # SAHI's left, top, right and bottom
_SAMPLE_BYTES = 4096
_MAX_THUMBNAIL_GROUP, _THUMBNAIL_SIZE, _MIN_CORRELATION = 16, 32, 0.99
_FOOTPRINT_INSET = 1  # pixels; adjacent rasters must not overlap through rounding


def list_source_names(scenes: Sequence[Scene]) -> list[str]:
    """Return the normalized stem of the image that each scene was cropped from, or else its stem."""
    stems = [normalize_scene_name(scene.name.rpartition("/")[2]) for scene in scenes]
    stems = [_parse_source_name(stem, scene) for stem, scene in zip(stems, scenes, strict=True)]
    # NAME_X_Y can also be a date and a time, so it counts as a tile only if NAME_0_0 exists.
    matches = [_GRID_NAME.fullmatch(stem) for stem in stems]
    grids = {match[1] for match in matches if match and int(match[2]) == int(match[3]) == 0}
    return [match[1] if match and match[1] in grids else stem for match, stem in zip(matches, stems, strict=True)]


def _parse_source_name(stem: str, scene: Scene) -> str:
    if tile := TileName.parse(stem):
        return _parse_source_name(tile.scene, scene)
    if match := _DERIVED_NAME.fullmatch(stem):
        return _parse_source_name(next(filter(None, match.groups())), scene)
    if match := _SLICE_NAME.fullmatch(stem):
        left, top, right, bottom = map(int, match.groups()[1:])
        return match[1] if (right - left, bottom - top) == (scene.width, scene.height) else stem
    return stem


def get_scene_qualifiers(scene: Scene) -> tuple[str, ...]:
    """Return the directory names that distinguish a scene from others of the same stem."""
    return get_qualifiers((scene.image or scene.name).split("/")[:-1])


def find_tile_groups(scenes: Sequence[Scene]) -> Iterator[list[int]]:
    """Yield the indices of the scenes that have one source image, according to their names."""
    source_names = list_source_names(scenes)
    for group in _group_by(range(len(scenes)), source_names.__getitem__):
        # Equal stems alone, such as train/1.png and val/1.png, are different scenes.
        if any(normalize_scene_name(scenes[index].name.rpartition("/")[2]) != source_names[index] for index in group):
            yield group


def find_copy_groups(scenes: Sequence[Scene], directory: Path) -> Iterator[list[int]]:
    """Yield the indices of identical image files, and of one image in several encodings with identical labels."""
    paths = {index: directory / scene.image for index, scene in enumerate(scenes) if scene.image}
    redundant: set[int] = set()
    # Each key is more expensive than the previous one, and is computed only for the files that still collide.
    for same_size in _group_by(paths, lambda index: paths[index].stat().st_size):
        for same_samples in _group_by(same_size, lambda index: _hash_samples(paths[index])):
            for group in _group_by(same_samples, lambda index: hash_file(paths[index])):
                redundant.update(group[1:])
                yield group
    labelled = [index for index in paths if len(scenes[index].quads) and index not in redundant]
    for candidates in _group_by(labelled, lambda index: _get_label_key(scenes[index])):
        yield from _group_by(candidates, lambda index: _hash_pixels(paths[index]))
        if len(candidates) <= _MAX_THUMBNAIL_GROUP:
            yield from _find_lossy_copies({index: paths[index] for index in candidates})


def _group_by(indices: Iterable[int], get_key: Callable[[int], Hashable]) -> list[list[int]]:
    """Return the groups of two or more indices that have equal keys."""
    groups = defaultdict(list)
    for index in indices:
        groups[get_key(index)].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _hash_samples(path: Path) -> bytes:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for offset in (0, size // 3, 2 * size // 3):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


def _get_label_key(scene: Scene) -> Hashable:
    return scene.width, scene.height, np.sort(scene.quads.round().astype(np.int64), axis=None).tobytes()


def _hash_pixels(path: Path) -> bytes:
    """Hash the decoded samples. A large raster is hashed in strips, to bound memory."""
    from rotdet.data.raster.reader import Raster

    digest = hashlib.sha256()
    with Raster(path) as raster:
        step = raster.height if raster.fits_in_memory else 256
        for top in range(0, raster.height, step):
            digest.update(raster.read_samples((0, top, raster.width, min(step, raster.height - top)))[0].data)
    return digest.digest()


def _find_lossy_copies(paths: dict[int, Path]) -> Iterator[list[int]]:
    """Yield the pairs of images whose thumbnails correlate, and of which at least one has lossy compression."""
    from rotdet.data.raster.reader import Raster

    lossy = {index for index, path in paths.items() if has_suffix(path, ".jpg", ".jpeg", ".webp", ".jp2")}
    thumbnails = {}
    for index, path in paths.items() if lossy else ():
        with Raster(path) as raster:
            if not raster.is_deep:
                gray = raster.read_overview(_THUMBNAIL_SIZE)[0].mean(axis=2).ravel()
                thumbnails[index] = (gray - gray.mean()) / max(float(np.linalg.norm(gray - gray.mean())), 1e-9)
    for first, second in combinations(thumbnails, 2):
        if lossy & {first, second} and thumbnails[first] @ thumbnails[second] > _MIN_CORRELATION:
            yield [first, second]


def read_footprints(scenes: Sequence[Scene], directory: Path) -> dict[int, object]:
    """Return the outline of each georeferenced scene, as a shapely polygon in longitude and latitude, by index."""
    paths = {index: directory / scene.image for index, scene in enumerate(scenes) if scene.metres_per_pixel}
    return {index: footprint for index, path in paths.items() if (footprint := _read_footprint(path)) is not None}


def _read_footprint(path: Path) -> object:
    import shapely

    from rotdet.data.raster.reader import Raster

    with Raster(path) as raster:
        size = np.array([raster.width, raster.height])
        inset = np.minimum(_FOOTPRINT_INSET, size / 4)
        # Edges are curved in longitude and latitude, so each has 16 segments.
        outline = shapely.segmentize(shapely.box(*inset, *(size - inset)), size.max() / 16)
        try:
            points = raster.require_georeference().to_degrees(shapely.get_coordinates(outline))
        except ValueError as error:  # such as the corners of a geostationary image, which are in space
            log_message(f"{path} is not checked for overlaps with other rasters: {error}")
            return None
    points[:, 0] = np.unwrap(points[:, 0], period=360)  # keeps a raster on the antimeridian in one piece
    return shapely.make_valid(shapely.polygons(points))


def find_overlap_groups(footprints: dict[int, object]) -> Iterator[list[int]]:
    """Yield the indices of the footprints that are connected by overlaps."""
    if len(footprints) < 2:
        return
    import shapely

    # The union avoids listing all overlapping pairs, which is quadratic for a time series of one area.
    indices, shapes = np.array(list(footprints)), list(footprints.values())
    components = shapely.get_parts(shapely.union_all(shapes))
    component_indices, rows = shapely.STRtree(shapely.point_on_surface(shapes)).query(components, "intersects")
    for group in np.split(indices[rows], np.flatnonzero(np.diff(component_indices)) + 1):
        yield group.tolist()


def have_overlap(first: Iterable[object], second: Iterable[object]) -> bool:
    """Return True if any of the first footprints overlaps any of the second."""
    import shapely

    return bool(shapely.intersects(shapely.union_all(list(first)), shapely.union_all(list(second))))
