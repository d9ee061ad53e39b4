import cv2
import numpy as np
import pytest
from helpers import write_scene

from rotdet.config.data import TileSettings
from rotdet.config.training import AugmentSettings, TrainSettings
from rotdet.data.raster.images import write_image
from rotdet.data.reader import DatasetReader
from rotdet.data.tiles.store import TileStore
from rotdet.data.tiles.writer import write_tiles
from rotdet.training.augment import PhotometricAugmentation
from rotdet.training.batches import MicroBatches
from rotdet.training.dataset import TileSamples
from rotdet.utils.errors import InputError


def create_samples(directory, tile, **augment):
    """Return the samples of one black scene with a red 40 x 16 object."""
    write_scene(
        directory, "a", "80 100 120 100 120 116 80 116 ship 0\n130 10 290 10 290 30 130 30 plane 0\n", (256, 256)
    )
    pixels = np.zeros((256, 256, 3), np.uint8)
    pixels[100:116, 80:120, 0] = 255
    write_image(directory / "images/a.png", pixels)
    dataset = DatasetReader().read(directory)
    write_tiles(dataset, directory, directory / "tiles", TileSettings(**{"size": 192, "gap": 128} | tile))
    return TileSamples(TileStore(directory / "tiles"), AugmentSettings(**augment))


@pytest.mark.parametrize("scale", [0.5, 1.0, 1.5])
def test_augmented_boxes_match_augmented_pixels(scale, tmp_path):
    dataset = create_samples(
        tmp_path, {"scales": (scale,), "size": int(256 * scale), "gap": 0}, rotation=0.8, zoom=1.2, shift=0.1
    )
    for seed in range(20):
        sample = dataset.load_sample(0, [seed])
        x, y, w, h, angle = sample.boxes[sample.labels == 1][0].tolist()
        red = sample.pixels.numpy().astype(np.float32)
        moments = cv2.moments(np.where(red[..., 1] > 0, 0, red[..., 0]) / 255)
        assert [moments["m10"] / moments["m00"] + 0.5, moments["m01"] / moments["m00"] + 0.5] == pytest.approx(
            [x, y], abs=0.15 / min(scale, 1)
        )
        assert moments["m00"] == pytest.approx(w * h, rel=0.05 / min(scale, 1))
        assert np.sin(angle - np.arctan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2) == pytest.approx(
            0, abs=0.02
        )


@pytest.mark.parametrize(("truncated", "labels"), [("background", [1]), ("ignore", [-1, 1])])
def test_truncated_object_is_background_or_ignored(truncated, labels, tmp_path):
    assert create_samples(tmp_path, {"truncated": truncated}).load_sample(0, [0]).labels.tolist() == labels


def test_upright_classes_limit_rotation_to_multiples_of_90_degrees(tmp_path):
    dataset = create_samples(tmp_path, {}, rotation=1.0, upright_classes=("ship",))
    angles = np.array([dataset.load_sample(0, [seed]).boxes[-1, 4] for seed in range(20)])
    assert np.abs(np.sin(2 * angles)).max() < 1e-5 and np.ptp(np.abs(angles)) > 1


def test_augmentation_varies_by_sample_and_epoch_and_is_deterministic(tmp_path):
    dataset = create_samples(tmp_path, {}, photometric={"RandomBrightnessContrast": {"p": 1.0}})
    batches = MicroBatches(dataset, TrainSettings(batch_size=2, micro_batch=1))
    assert all(sorted(batches.get_indices(step) + batches.get_indices(step + 1)) == [0, 1, 2, 3] for step in (0, 2, 4))
    samples = [batches[step, index] for step in range(20) for index in range(2)]
    assert len({sample.pixels.numpy().tobytes() for sample in samples}) > 35
    assert np.array_equal(batches[3, 1].pixels, samples[7].pixels)
    assert len({tuple(dataset.load_sample(0, [seed]).boxes[-1, :2].tolist()) for seed in range(30)}) == 4, (
        "all four flips occur"
    )


def test_photometric_transforms_are_sampled_independently():
    transform = PhotometricAugmentation({"InvertImg": {"p": 0.5}, "ToGray": {"p": 0.5}})
    pixels = np.full((2, 2, 3), (200, 10, 50), np.uint8)
    assert len({transform(pixels, np.random.default_rng(seed)).tobytes() for seed in range(40)}) == 4


@pytest.mark.parametrize(
    ("transforms", "message"), [({"Rotate": {}}, "pixel values alone"), ({"Blur": {"limit": 3}}, "bad arguments")]
)
def test_invalid_photometric_transform_raises(transforms, message):
    with pytest.raises(InputError, match=message):
        PhotometricAugmentation(transforms)
