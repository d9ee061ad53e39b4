"""Transforms between pixel and map coordinates. Points are (N, 2); the pixel origin is the top-left corner."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from rasterio import warp
from rasterio.crs import CRS

LONGITUDE_LATITUDE = "EPSG:4326"
_GEOCENTRIC = "EPSG:4978"


def _transform_points(source: Any, target: Any, points: np.ndarray) -> np.ndarray:
    """Reproject points (N, 2) at ellipsoid height 0, and return (N, 3)."""
    if not len(points):
        return np.empty((0, 3))
    try:
        return np.array(warp.transform(source, target, *points.T, np.zeros(len(points)))).T
    except Exception as error:  # rasterio's classes for GDAL's errors are private
        raise ValueError(f"the coordinates are invalid in their coordinate system: {error}") from error


@dataclass(frozen=True)
class Georeference:
    """A raster's coordinate reference system (CRS) and affine geotransform."""

    crs: CRS
    matrix: np.ndarray  # (3, 3), from pixel to CRS coordinates

    def _transform_pixels(self, points: np.ndarray, crs: str) -> np.ndarray:
        return _transform_points(self.crs, crs, points @ self.matrix[:2, :2].T + self.matrix[:2, 2])

    def to_degrees(self, points: np.ndarray) -> np.ndarray:
        """Convert pixel coordinates to longitude and latitude."""
        return self._transform_pixels(points, LONGITUDE_LATITUDE)[:, :2]

    def to_pixels(self, points: np.ndarray, crs: str) -> np.ndarray:
        """Convert coordinates in crs to pixel coordinates."""
        map_points = _transform_points(crs, self.crs, points)[:, :2]
        return (map_points - self.matrix[:2, 2]) @ np.linalg.inv(self.matrix[:2, :2]).T

    def compute_bounds(self, crs: str, width: int, height: int) -> list[float]:
        """Return the raster's min x, min y, max x and max y in crs, with a 1% margin for curved edges."""
        grid = np.stack(np.meshgrid(*[np.linspace(-0.01, 1.01, 5)] * 2), axis=-1).reshape(-1, 2) * (width, height)
        points = self._transform_pixels(grid, crs)[:, :2]
        return [*points.min(axis=0), *points.max(axis=0)]

    def measure_distances(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the ground distances (N,) in metres between pixel coordinates, for any CRS unit or projection."""
        return np.linalg.norm(
            self._transform_pixels(starts, _GEOCENTRIC) - self._transform_pixels(ends, _GEOCENTRIC), axis=1
        )

    def measure_pixel_size(self, width: int, height: int) -> np.ndarray:
        """Return the ground width and height in metres of the center pixel of a width x height raster."""
        center = np.array([[width / 2, height / 2]] * 2)
        return self.measure_distances(center, center + np.eye(2))
