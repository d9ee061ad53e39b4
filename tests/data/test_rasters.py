import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
from helpers import REAL_DATA, needs_real_data, write_scene
from PIL import Image, ImageOps
from rasterio.transform import Affine
from shape_scenes import DEGREES, UTM, write_raster

from rotdet import geometry
from rotdet.config.data import TileSettings
from rotdet.config.imagery import Imagery
from rotdet.data.raster import reader as rasters
from rotdet.data.raster.calibration import calibrate_imagery
from rotdet.data.raster.reader import Raster
from rotdet.data.reader import DatasetReader
from rotdet.data.statistics import DatasetStats
from rotdet.data.tiles import writer as tiling
from rotdet.data.tiles.store import TileStore
from rotdet.structures.dataset import Scene
from rotdet.utils.errors import InputError

SHIP = "10 10 50 10 50 30 10 30 ship 0\n"


def read_image(path, imagery=None):
    with Raster(path, imagery) as raster:
        return raster.read()


def prepare_tiles(directory, imagery=None, **options):
    dataset = DatasetReader().read(directory)
    dataset.imagery = calibrate_imagery(imagery or Imagery(), dataset.scenes, directory)
    tiling.write_tiles(dataset, directory, directory / ".tiles", TileSettings(**options))
    return TileStore(directory / ".tiles")


@pytest.mark.parametrize("suffix", ["png", "TIF"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "LA", "1"])
def test_all_color_modes_match_pillow(mode, suffix, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)).convert(mode)
    image.save(tmp_path / f"снимок 1.5__a.{suffix}")
    assert np.array_equal(read_image(tmp_path / f"снимок 1.5__a.{suffix}"), image.convert("RGB"))


def test_nodata_is_black_and_bands_are_selectable(tmp_path):
    Image.fromarray(np.uint8([[[9, 9, 9, 0], [7, 8, 9, 255]]])).save(tmp_path / "alpha.png")
    write_raster(tmp_path / "nodata.tif", np.uint8([[[255, 255, 255], [7, 8, 9]]]), nodata=255)
    write_raster(tmp_path / "nan.tif", np.float32([[[np.nan] * 5, [0, 9, 0, 8, 7]]]))
    choice = Imagery(bands=(5, 4, 2), ranges=((0, 255),))
    for name, imagery in (("alpha.png", None), ("nodata.tif", None), ("nan.tif", choice)):
        assert read_image(tmp_path / name, imagery).tolist() == [[[0, 0, 0], [7, 8, 9]]]
    with pytest.raises(InputError, match=r"has 3 bands, and bands \[5, 4, 2\]"):
        read_image(tmp_path / "nodata.tif", choice)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_12_bit_scenes_use_one_calibrated_range(suffix, tmp_path):
    for name, bright in (("a", 3000), ("b", 1650)):
        values = np.full((256, 256), 300, np.uint16)
        values[10:30, 10:50] = bright
        Image.fromarray(values).save(tmp_path / f"{name}.{suffix}")
        (tmp_path / f"{name}.txt").write_text(SHIP)
    store = prepare_tiles(tmp_path, size=256)
    assert [np.unique(store.read_tile(index).pixels).tolist() for index in (0, 1)] == [[0, 255], [0, 128]]
    assert np.array_equal(read_image(tmp_path / f"b.{suffix}", store.imagery), store.read_tile(1).pixels)
    with pytest.raises(InputError, match=r"uint16.*--range"):
        read_image(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(
    ("georeference", "metres"),
    [
        (UTM, 0.5),
        (DEGREES, 0.5014),
        (("EPSG:3857", Affine(1, 0, 0, 0, -1, 8_399_738)), 0.5),
        (("EPSG:2263", Affine(1, 0, 1e6, 0, -1, 2e5)), 0.3048),
    ],
)
def test_resolution_is_in_metres_on_the_ground(georeference, metres, tmp_path):
    with Raster(write_raster(tmp_path / "a.tif", np.ones((9, 9, 1), np.uint8), georeference)) as raster:
        assert raster.metres_per_pixel == pytest.approx(metres, rel=4e-3)


def test_training_scenes_are_resampled_to_one_resolution(tmp_path):
    for name, scale in (("a", 1), ("b", 1), ("coarse", 2)):
        write_raster(tmp_path / f"{name}.tif", np.ones((64, 64, 3), np.uint8), (UTM[0], UTM[1] @ Affine.scale(scale)))
        (tmp_path / f"{name}.txt").write_text(SHIP)
    store = prepare_tiles(tmp_path, size=128, gap=0)
    assert [geometry.quads_to_boxes(store.read_tile(index).quads)[0, 2] for index in range(3)] == pytest.approx(
        [40, 40, 80], abs=1.5
    )


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_reading_in_strips_gives_identical_tiles(suffix, tmp_path, monkeypatch):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1300, 300, 3), np.uint8)).save(tmp_path / f"a.{suffix}")
    (tmp_path / "a.txt").write_text(SHIP)
    expected = prepare_tiles(tmp_path).digest
    monkeypatch.setattr(rasters, "_WHOLE_BYTES", 1 << 20)
    assert not Raster(tmp_path / f"a.{suffix}").fits_in_memory and prepare_tiles(tmp_path).digest == expected


def test_truncated_mislabelled_and_oversized_files_raise(tmp_path):
    pixels = write_scene(tmp_path, "intact", None)
    for suffix in ("png", "jpg", "tif"):
        Image.fromarray(pixels).save(path := tmp_path / f"truncated.{suffix}")
        path.write_bytes(path.read_bytes()[:9000])
        with pytest.raises(InputError, match=rf"truncated\.{suffix} is damaged"):
            read_image(path)
    (tmp_path / "vrt.tif").write_text('<VRTDataset rasterXSize="1" rasterYSize="1"><VRTRasterBand/></VRTDataset>')
    with pytest.raises(InputError, match="is not an image"):
        read_image(tmp_path / "vrt.tif")
    rasterio.open(tmp_path / "vast.tif", "w", None, 300_000, 1000, 1, *UTM, "uint8", tiled=True, sparse_ok=True).close()
    with pytest.raises(InputError, match="is 300,000 x 1,000; the limits are"):
        read_image(tmp_path / "vast.tif")


def test_stats_suggest_gap_and_anchor_scale(tmp_path):
    write_scene(tmp_path, "a", "gsd:0.3\n0 0 150 0 150 20 0 20 ship 0\n" + "0 0 8 0 8 8 0 8 car 0\n" * 9)
    stats = DatasetStats(DatasetReader().read(tmp_path))
    axis_aligned, long, small = stats.advice(TileSettings(size=256, gap=64), 8, 4)
    assert "axis-aligned" in axis_aligned and "tile.gap: 160 and tile.size: 320" in long and "anchor_scale: 2" in small
    assert len(stats.advice(TileSettings(size=320, gap=160), 8, 2)) == 1 and "0.3, 0.3, 0.3" in stats.imagery()[1]


@needs_real_data
def test_real_rasters_match_expected_values():
    for name, expected_values in json.loads((REAL_DATA / "formats/expected.json").read_text())["rasters"].items():
        scene = Scene("", image=name, deep=expected_values["dtype"] != "uint8")
        with Raster(
            REAL_DATA / "formats" / name, calibrate_imagery(Imagery(), [scene], REAL_DATA / "formats")
        ) as raster:
            pixels, georeference = raster.read(), raster.georeference
            assert (pixels.shape, raster.is_deep) == (
                (expected_values["height"], expected_values["width"], 3),
                scene.deep,
            ), name
            assert (georeference and georeference.crs.to_epsg()) == expected_values["epsg"], name
            assert not georeference or np.allclose(
                georeference.matrix[:2, [2, 0, 1]].ravel(), expected_values["geotransform_gdal"]
            ), name
            assert np.ptp(pixels) > 100 if expected_values["max"] else not pixels.any(), name
            assert (pixels == 0).all(axis=2).sum() >= expected_values["nan_values"] / expected_values["bands"], name


def create_noise(shape, low=1, high=256, dtype=np.uint8):
    return np.random.default_rng(0).uniform(low, high, shape).astype(dtype)


@pytest.fixture(params=["in memory", "windowed"])
def raster_size(request, monkeypatch):
    if request.param == "windowed":
        monkeypatch.setattr(rasters, "_WHOLE_BYTES", 1000)


@pytest.mark.parametrize("dark_rows", [20, 300])
def test_near_infrared_band_tagged_as_alpha_does_not_mask_pixels(dark_rows, raster_size, tmp_path):
    pixels = create_noise((300, 300, 4))
    pixels[:dark_rows, :, 3] = 0  # water absorbs near-infrared
    with Raster(write_raster(tmp_path / "a.tif", pixels)) as raster:
        assert raster.file.colorinterp[3].name == "alpha"
        assert np.array_equal(raster.read((0, 0, 10, 10)), pixels[:10, :10, :3])
        assert np.array_equal(raster.read(), pixels[..., :3])


def test_alpha_band_with_feathered_edge_masks_pixels(raster_size, tmp_path):
    pixels = create_noise((300, 300, 4))
    pixels[..., 3] = np.clip((np.arange(300) - 200) * 30, 0, 255)
    with Raster(write_raster(tmp_path / "a.tif", pixels)) as raster:
        assert not raster.read((0, 0, 10, 10)).any()
        assert np.array_equal(raster.read(), pixels[..., :3] * (pixels[..., 3:] > 0))


@pytest.mark.parametrize(
    ("high", "dtype", "model_high"),
    [(1, np.float32, 10000), (1, np.float32, 255), (10000, np.uint16, 1), (255, np.float32, 1), (4000, np.int16, 0.3)],
)
def test_samples_in_other_units_than_the_range_raise(high, dtype, model_high, raster_size, tmp_path):
    path = write_raster(tmp_path / "a.tif", create_noise((300, 300, 3), 0, high, dtype))
    with pytest.raises(InputError, match=rf"a\.tif has \w+ samples from .* range is 0 to {model_high:.6g}; .*--range"):
        read_image(path, Imagery(ranges=((0, model_high),)))
    assert np.ptp(read_image(path, Imagery(ranges=((0, high),)))) > 250


@pytest.mark.parametrize(
    ("low", "high", "dtype", "model_range"),
    [
        (20, 60, np.uint16, (200, 10000)),  # night
        (9000, 12000, np.uint16, (200, 2500)),  # cloud
        (0.001, 0.01, np.float32, (0, 5)),  # calm sea in radar
        (-30, -5, np.float32, (-25, 3)),  # decibels
        (0, 0, np.float32, (0, 10000)),
        (0, 255, np.uint8, (0, 10000)),  # already scaled for display
    ],
)
def test_dark_and_bright_scenes_in_the_range_units_are_read(low, high, dtype, model_range, tmp_path):
    values = create_noise((64, 64, 3), low, high, dtype)
    expected = values if dtype == np.uint8 else np.interp(values, model_range, (0, 255))
    actual = read_image(write_raster(tmp_path / "a.tif", values), Imagery(ranges=(model_range,)))
    np.testing.assert_allclose(actual, expected, atol=0.51)


def test_dark_window_or_undeclared_nodata_is_not_a_unit_mismatch(raster_size, tmp_path):
    values = create_noise((300, 300, 1), 0, 1, np.float32)
    values[280:] *= 10000
    with Raster(write_raster(tmp_path / "a.tif", values), Imagery(ranges=((0, 10000),))) as raster:
        assert not raster.read((0, 0, 100, 100)).any()
    values[:280], values[280:] = -9999, values[280:] / 10000
    assert read_image(write_raster(tmp_path / "b.tif", values), Imagery(ranges=((0, 1),))).max() == 255


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow_in_any_window(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(create_noise((40, 56))).save(tmp_path / "a.jpg", exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")).convert("RGB"))
    with Raster(tmp_path / "a.jpg") as raster:
        np.testing.assert_allclose(raster.read(), expected, atol=1)
        np.testing.assert_allclose(raster.read((3, 5, 20, 11)), expected[5:16, 3:23], atol=1)
        assert raster.read(None, (7, 9)).shape == (7, 9, 3)


def test_threads_can_share_one_raster(tmp_path):
    pixels = create_noise((1536, 1536, 3))
    path = write_raster(tmp_path / "a.tif", pixels, tiled=True, compress="deflate", zlevel=1)
    origins = [(left, top) for left in range(0, 1536, 192) for top in range(0, 1536, 192)]
    with Raster(path) as raster, ThreadPoolExecutor(8) as pool:
        crops = list(pool.map(lambda origin: raster.read((*origin, 192, 192)), origins))
    for (left, top), crop in zip(origins, crops, strict=True):
        assert np.array_equal(crop, pixels[top : top + 192, left : left + 192])


def test_window_outside_the_image_raises(tmp_path):
    path = write_raster(tmp_path / "a.tif", create_noise((9, 9, 3)))
    with Raster(path) as raster, pytest.raises(ValueError, match="is not inside"):
        raster.read((5, 0, 9, 9))


def test_latin1_file_name_is_read_with_its_sidecar(tmp_path):
    pixels = create_noise((9, 9, 3))
    write_raster(tmp_path / "a.png", pixels)
    directory = tmp_path / os.fsdecode(b"K\xf6ln")
    directory.mkdir()
    for suffix in (".png", ".png.aux.xml"):
        (tmp_path / f"a{suffix}").rename(directory / (os.fsdecode(b"Malm\xf6") + suffix))
    with Raster(next(directory.glob("*.png"))) as raster:
        assert np.array_equal(raster.read(), pixels) and raster.metres_per_pixel == pytest.approx(0.5, rel=0.01)
