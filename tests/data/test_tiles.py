import numpy as np
import pytest
from helpers import write_scene
from hypothesis import given, settings
from hypothesis import strategies as st

from rotdet import geometry
from rotdet.config.data import TileSettings
from rotdet.data.raster.images import FILL
from rotdet.data.raster.reader import Raster
from rotdet.data.reader import DatasetReader
from rotdet.data.tiles import writer as tiling
from rotdet.data.tiles.store import TileStore
from rotdet.data.tiles.windows import compute_window_origins
from rotdet.utils.errors import InputError

SHIP = "10 10 50 10 50 30 10 30 ship 0\n"


def prepare_tiles(directory, **options):
    dataset = DatasetReader().read(directory)
    tiling.write_tiles(dataset, directory, directory / "tiles", TileSettings(**options))
    return TileStore(directory / "tiles")


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 30000), st.integers(32, 2048), st.floats(0, 0.9))
def test_window_origins_match_devkit_formula(length, size, fraction):
    step = size - int(size * fraction)
    count = 1 if length <= size else -(-(length - size) // step) + 1
    assert compute_window_origins(length, size, size - step) == [
        min(index * step, max(length - size, 0)) for index in range(count)
    ]


def test_tiles_equal_scene_pixels_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "_SHARD_PIXELS", 180_000)
    scenes = [
        write_scene(tmp_path, f"s{n}", SHIP, size, n)
        for n, size in enumerate([(500, 333), (129, 257), (60, 300), (256, 256)])
    ]
    store = prepare_tiles(tmp_path, size=200, gap=30, background=1.0)
    assert len(store) == 6 + 2 + 2 + 4 and len(list((tmp_path / "tiles").glob("*.bin"))) == 2
    for index, (scene, left, top, *_) in enumerate(store.tiles):
        expected, part = np.full((200, 200, 3), FILL, np.uint8), scenes[scene][top : top + 200, left : left + 200]
        expected[: part.shape[0], : part.shape[1]] = part
        assert np.array_equal(store.read_tile(index).pixels, expected)


def test_truncated_object_is_not_clipped_and_loose_tiles_round_trip(tmp_path):
    write_scene(tmp_path, "a", "950 500 1040 500 1040 530 950 530 ship 0\n", (1848, 1024))
    store = prepare_tiles(tmp_path)
    assert store.tiles[:, 1:3].tolist() == [[0, 0], [824, 0]]
    assert [store.read_tile(index).visible[0] for index in (0, 1)] == pytest.approx([0.822222, 1], abs=1e-6)
    np.testing.assert_allclose(geometry.quads_to_boxes(store.read_tile(1).quads), [[171, 515, 90, 30, 0]], atol=1e-9)
    store.write_loose(tmp_path / "loose")
    scenes = DatasetReader().read(tmp_path / "loose").scenes
    assert [(scene.name, scene.difficult.tolist()) for scene in scenes] == [
        ("a__1__0___0", [2]),
        ("a__1__824___0", [0]),
    ]
    assert np.array_equal(Raster(tmp_path / "loose" / scenes[1].image).read(), store.read_tile(1).pixels)
    assert len(prepare_tiles(tmp_path, min_visible=0.9)) == 1


def test_background_setting_keeps_empty_tiles(tmp_path):
    for name, labels in {"empty": "", "header": "imagesource:GoogleEarth\ngsd:0.5\n", "one": SHIP}.items():
        write_scene(tmp_path, name, labels)
    assert len(prepare_tiles(tmp_path, size=256)) == 1
    store = prepare_tiles(tmp_path, size=256, background=1.0)
    assert [store.read_tile(index).quads.shape for index in range(len(store))] == [(0, 8), (0, 8), (1, 8)]


def test_digest_depends_on_pixels_labels_and_settings_but_not_directory(tmp_path):
    def compute_digest(directory, labels=SHIP, seed=0, gap=50):
        write_scene(tmp_path / directory, "a", labels, seed=seed)
        return prepare_tiles(tmp_path / directory, size=128, gap=gap).digest

    assert compute_digest("one") == compute_digest("two")
    assert (
        len(
            {
                compute_digest("one"),
                compute_digest("one", seed=1),
                compute_digest("one", SHIP.replace("50", "51")),
                compute_digest("one", gap=40),
            }
        )
        == 4
    )
    (shard,) = (tmp_path / "one/tiles").glob("*.bin")
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        TileStore(tmp_path / "one/tiles")


def test_failed_write_preserves_previous_tiles(tmp_path):
    write_scene(tmp_path, "a", SHIP)
    before = prepare_tiles(tmp_path).digest
    image = tmp_path / "images/a.png"
    image.write_bytes(image.read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        prepare_tiles(tmp_path)
    assert TileStore(tmp_path / "tiles").digest == before and len(list((tmp_path / "tiles").iterdir())) == 2
