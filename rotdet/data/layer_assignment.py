"""Assigns the features of vector layers to the rasters that they cover, in pixel coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import shapely

from rotdet.data.conventions import get_qualifiers
from rotdet.data.formats.label_file import LabelFile, polygon_to_quad, wrap_parse_errors
from rotdet.data.formats.vector import Layer
from rotdet.data.raster.reader import Raster
from rotdet.geometry import untangle, visible_fraction
from rotdet.structures.names import normalize_scene_name
from rotdet.utils.errors import InputError

_MIN_VISIBLE = 0.5  # an object with a smaller fraction on a raster's valid pixels is difficult there
_MAX_MASK_SIZE = 128  # the nodata mask under a larger object is subsampled
_ROTDET_FIELDS = {
    "scene",
    "length_m",
    "width_m",
}  # identify a layer that rotdet wrote, with separate features per raster


@dataclass
class _Projection:
    """The polygons of a layer that are visible in one raster."""

    image: Path
    scene_keys: set[str]  # the normalized names by which a feature can refer to the raster
    polygon_indices: list[int]
    quads: list[list[float]]
    visible: list[float]
    is_touched: bool  # a polygon intersects the raster, even if only on nodata


class LayerAssigner:
    """Converts layers to one LabelFile per raster, and collects notes about the features that are dropped."""

    def __init__(self, class_field: str | None) -> None:
        self.class_field = class_field
        self.notes: list[str] = []
        self._compute_bounds = cache(_compute_bounds)

    def assign(self, layer: Layer, images: Sequence[Path], named_image: Path | None = None) -> list[LabelFile]:
        """Return the labels of the images that layer covers.

        named_image is the raster that has the layer's file name. If every feature is on it, the layer applies only
        to that raster. A raster without features is background if it is within the layer's extent.
        """
        rings, feature_indices = layer.split_polygons()
        with wrap_parse_errors(layer.path, 1):
            projections = self._project(layer, rings, [named_image] if named_image else images)
            if named_image and len(projections[0].polygon_indices if projections else ()) < len(rings):
                projections = self._project(layer, rings, images)
        if len(rings) and not any(projection.is_touched for projection in projections):
            raise InputError(f"{layer.path}: no feature lies on any of its {len(images)} rasters; check its CRS")
        class_names, no_values = layer.get_class_names(self.class_field), [None] * len(layer.shapes)
        flags, scenes = (layer.get_column(name) or no_values for name in ("difficult", "scene"))
        scene_keys = [
            "" if scenes[index] is None else normalize_scene_name(str(scenes[index])) for index in feature_indices
        ]
        # A scene field selects among overlapping rasters. It never puts a feature on a raster that it does not touch.
        visible_in_named_scene = {
            index: visible
            for projection in projections
            for index, visible in zip(projection.polygon_indices, projection.visible, strict=True)
            if scene_keys[index] in projection.scene_keys
        }
        is_rotdet_layer, named_keys = layer.fields.keys() >= _ROTDET_FIELDS, set(scene_keys)
        files, is_assigned = {}, np.zeros(len(rings), bool)
        for projection in projections:
            file, is_named = _create_file(layer, projection.image), bool(projection.scene_keys & named_keys)
            for index, quad, visible in zip(
                projection.polygon_indices, projection.quads, projection.visible, strict=True
            ):
                belongs_elsewhere = index in visible_in_named_scene and scene_keys[index] not in projection.scene_keys
                if belongs_elsewhere and (
                    is_rotdet_layer or (is_named and visible + visible_in_named_scene[index] > 1.01)
                ):
                    continue
                feature_index = feature_indices[index]
                flag = flags[feature_index]
                if visible < _MIN_VISIBLE and (flag is None or not is_rotdet_layer):
                    flag = 1
                file.add(f" feature {feature_index + 1}", quad, class_names[feature_index], flag)
                is_assigned[index] = True
            file.is_implied = not file.names
            if file.names or not projection.polygon_indices:
                files[projection.image] = file
        listed_keys = set(map(normalize_scene_name, layer.labelled_scenes))
        for image in images if listed_keys or named_image else ():
            if image == named_image or (listed_keys and listed_keys & _list_scene_keys(image)):
                files.setdefault(image, _create_file(layer, image)).is_implied = False
        self._report_unassigned(layer, feature_indices, is_assigned)
        return list(files.values())

    def _project(self, layer: Layer, rings: np.ndarray, images: Sequence[Path]) -> list[_Projection]:
        """Return a projection for each image that intersects the layer's extent."""
        if not len(rings):
            return []
        tree, (min_x, min_y, max_x, max_y) = shapely.STRtree(rings), shapely.total_bounds(rings).tolist()
        projections = []
        for image in images:
            bounds = self._compute_bounds(image, layer.crs)
            if bounds[0] > max_x or bounds[1] > max_y or bounds[2] < min_x or bounds[3] < min_y:
                continue
            indices = np.sort(tree.query(shapely.box(*bounds)))
            with Raster(image) as raster:
                quads = _convert_to_pixels(rings[indices], layer.crs, raster)
                visible = visible_fraction(untangle(quads), (0, 0, raster.width, raster.height))
                is_touched = bool(visible.any())
                for row in np.flatnonzero(visible) if raster.can_have_nodata else ():
                    visible[row] *= _measure_valid_fraction(raster, quads[row])
            kept = visible > 0
            columns = indices[kept].tolist(), quads[kept].tolist(), visible[kept].tolist()
            projections.append(_Projection(image, _list_scene_keys(image), *columns, is_touched))
        return projections

    def _report_unassigned(self, layer: Layer, feature_indices: np.ndarray, is_assigned: np.ndarray) -> None:
        reasons = dict.fromkeys(set(range(len(layer.shapes))) - set(feature_indices.tolist()), "it is not a polygon")
        reasons |= dict.fromkeys(feature_indices[~is_assigned].tolist(), "it lies on no raster, or only on nodata")
        partly_assigned = set(feature_indices[is_assigned].tolist())
        for index, reason in sorted(reasons.items()):
            subject = "a part is dropped" if index in partly_assigned else "dropped"
            self.notes.append(f"{layer.path}: feature {index + 1}: {subject}, because {reason}")


def _create_file(layer: Layer, image: Path) -> LabelFile:
    return LabelFile(layer.path, "vector", image.stem, image=image, is_multi_scene=True)


def _list_scene_keys(image: Path) -> set[str]:
    parts = [*get_qualifiers(image.parent.parts), normalize_scene_name(image.stem)]
    return {"/".join(parts[start:]) for start in range(len(parts))}


def _compute_bounds(image: Path, crs: str) -> list[float]:
    with Raster(image) as raster:
        return raster.require_georeference().compute_bounds(crs, raster.width, raster.height)


def _convert_to_pixels(rings: np.ndarray, crs: str, raster: Raster) -> np.ndarray:
    """Return quads (N, 8). Rectangles are fitted in square ground units, where right angles are true."""
    points, ring_indices = shapely.get_coordinates(rings, return_index=True)
    stretch = [raster.pixel_aspect, 1]
    points = raster.require_georeference().to_pixels(points, crs) * stretch
    outlines = np.split(points, np.flatnonzero(np.diff(ring_indices)) + 1) if len(rings) else []
    return np.array([polygon_to_quad(outline) for outline in outlines]).reshape(-1, 8) / (stretch * 4)


def _measure_valid_fraction(raster: Raster, quad: np.ndarray) -> float:
    """Return the fraction of the pixels under quad that are not nodata."""
    corners, size = quad.reshape(4, 2), np.array([raster.width, raster.height])
    low = np.clip(np.floor(corners.min(axis=0)), 0, size - 1).astype(int)
    extent = np.clip(np.ceil(corners.max(axis=0)), low + 1, size).astype(int) - low
    (left, top), (width, height), mask_size = low.tolist(), extent.tolist(), np.minimum(extent, _MAX_MASK_SIZE).tolist()
    is_nodata = raster.read_samples((left, top, width, height), (mask_size[1], mask_size[0]))[1]
    if is_nodata is None or not is_nodata.any():
        return 1.0
    x, y = (low[axis] + (np.arange(mask_size[axis]) + 0.5) * extent[axis] / mask_size[axis] for axis in (0, 1))
    is_inside = shapely.contains_xy(shapely.polygons(corners), x, y[:, None])
    return 1 - float((is_nodata[is_inside] if is_inside.any() else is_nodata).mean())
