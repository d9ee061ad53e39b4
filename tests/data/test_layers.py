"""How the features of vector layers are assigned to rasters."""

import json

import numpy as np
import pytest
import shapely
from label_samples import measure_corner_error
from rasterio import warp
from rasterio.transform import Affine
from shape_scenes import UTM, write_raster

from rotdet import geometry
from rotdet.data.reader import DatasetReader
from rotdet.data.writer import write_labels
from rotdet.utils.errors import InputError

ONES = np.ones((100, 100, 3), np.uint8)


def write_chip(path, left, pixels=ONES, **options):
    return write_raster(path, pixels, (UTM[0], UTM[1] @ Affine.translation(left, 0)), **options)


def create_polygon(x, y=50):
    """Return a 20 x 10 rectangle centered at a pixel of the chip at left=0."""
    return shapely.transform(shapely.box(x - 10, y - 5, x + 10, y + 5), lambda points: np.transpose(UTM[1] @ points.T))


def write_layer(path, shapes, crs=UTM[0], **columns):
    features = [
        {
            "geometry": shape.__geo_interface__,
            "properties": {"class": "ship"} | {key: values[row] for key, values in columns.items()},
        }
        for row, shape in enumerate(shapes)
    ]
    path.write_text(json.dumps({"crs": {"properties": {"name": crs}}, "features": features}))


def read_centers(directory):
    """Return the x of the objects in each labelled scene, and the notes."""
    reader = DatasetReader()
    scenes = [scene for scene in reader.read(directory).scenes if scene.labelled]
    return {scene.name: geometry.quads_to_boxes(scene.quads)[:, 0].round().tolist() for scene in scenes}, reader.notes


def test_each_part_of_a_multipolygon_or_collection_is_an_object(tmp_path):
    write_chip(tmp_path / "a.tif", 0)
    multipolygon = shapely.MultiPolygon([create_polygon(x) for x in (20, 50, 900)])
    collection = shapely.GeometryCollection([create_polygon(80), shapely.Point(0, 0)])
    write_layer(tmp_path / "layer.geojson", [multipolygon, collection])
    centers, (note,) = read_centers(tmp_path)
    assert centers == {"a": [20, 50, 80]} and "feature 1: a part is dropped" in note


def test_layer_with_a_raster_name_labels_only_that_raster(tmp_path):
    for name, left in (("a", 0), ("b", 30), ("empty", 60), ("unlabelled", 10)):
        write_chip(tmp_path / f"{name}.tif", left)
    for name, shapes in (("a", [create_polygon(50)]), ("b", [create_polygon(70)]), ("empty", [])):
        write_layer(tmp_path / f"{name}.geojson", shapes)
    assert read_centers(tmp_path)[0] == {"a": [50], "b": [40], "empty": []}


def test_single_layer_with_a_raster_name_may_cover_other_rasters(tmp_path):
    write_chip(tmp_path / "a.tif", 0)
    write_chip(tmp_path / "b.tif", 100)
    write_layer(tmp_path / "a.geojson", [create_polygon(50), create_polygon(170)])
    assert read_centers(tmp_path) == ({"a": [50], "b": [70]}, [])


def test_layer_that_misses_its_raster_raises_and_an_empty_one_is_background(tmp_path):
    write_chip(tmp_path / "a.tif", 0)
    write_layer(tmp_path / "a.geojson", [create_polygon(900)])
    with pytest.raises(InputError, match="no feature lies on any"):
        read_centers(tmp_path)
    (tmp_path / "a.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    assert read_centers(tmp_path) == ({"a": []}, [])


def test_geometry_overrides_the_scene_field(tmp_path):
    for name, left in (("a", 0), ("b", 100), ("crop", 20)):
        write_chip(tmp_path / f"{name}.tif", left)
    write_layer(tmp_path / "x.geojson", [create_polygon(x) for x in (50, 170, 95, 40)], scene=["a", "a", "a", "b"])
    assert read_centers(tmp_path)[0] == {"a": [50, 95, 40], "b": [70, -5], "crop": [30, 75, 20]}


def test_scene_field_separates_two_dates_of_one_area(tmp_path):
    write_chip(tmp_path / "may.tif", 0)
    write_chip(tmp_path / "june.tif", 0)
    write_layer(tmp_path / "x.geojson", [create_polygon(30), create_polygon(70)], scene=["may", "june"])
    assert read_centers(tmp_path)[0] == {"may": [30], "june": [70]}


@pytest.mark.parametrize("encoding", ["nodata", "alpha", "nan"])
def test_feature_on_nodata_is_dropped_or_difficult(encoding, tmp_path):
    pixels = np.full((100, 100, 4 if encoding == "alpha" else 3), 255, np.float32 if encoding == "nan" else np.uint8)
    pixels[:, :50] = np.nan if encoding == "nan" else 0
    write_chip(tmp_path / "a.tif", 0, pixels, **({"nodata": 0} if encoding == "nodata" else {}))
    write_layer(tmp_path / "x.geojson", [create_polygon(x) for x in (20, 45, 55, 80)])
    centers, (note,) = read_centers(tmp_path)
    assert centers == {"a": [45, 55, 80]} and "feature 1: dropped" in note and "nodata" in note
    assert DatasetReader().read(tmp_path).scenes[0].difficult.tolist() == [1, 0, 0]


def test_raster_without_features_is_background_only_within_the_layer_extent(tmp_path):
    for name, left in (("a", 0), ("between", 100), ("c", 200), ("far", 900), ("test/d", 100)):
        write_chip(tmp_path / f"{name}.tif", left)
    write_layer(tmp_path / "x.geojson", [create_polygon(50), create_polygon(250)])
    centers, (note,) = read_centers(tmp_path)
    assert centers == {"a": [50], "between": [], "c": [50]} and "far.tif: dropped" in note


def test_written_layer_distinguishes_background_from_unlabelled(tmp_path):
    for directory in ("in", "out"):
        for name, left in (("a", 0), ("background", 900), ("unlabelled", 0)):
            write_chip(tmp_path / directory / f"{name}.tif", left)
    write_layer(tmp_path / "in/a.geojson", [create_polygon(50)])
    write_layer(tmp_path / "in/background.geojson", [])
    reader = DatasetReader()
    write_labels(reader.read(tmp_path / "in"), reader, tmp_path / "out", "geojson")
    assert read_centers(tmp_path / "out")[0] == {"a": [50], "background": []}


def test_rectangle_is_fitted_on_the_ground_when_pixels_are_not_square(tmp_path):
    transform = Affine(1e-5, 0, 3, 0, -1e-5, 60)
    write_raster(tmp_path / "a.tif", ONES, ("EPSG:4326", transform))
    corners = geometry.boxes_to_quads([0, 0, 30, 10, 0.7]).reshape(4, 2)
    points = shapely.get_coordinates(shapely.segmentize(shapely.Polygon(corners), 4))
    crs = "+proj=aeqd +lon_0=3.0005 +lat_0=59.9995"
    write_layer(tmp_path / "x.geojson", [shapely.Polygon(points)], crs)
    expected = np.transpose(~transform @ tuple(np.array(warp.transform(crs, "EPSG:4326", *corners.T))))
    assert measure_corner_error(DatasetReader().read(tmp_path).scenes[0].quads, expected) < 0.01
