"""Detections as map layers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rotdet.data.formats.geojson import create_features, write_features
from rotdet.data.raster.reader import Raster
from rotdet.structures.detections import Detections
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix

if TYPE_CHECKING:
    import geopandas

_FIELD_TYPES = {"scene": str, "class": str} | dict.fromkeys(("score", "length_m", "width_m", "azimuth"), float)
_ECCENTRICITY_SQUARED = 6.69437999e-3  # of WGS 84


def write_map(scenes: Sequence[Detections], path: Path) -> None:
    """Write one layer, in the format that the suffix names. GeoJSON is in longitude and latitude."""
    if has_suffix(path, ".geojson"):
        write_features(path, _create_all_features(scenes))
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        create_geo_data_frame(scenes).to_file(path, geometry_type="Polygon")


def create_geo_data_frame(scenes: Sequence[Detections]) -> "geopandas.GeoDataFrame":
    """Return the polygons in the rasters' coordinate system, or in longitude and latitude if they have several."""
    import geopandas

    features, columns = list(_create_all_features(scenes)), [*_FIELD_TYPES, "geometry"]
    frame = geopandas.GeoDataFrame.from_features(features, columns=columns).astype(_FIELD_TYPES)
    frame = frame.set_geometry(geopandas.GeoSeries(frame["geometry"]), crs="EPSG:4326")
    systems = {read_crs(_get_raster_path(detections)) for detections in scenes}
    return frame.to_crs(systems.pop()) if len(systems) == 1 else frame


def read_crs(path: Path) -> str:
    """Return the raster's coordinate system as WKT, or raise if it is not georeferenced."""
    with Raster(path) as raster:
        return raster.require_georeference().crs.to_wkt()


def _get_raster_path(detections: Detections) -> Path:
    if detections.source is None or not isinstance(detections.source.content, Path):
        raise InputError("a map needs the detections of a georeferenced file, and these are of pixels in memory")
    return detections.source.content


def _create_all_features(scenes: Sequence[Detections]) -> Iterator[dict[str, Any]]:
    for detections in scenes:
        path = _get_raster_path(detections)
        columns: dict[str, Sequence[Any]] = {
            "class": detections.class_names,
            "score": detections.scores.astype(float).round(6).tolist(),
        }
        features = list(create_features(path, detections.quads, columns, detections.get_scene_name()))
        rings = np.array([feature["geometry"]["coordinates"][0] for feature in features]).reshape(-1, 5, 2)
        for feature, azimuth in zip(features, _compute_azimuths(rings).tolist(), strict=True):
            feature["properties"]["azimuth"] = azimuth
        yield from features


def _compute_azimuths(rings: np.ndarray) -> np.ndarray:
    """Return the direction of the long side of rings (N, 5, 2) of longitude and latitude, clockwise from north."""
    latitudes, edges = np.radians(rings[:, :1, 1]), np.diff(rings[:, :3], axis=1)
    radius_ratios = (1 - _ECCENTRICITY_SQUARED * np.sin(latitudes) ** 2) / (1 - _ECCENTRICITY_SQUARED)
    directions = edges[..., 1] + 1j * edges[..., 0] * np.cos(latitudes) * radius_ratios
    longest = directions[np.arange(len(rings)), np.abs(directions).argmax(axis=1)]
    return np.angle(longest, deg=True).round(2) % 180
