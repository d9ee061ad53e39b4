"""Estimates a data set's value ranges and ground resolution from its training scenes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rotdet.config.imagery import Imagery
from rotdet.data.raster.reader import Raster
from rotdet.structures.dataset import Scene

_MAX_SCENE_COUNT = 32
_PERCENTILES = (0.1, 99.9)


def calibrate_imagery(imagery: Imagery, scenes: Sequence[Scene], directory: Path) -> Imagery:
    """Return imagery with its unset ranges and metres_per_pixel estimated from the scenes in directory."""
    if imagery.metres_per_pixel is None and (
        resolutions := sorted(s.metres_per_pixel for s in scenes if s.metres_per_pixel)
    ):
        imagery = replace(imagery, metres_per_pixel=float(f"{resolutions[len(resolutions) // 2]:.4g}"))
    deep = [scene for scene in scenes if scene.deep]
    if imagery.ranges is None and deep:
        sampled_scenes = deep[:: -(-len(deep) // _MAX_SCENE_COUNT)]
        values = np.concatenate([_sample_values(directory / scene.image, scene, imagery) for scene in sampled_scenes])
        imagery = replace(imagery, ranges=tuple(_estimate_range(band) for band in values.T))
    return imagery


def _sample_values(path: Path, scene: Scene, imagery: Imagery) -> np.ndarray:
    """Return (N, 3) values from a grid of windows and around up to four objects, which a sparse grid can miss."""
    with Raster(path, imagery) as raster:
        values = raster.read_valid_values(raster.list_sample_windows(scene.quads[:4, :2]))[::3].astype(np.float32)
    return np.broadcast_to(values, (len(values), 3))


def _estimate_range(values: np.ndarray) -> tuple[float, float]:
    """Return the 0.1 and 99.9 percentiles, or the minimum and maximum if those are equal."""
    if not len(values):
        return 0.0, 1.0
    low, high = np.percentile(values, _PERCENTILES).tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    return (low, high) if high > low else (low - 1, low + 1)
