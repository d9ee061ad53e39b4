"""Validation scenes share no content with training scenes, and keep their split when scenes are added."""

import shutil

import cv2
import numpy as np
import pytest
from label_samples import DOTA_ROW
from rasterio import warp
from rasterio.transform import Affine
from shape_scenes import UTM, write_raster

from rotdet.data.raster.images import write_image
from rotdet.data.reader import DatasetReader
from rotdet.data.splits import has_training_overlap, hold_out_validation
from rotdet.structures.dataset import Dataset, Scene
from rotdet.utils.errors import InputError


def split_names(names, fraction=0.2):
    dataset = Dataset([], [Scene(name, width=512, height=512) for name in names])
    hold_out_validation(dataset, fraction)
    return {scene.name: scene.split for scene in dataset.scenes}


def create_pixels(seed):
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8), (64, 64))


def read_with_labels(directory):
    for path in list(directory.glob("[!.]*")):
        path.with_suffix(".txt").write_text(DOTA_ROW)
    return DatasetReader().read(directory)


def assert_no_leak(dataset, directory):
    """Scenes whose names start with the same number must be in one split."""
    hold_out_validation(dataset, 0.4)
    train, val = dataset.select_splits(["train"]), dataset.select_splits(["val"])
    assert train and val and not {scene.name[:2] for scene in train} & {scene.name[:2] for scene in val}
    assert not has_training_overlap(val, train, directory)
    assert has_training_overlap(val[:1], [*train, *val[1:]], directory)


@pytest.mark.parametrize(
    "pattern",
    [
        "{scene}__1__{offset}___0",
        "{scene}__1024__0___{offset}",
        "{scene}_x{offset}_y0",
        "{scene}_row0_col{offset}",
        "{scene}_0_{offset}",
        "{scene}_tile_{offset}",
        "{scene}_{offset}_0_{end}_512",
        "{scene}_jpg.rf.a{offset}f",
    ],
)
def test_tiles_of_one_scene_are_in_one_split(pattern):
    names = [
        pattern.format(scene=f"P{index:02d}", offset=offset, end=offset + 512)
        for index in range(30)
        for offset in range(0, 2000, 400)
    ]
    splits = {(name[:3], split) for name, split in split_names(names).items()}
    assert len(splits) == 30 and {split for _, split in splits} == {"train", "val"}


def test_timestamps_and_equal_stems_are_not_tiles(tmp_path):
    scenes = [Scene(f"IMG_20240101_{time}") for time in (120000, 120500)]
    assert not has_training_overlap(scenes[:1], scenes[1:], tmp_path)
    assert not has_training_overlap([Scene("1")], [Scene("1")], tmp_path)
    assert has_training_overlap([Scene("P1")], [Scene("P1__1__0___0")], tmp_path)


@pytest.mark.parametrize("pattern", ["P{:04d}", "{}", "DJI_{:04d}__1__0___0"])
def test_adding_scenes_moves_no_scene_and_the_fraction_is_approximate(pattern):
    names = [pattern.format(index) for index in range(1000)]
    final = split_names(names)
    assert list(final.values()).count("val") == pytest.approx(200, abs=30)
    for count in (30, 31, 100, 500):
        assert split_names(names[:count]).items() <= final.items()


@pytest.mark.parametrize("fraction", [0.01, 0.2, 0.99])
def test_small_sets_get_both_splits(fraction):
    for start in range(30):
        for count in (2, 3, 5):
            names = [f"s{index}" for index in range(start, start + count)]
            assert set(split_names(names, fraction).values()) == {"train", "val"}
    with pytest.raises(InputError, match="one scene cannot be split"):
        split_names(["a"], fraction)


def test_group_with_most_scenes_is_trained_on():
    for index in range(20):
        assert split_names([f"a{index}__1__0___0", f"a{index}__1__9___0", "b"])["b"] == "val"


def test_single_group_is_split_and_reported_as_overlap(tmp_path, capsys):
    dataset = Dataset([], [Scene(f"a__1__{left}___0") for left in range(10)])
    hold_out_validation(dataset, 0.3)
    train, val = dataset.select_splits(["train"]), dataset.select_splits(["val"])
    assert len(train) + len(val) == 10 and has_training_overlap(val, train, tmp_path)
    assert "validation score will be too high" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["png", "bmp", "jpg"])
def test_copies_in_any_encoding_are_in_one_split(suffix, tmp_path):
    for index in range(8):
        write_image(tmp_path / f"{index:02d}.png", create_pixels(index))
        write_image(tmp_path / f"{index:02d} copy.{suffix}", create_pixels(index))
    assert_no_leak(read_with_labels(tmp_path), tmp_path)


def test_adding_a_copy_with_other_labels_joins_its_original(tmp_path):
    for index in range(10):
        write_image(tmp_path / f"{index:02d}.png", create_pixels(index))
    hold_out_validation(before := read_with_labels(tmp_path), 0.4)
    for index in range(10):
        shutil.copy(tmp_path / f"{index:02d}.png", tmp_path / f"{index:02d} (1).png")
        (tmp_path / f"{index:02d} (1).txt").write_text("")
    assert_no_leak(after := DatasetReader().read(tmp_path), tmp_path)
    assert {(scene.name[:2], scene.split) for scene in after.scenes} == {(s.name, s.split) for s in before.scenes}


def test_overlapping_rasters_in_any_crs_are_in_one_split_and_adjacent_ones_are_not(tmp_path):
    for index in range(8):
        transform = UTM[1] @ Affine.translation(64 * index, 0)
        write_raster(tmp_path / f"{index:02d}a.tif", create_pixels(index), (UTM[0], transform))
        (x,), (y,) = warp.transform(UTM[0], "EPSG:4326", *([value] for value in transform @ (16, 50)))
        degrees = "EPSG:4326", Affine(3e-6, 0, x, 0, -3e-6, y)
        write_raster(tmp_path / f"{index:02d}b.tif", create_pixels(index + 100), degrees)
    assert_no_leak(read_with_labels(tmp_path), tmp_path)


def test_scoring_the_training_scenes_is_an_overlap(tmp_path):
    write_image(tmp_path / "a.png", create_pixels(0))
    hold_out_validation(dataset := read_with_labels(tmp_path), 0)
    assert has_training_overlap(dataset.select_splits(["val"]), dataset.select_splits(["train"]), tmp_path)
