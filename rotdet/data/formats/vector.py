"""Reads a vector layer from GeoJSON, a Shapefile or a GeoPackage."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from rotdet.data.formats.label_file import wrap_parse_errors
from rotdet.data.raster.gdal_paths import provide_gdal_path
from rotdet.data.raster.georeference import LONGITUDE_LATITUDE
from rotdet.utils.errors import InputError, suggest_name

_CLASS_FIELDS = ("class", "class_name", "classname", "label", "category")
_SIGNATURES = {".shp": b"\0\0\x27\x0a", ".gpkg": b"SQLite format 3"}


@dataclass
class Layer:
    """The geometries and attribute columns of a layer's features."""

    path: Path
    crs: str
    shapes: np.ndarray  # of shapely geometries
    fields: dict[str, list[Any]]
    labelled_scenes: list[str] = field(default_factory=list)  # listed by write_geojson, including background scenes

    @classmethod
    def from_geojson(cls, path: Path, tree: dict[str, Any]) -> "Layer":
        """Create a layer from a parsed FeatureCollection."""
        shapes, rows = [], []
        with wrap_parse_errors(path, 1):
            crs = tree["crs"]["properties"]["name"] if tree.get("crs") else LONGITUDE_LATITUDE
            features, scenes = list(tree["features"]), [str(name) for name in tree.get("labelled_scenes", ())]
        for index, feature in enumerate(features, 1):
            with wrap_parse_errors(path, f" feature {index}"):
                try:
                    shapes.append(feature["geometry"] and shapely.geometry.shape(feature["geometry"]))
                except shapely.errors.ShapelyError as error:
                    raise ValueError(error) from error
                rows.append(dict(feature.get("properties") or {}))
        keys = dict.fromkeys(key for row in rows for key in row)
        if crs == LONGITUDE_LATITUDE and (np.abs(shapely.get_coordinates(shapes)) > (360, 90)).any():
            raise InputError(f"{path}: names no coordinate system, but its coordinates are not longitude and latitude")
        return cls(path, crs, np.array(shapes, object), {key: [row.get(key) for row in rows] for key in keys}, scenes)

    @classmethod
    def from_file(cls, path: Path) -> "Layer":
        """Read a Shapefile, or a GeoPackage that has one layer."""
        import pyogrio

        with path.open("rb") as file:  # GDAL selects a driver by content, and some drivers follow references
            if not file.read(16).startswith(_SIGNATURES[path.suffix.lower()]):
                raise InputError(f"{path} is not a valid {path.suffix} file")
        try:
            with provide_gdal_path(path) as gdal_path:
                layers = [name for name, geometry_type in pyogrio.list_layers(gdal_path) if geometry_type]
                if len(layers) != 1:
                    raise InputError(f"{path} must contain one layer; it has {', '.join(layers) or 'none'}")
                meta, _, shapes, columns = pyogrio.raw.read(gdal_path, layer=layers[0], force_2d=True)
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise InputError(f"{path} cannot be read: {error}") from error
        if not meta["crs"]:
            raise InputError(f"{path} has no coordinate system; a Shapefile keeps it in a .prj file beside it")
        # pyogrio returns a null number as NaN.
        values = [[None if value != value else value for value in column.tolist()] for column in columns]
        return cls(path, meta["crs"], shapely.from_wkb(shapes, "fix"), dict(zip(meta["fields"], values, strict=True)))

    def get_column(self, *names: str) -> list[Any] | None:
        """Return the values of the first of these fields that exists, in any letter case."""
        by_key = {key.casefold(): values for key, values in self.fields.items()}
        return next((by_key[name.casefold()] for name in names if name.casefold() in by_key), None)

    def get_class_names(self, class_field: str | None) -> list[Any]:
        """Return each feature's class, from class_field or a conventional field. "none" gives a single class."""
        names = self.get_column(class_field) if class_field else self.get_column(*_CLASS_FIELDS)
        if names is not None:
            return names
        if class_field == "none" or not self.fields or not len(self.shapes):
            return ["object"] * len(self.shapes)
        raise InputError(
            f"{self.path}: name the field that contains the classes, or none for a single class, with --class-field "
            f"or data.class_field: {suggest_name(class_field or '', self.fields)}"
        )

    def split_polygons(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the exterior ring of each polygon, including each part of a multi-part feature, and its feature."""
        parts, feature_indices = shapely.get_parts(self.shapes, return_index=True)
        parts, part_indices = shapely.get_parts(parts, return_index=True)  # a collection may contain multipolygons
        is_polygon = (shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(parts)
        return shapely.get_exterior_ring(parts[is_polygon]), feature_indices[part_indices[is_polygon]]
