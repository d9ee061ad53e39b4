"""Prediction from image files to output files."""

import json
import os
import shutil
import subprocess

import geopandas
import numpy as np
import pytest
import shapely
from helpers import create_tiny_model, run_command, write_scene
from rasterio import warp
from rasterio.transform import Affine
from shape_scenes import DEGREES, UTM, create_shape_scene, detect_shapes, draw_boxes, write_raster

from rotdet import Detector, ModelMetadata, geometry
from rotdet.data.raster import reader as rasters
from rotdet.inference.cache import PredictionCache
from rotdet.inference.files import detect_files
from rotdet.models.weights import Weights
from rotdet.utils.errors import InputError


@pytest.mark.parametrize("georeference", [UTM, DEGREES])
def test_each_shape_appears_once_in_geojson(georeference, tmp_path, monkeypatch):
    monkeypatch.setattr(rasters, "_WHOLE_BYTES", 1 << 20)
    pixels, boxes = create_shape_scene()
    rows = np.array([[x, 760 + 30 * (x > 450), 94, 12, np.pi / 2] for x in range(20, 880, 16)])  # as long as the gap
    pixels = draw_boxes(np.pad(pixels, [(0, 200), (0, 0), (0, 0)]), rows).clip(min=1)
    boxes, image = (
        np.concatenate([boxes, rows]),
        write_raster(tmp_path / "Île.1__a.tif", pixels, georeference, tiled=True),
    )
    Detector(detect_shapes, ["ship"], size=256, gap=96)(image).save(tmp_path / "a.geojson")

    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    rings = np.array([feature["geometry"]["coordinates"][0] for feature in features])
    assert len(rings) == len(boxes) and shapely.is_ccw(shapely.linearrings(rings)).all()
    corners = np.transpose(
        ~georeference[1] @ tuple(np.array(warp.transform("EPSG:4326", georeference[0], *rings[:, :4].reshape(-1, 2).T)))
    )
    nearest = geometry.iou(boxes, geometry.quads_to_boxes(corners.reshape(-1, 8))).argmax(axis=1)
    corner_errors = geometry.boxes_to_quads(boxes).reshape(-1, 4, 1, 2) - corners.reshape(-1, 1, 4, 2)[nearest]
    assert np.abs(corner_errors).max(axis=3).min(axis=2).max() < 2
    properties = [features[row]["properties"] for row in nearest]
    np.testing.assert_allclose(
        [[item["length_m"], item["width_m"]] for item in properties], boxes[:, 2:4] / 2, atol=1.6
    )
    assert {(item["scene"], item["class"]) for item in properties} == {("Île.1__a", "ship")}
    if shutil.which("ogrinfo"):
        summary = subprocess.run(
            ["ogrinfo", "-so", "-al", tmp_path / "a.geojson"], capture_output=True, text=True
        ).stdout
        assert f"Feature Count: {len(boxes)}" in summary and "WGS 84" in summary


def test_another_resolution_is_resampled_and_empty_windows_are_skipped(tmp_path):
    pixels = draw_boxes(np.zeros((400, 400, 3), np.uint8), [[40, 30, 30, 10, 0]])
    image = write_raster(tmp_path / "a.tif", pixels, (UTM[0], UTM[1] @ Affine.scale(2)), nodata=0)
    lengths = []

    def record_lengths(windows):
        results = detect_shapes(windows)
        lengths.extend(detections.boxes[:, 2:4].max() for detections in results)
        return results

    detector = Detector(record_lengths, ["ship"], size=256, gap=64, metres_per_pixel=0.5)
    np.testing.assert_allclose(geometry.quads_to_boxes(detector(image).quads)[:, :4], [[40, 30, 30, 10]], atol=2)
    assert lengths == [pytest.approx(60, abs=4)]
    with pytest.raises(InputError, match="16 times apart"):
        Detector(detect_shapes, ["ship"], metres_per_pixel=0.01)(image)


@pytest.fixture
def weights(tmp_path):
    model = create_tiny_model(num_classes=2)
    model.head.odm_classify.output.bias.data.fill_(-2.8)
    Weights(model, ModelMetadata.from_options(["a", "b c"], size=128, gap=32, thresholds=[0.0, 1.0])).save(
        tmp_path / "w.safetensors"
    )
    return tmp_path / "w.safetensors"


def test_predict_continues_after_corrupt_file_and_skips_cached_scenes(weights, tmp_path):
    for name in ("one.v2", "two", "zwölf"):
        write_scene(tmp_path, name, None, (150, 100))
    content = (tmp_path / "images/two.png").read_bytes()
    (tmp_path / "images/two.png").write_bytes(content[:999])
    command = "rotdet", "predict", weights, tmp_path / "images", "--out", tmp_path / "out.json"

    def read_scene_names():
        return {row["scene"] for row in json.loads((tmp_path / "out.json").read_text())["detections"]}

    assert "two.png is damaged" in run_command(*command, expect_failure=True).stderr and read_scene_names() == {
        "one.v2",
        "zwölf",
    }
    (tmp_path / "images/two.png").write_bytes(content)
    assert (
        "2 of the 3 scenes were finished" in run_command(*command, "--draw", tmp_path / "drawn").stderr
        and len(read_scene_names()) == 3
    )
    assert sorted(path.name for path in (tmp_path / "drawn").iterdir()) == ["one.v2.jpg", "two.jpg", "zwölf.jpg"]
    assert "finished" not in run_command(*command, "--score", 0.9).stderr and not read_scene_names()


def test_maps_use_the_stored_thresholds_unless_a_score_is_given(weights, tmp_path):
    image = write_raster(tmp_path / "a.tif", np.random.default_rng(0).integers(0, 256, (99, 99, 3), np.uint8))
    for options, classes in (([], {"a"}), (["--score", 0.01], {"a", "b c"})):
        run_command("rotdet", "predict", weights, image, "--out", tmp_path / "a.geojson", *options)
        assert {
            item["properties"]["class"] for item in json.loads((tmp_path / "a.geojson").read_text())["features"]
        } == classes


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".fgb", ".shp"])
@pytest.mark.parametrize("count", [0, 2])
def test_map_formats_hold_the_length_width_and_azimuth(suffix, count, tmp_path):
    # The raster lies on its zone's central meridian, where grid north is true north.
    boxes = [[60, 60, 80, 20, np.radians(30)], [150, 150, 80, 20, np.radians(-80)]][:count]
    image = write_raster(tmp_path / "a.tif", draw_boxes(np.ones((200, 200, 3), np.uint8), boxes))
    Detector(detect_shapes, ["船"])(image).save(tmp_path / f"out{suffix}")
    frame = geopandas.read_file(tmp_path / f"out{suffix}")
    assert len(frame) == count
    if count:
        assert set(frame) == {"scene", "class", "score", "length_m", "width_m", "azimuth", "geometry"}
        frame = frame.sort_values("azimuth").to_crs(UTM[0])
        np.testing.assert_allclose(frame[["azimuth", "length_m", "width_m"]], [[10, 40, 10], [120, 40, 10]], atol=0.7)
        np.testing.assert_allclose(frame.centroid.x, [500_075, 500_030], atol=0.3)
        assert set(frame["class"]) == {"船"}


def test_unsupported_output_suffix_raises(tmp_path):
    with pytest.raises(InputError, match=r"out\.kml: detections are written to a directory, or as"):
        Detector(detect_shapes, ["ship"])(create_shape_scene()[0]).save(tmp_path / "out.kml")
    assert not list(tmp_path.iterdir())


def write_shapes(path, count):
    pixels = draw_boxes(np.ones((64, 256, 3), np.uint8), [[20 + 40 * index, 30, 20, 8, 0] for index in range(count)])
    return write_raster(path, pixels)


def test_cache_is_invalidated_by_same_size_edit_and_by_sidecar_edit(tmp_path):
    calls, path = [], write_shapes(tmp_path / "a.tif", 1)
    detector = Detector(lambda windows: calls.append(1) or detect_shapes(windows), ["ship"])

    def count_detections():
        cache = PredictionCache(tmp_path / "cache", detector.metadata, [])
        return len(detect_files(detector, {"a": path}, cache).detections["a"]), len(calls)

    assert count_detections() == count_detections() == (1, 1)
    before = path.stat()
    write_shapes(path, 3)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size and count_detections() == (3, 2)
    (tmp_path / "a.tif.aux.xml").write_text("<PAMDataset/>")
    assert count_detections() == (3, 3)


def test_scene_replaced_during_prediction_is_not_cached(tmp_path):
    path, replacements = write_shapes(tmp_path / "a.tif", 5), [2]

    def replace_scene(windows):
        while replacements:
            write_shapes(path, replacements.pop())
        return detect_shapes(windows)

    detector = Detector(replace_scene, ["ship"])
    cache = PredictionCache(tmp_path / "cache", detector.metadata, [])
    with pytest.raises(InputError, match="changed while it was read"):
        detect_files(detector, {"a": path}, cache).require_complete()
    assert len(detect_files(detector, {"a": path}, cache).detections["a"]) == 2


def test_non_square_pixels_give_rectangles_in_map_coordinates(tmp_path):
    """Square degrees at 60 degrees north, where a pixel is half as wide as it is high."""
    ground = draw_boxes(np.ones((400, 400, 3), np.uint8), [[200, 200, 160, 40, np.radians(30)]])
    georeference = "EPSG:4326", Affine(4.488e-6, 0, 3, 0, -4.488e-6, 60)
    image = write_raster(tmp_path / "a.tif", ground.repeat(2, axis=1), georeference)
    detector = Detector(detect_shapes, ["ship"], size=384, gap=256)
    cache = PredictionCache(tmp_path / "cache", detector.metadata, [])
    for _ in range(2):
        detections = detector.shown(detect_files(detector, {"a": image}, cache).detections["a"])
        (row,) = detections.to_geopandas().to_crs(UTM[0]).itertuples()
        np.testing.assert_allclose([row.azimuth, row.length_m, row.width_m], [120, 80, 20], atol=1)
        assert row.geometry.area / shapely.oriented_envelope(row.geometry).area > 0.995
        np.testing.assert_allclose(detections.boxes[0, :2], [400, 200], atol=1)
