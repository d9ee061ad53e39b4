"""Training and prediction see the same pixels, and stored tiles stay compatible with the first release."""

import zipfile

import cv2
import numpy as np
import pytest
from helpers import GOLDEN, write_scene
from rasterio import warp
from rasterio.transform import Affine
from shape_scenes import draw_boxes, write_raster

from rotdet import geometry
from rotdet.config.data import TileSettings, WindowSettings
from rotdet.config.imagery import Imagery
from rotdet.data.merge import merge_tiles
from rotdet.data.raster.reader import Raster
from rotdet.data.reader import DatasetReader
from rotdet.data.tiles.store import TileStore
from rotdet.data.tiles.windows import compute_windows, resize_window
from rotdet.data.tiles.writer import write_tiles
from rotdet.structures.dataset import Dataset
from rotdet.structures.detections import ClassDetections

SHIP = "10 10 50 10 50 30 10 30 ship 0\n"


def prepare_tiles(directory, **options):
    write_tiles(DatasetReader().read(directory), directory, directory / ".tiles", TileSettings(**options))
    return TileStore(directory / ".tiles")


@pytest.mark.parametrize("scale", [0.11, 0.25, 0.3, 0.5, 0.7, 1, 1.5])
def test_tiles_equal_resized_prediction_windows_with_and_without_flips(scale, tmp_path):
    pixels = write_scene(tmp_path, "a", SHIP, (701, 333))
    store = prepare_tiles(tmp_path, size=64, gap=9, scales=(scale,), background=1.0)
    windows, flip = compute_windows(701, 333, store.settings), np.array([[-1, 0, 64], [0, 1, 0], [0, 0, 1.0]])
    assert np.array_equal(store.tiles[:, 1:], windows)
    for index in (0, len(store) // 2, len(store) - 1):
        left, top, width, height = windows[index]
        expected = resize_window(pixels[top : top + height, left : left + width], (width, height), 64)
        assert np.array_equal(store.read_tile(index).pixels[: len(expected)], expected)
        flipped = store.read_tile(index, flip).pixels[: len(expected), ::-1]
        np.testing.assert_allclose(flipped[1:-1, 1:-1], expected[1:-1, 1:-1], atol=1)


@pytest.mark.parametrize("window_size", [(256, 256), (300, 300), (200, 700)])
def test_downscaling_does_not_alias(window_size):
    stripes = np.zeros((*window_size[::-1], 3), np.uint8)
    stripes[::4] = 200
    assert abs(resize_window(stripes, window_size, 64).astype(int) - 50).max() <= 12


@pytest.mark.parametrize("window_size", [(1024, 1024), (128, 128), (100, 40), (64, 64)])
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (37, 2), (33, 40)])
def test_resized_size_is_proportional_and_never_zero(window_size, shape):
    resized = resize_window(np.full((*shape, 3), 9, np.uint8), window_size, 64)
    assert resized.shape[:2] == tuple(max(1, round(n * 64 / m)) for n, m in zip(shape, window_size[::-1], strict=True))
    assert (resized == 9).all()


def test_windows_have_one_size_and_gap_per_axis():
    windows = compute_windows(300, 80, WindowSettings(size=100, gap=20), (0.5, 2.0))
    assert windows.tolist() == [[left, top, 200, 50] for top in (0, 30) for left in (0, 100)]


def test_ground_rectangle_in_degree_raster_is_a_rectangle_in_the_tile(tmp_path):
    transform, box = Affine(5e-6, 0, 3, 0, -5e-6, 60), [0, 0, 40, 10, 0.7]  # pixels are half as wide as high
    local_crs = "+proj=aeqd +lon_0=3.0005 +lat_0=59.9995"
    degrees = warp.transform(local_crs, "EPSG:4326", *geometry.boxes_to_quads(box).reshape(4, 2).T)
    corners = np.transpose(~transform @ tuple(np.array(degrees)))
    pixels = cv2.fillConvexPoly(np.zeros((200, 200, 3), np.uint8), np.int32(corners * 16 - 8), (255,) * 3, shift=4)
    write_raster(tmp_path / "a.tif", pixels, ("EPSG:4326", transform))
    (tmp_path / "a.txt").write_text(f"{' '.join(map(str, corners.ravel()))} ship 0")
    store = prepare_tiles(tmp_path, size=320)
    with Raster(tmp_path / "a.tif") as raster:
        assert store.scenes[0].pixel_aspect == raster.pixel_aspect == pytest.approx(0.5, abs=0.002)
        expected = [40 / raster.metres_per_pixel, 10 / raster.metres_per_pixel, -0.7]
    for tile in (store.read_tile(0), store.read_tile(0, np.eye(3))):
        boxes = geometry.quads_to_boxes(tile.quads)
        np.testing.assert_allclose(boxes[0, 2:], expected, rtol=0.01)
        actual, painted = tile.pixels[..., 0] > 200, draw_boxes(np.zeros((320, 320), np.uint8), boxes) > 0
        assert (actual & painted).sum() / (actual | painted).sum() > 0.9
    merged = merge_tiles(ClassDetections([store.get_name(0)], np.ones(1), tile.quads), 0.1)
    np.testing.assert_allclose(merged.quads[0], corners.ravel(), atol=0.01)
    assert Imagery(metres_per_pixel=0).get_axis_zoom("a", 0.4, 0.5) == (1, 1)


def test_indexed_objects_of_a_large_scene_equal_a_full_scan(tmp_path):
    rng = np.random.default_rng(0)
    quads = geometry.boxes_to_quads(rng.uniform([0, 0, 5, 5, -2], [500, 500, 90, 20, 2], (900, 5)))
    write_scene(tmp_path, "a", "".join(f"{' '.join(map(str, quad))} ship 0\n" for quad in quads), (500, 500))
    store = prepare_tiles(tmp_path, size=128, gap=0)
    rotation = np.vstack([cv2.getRotationMatrix2D((64, 64), 30, 0.8), [0, 0, 1]])
    for index, (_, left, top, _, _) in enumerate(store.tiles):
        expected = ((quads.reshape(-1, 2) - [left, top]) @ rotation[:2, :2].T + rotation[:2, 2]).reshape(-1, 8)
        expected = expected[geometry.visible_fraction(expected, (0, 0, 128, 128)) > 0]
        np.testing.assert_allclose(store.get_objects(index, rotation)[0], expected, atol=1e-9)


def test_released_workspace_opens_and_is_rewritten_byte_for_byte(tmp_path):
    with zipfile.ZipFile(GOLDEN / "workspace_b581ec9.zip") as archive:
        archive.extractall(tmp_path)
    data, store = tmp_path / "data", TileStore(tmp_path / "data/tiles")
    _, left, top, width, height = store.tiles[-1]
    expected = Raster(data / "raw" / store.scenes[0].image).read()[top : top + height, left : left + width]
    assert np.array_equal(store.read_tile(len(store) - 1).pixels, expected)
    dataset = DatasetReader(Dataset.load(data / "labels.npz").classes).read(data / "raw")
    dataset.save(tmp_path / "labels.npz")
    assert (tmp_path / "labels.npz").read_bytes() == (data / "labels.npz").read_bytes()
    dataset.scenes = dataset.select_splits(["train"])
    write_tiles(dataset, data / "raw", tmp_path / "tiles", store.settings)
    for path in (data / "tiles").iterdir():
        assert (tmp_path / "tiles" / path.name).read_bytes() == path.read_bytes()


def test_loose_tiles_keep_their_splits_and_replace_previous_tiles(tmp_path):
    source, destination = tmp_path / "source", tmp_path / "loose"
    write_scene(source / "train", "a", SHIP, (64, 64))
    prepare_tiles(source, size=64, gap=0).write_loose(destination)
    write_scene(source / "val", "a", SHIP, (64, 64), seed=1)
    prepare_tiles(source, size=64, gap=0).write_loose(destination)
    assert [(scene.split, scene.image) for scene in DatasetReader().read(destination).scenes] == [
        (split, f"{split}/images/a__1__0___0.png") for split in ("train", "val")
    ]
    assert sorted(path.name for path in destination.iterdir()) == ["train", "val"]
