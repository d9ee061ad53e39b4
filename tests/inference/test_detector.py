import numpy as np
import pytest
import torch
from helpers import assert_close, create_tiny_model
from PIL import Image
from shape_scenes import create_shape_scene, detect_shapes, draw_boxes

from rotdet import Detections, Detector, InputError, ModelMetadata, geometry
from rotdet.data.raster.images import write_image
from rotdet.inference.cache import ALGORITHM_VERSION
from rotdet.inference.tta import list_transforms


@pytest.mark.parametrize("scales", [(1.0,), (0.5,), (1.5,), (0.5, 1.0)])
def test_every_shape_is_detected_once_and_untruncated(scales):
    pixels, boxes = create_shape_scene()
    detections = Detector(detect_shapes, ["ship"], size=256, gap=96, scales=scales)(pixels)
    assert len(detections) == len(boxes) and (np.diff(detections.scores) <= 0).all()
    nearest = detections.boxes[geometry.iou(boxes, detections.boxes).argmax(axis=1)]
    assert_close(nearest[:, :2], boxes[:, :2], atol=1.5)
    assert_close(nearest[:, 2:4].max(axis=1), boxes[:, 2], atol=3 / min(*scales, 1))


def test_official_merge_keeps_truncated_boxes():
    pixels, boxes = create_shape_scene()
    assert len(Detector(detect_shapes, ["ship"], size=256, gap=96, merge="official")(pixels)) > len(boxes)


@pytest.mark.parametrize("name", ["s2anet", "redet"])
def test_single_window_matches_model_output_for_paths_and_arrays(name, tmp_path):
    model, pixels = create_tiny_model(name), np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    for layer in model.head.get_output_classes():
        model.head.get_parameter(f"{layer}.bias").data.fill_(-2.9 * (name == "s2anet"))
    write_image(tmp_path / "a.png", pixels)
    detector = Detector(model.train())
    assert model.training
    expected = model.eval()([torch.from_numpy(pixels).permute(2, 0, 1) / 255])[0]
    assert len(expected["boxes"]) > 5
    for image in (pixels, pixels[::-1].copy()[::-1], str(tmp_path / "a.png")):
        assert_close(detector(image).scores, expected["scores"], atol=1e-5)


def test_odd_sizes_work_and_a_wrong_dtype_raises():
    detector = Detector(create_tiny_model(), size=64, scales=(0.25, 1.0))
    assert detector(np.zeros((1, 150, 3), np.uint8)).boxes.shape == (0, 5)
    with pytest.raises(ValueError, match="RGB uint8"):
        detector(np.zeros((8, 8, 3), np.float32))


@pytest.mark.parametrize(("flips", "turns", "count"), [(True, False, 4), (False, True, 4), (True, True, 8)])
def test_boxes_are_mapped_back_from_every_flip_and_rotation(flips, turns, count):
    pixels, boxes = create_shape_scene()
    transforms = list_transforms(flips, turns)
    assert len({transform.apply(pixels[None]).tobytes() for transform in transforms}) == count
    for transform in transforms:
        windows = transform.apply(pixels[None])
        detections = transform.invert_boxes(detect_shapes(windows)[0].boxes, *windows.shape[1:3])
        assert geometry.iou(boxes, detections).max(axis=1).min() > 0.8
    assert len(Detector(detect_shapes, ["ship"], size=256, gap=96, flips=flips, turns=turns)(pixels)) == len(boxes)


def test_every_input_type_gives_the_same_detections(tmp_path):
    pixels, boxes = create_shape_scene()
    write_image(path := tmp_path / "a.png", pixels)
    tensor, detector = torch.from_numpy(pixels).permute(2, 0, 1), Detector(detect_shapes, ["ship"], size=256, gap=96)
    inputs = [path, str(path), Image.open(path), Image.open(path).convert("P"), pixels[..., 0], tensor, tensor / 255]
    expected = detector(pixels)
    assert len(expected) == len(boxes) and detector([]) == []
    for actual in [
        *map(detector, inputs),
        *detector(inputs),
        *detector(np.stack([pixels] * 2)),
        *detector(tensor[None]),
    ]:
        np.testing.assert_array_equal(actual.boxes, expected.boxes)
    with pytest.raises(ValueError, match=r"values in 0\.\.1, got 0 to 255"):
        detector(tensor.float())


def test_windows_are_batched_across_scenes():
    batch_sizes = []
    detector = Detector(
        lambda windows: batch_sizes.append(len(windows)) or detect_shapes(windows), ["ship"], batch_size=4
    )
    boxes = [[[12 + 24 * index, 16, 16, 6, 0] for index in range(count)] for count in (1, 2, 3, 0, 4, 5, 6)]
    results = detector([draw_boxes(np.zeros((32, 160, 3), np.uint8), rows) for rows in boxes])
    assert list(map(len, results)) == list(map(len, boxes)) and batch_sizes == [4, 2]


def predict_fixed_boxes(windows):
    return [Detections([[10 + 20 * label, 10, 8, 4, 0] for label in range(3)], [0.9, 0.5, 0.02], range(3))] * len(
        windows
    )


def test_call_arguments_override_score_and_classes():
    detector, pixels = Detector(predict_fixed_boxes, ["car", "big ship", "plane"]), np.ones((32, 64, 3), np.uint8)
    assert detector(pixels, score=0.01).class_names == ["car", "big ship", "plane"]
    assert detector(pixels, score=0.01, classes=["Big Ship", 2]).class_names == ["big ship", "plane"]
    assert detector(pixels).to_pandas()[["class", "cx"]].values.tolist() == [["car", 10], ["big ship", 30]]
    with pytest.raises(InputError, match="did you mean plane"):
        detector(pixels, classes=["plain"])


def test_invalid_backend_result_raises():
    pixels = np.ones((32, 64, 3), np.uint8)
    with pytest.raises(ValueError, match="labels must be from 0 to 1"):
        Detector(predict_fixed_boxes, ["a", "b"])(pixels)
    with pytest.raises(TypeError, match="one Detections for each of 1 windows"):
        Detector(lambda windows: [{}], ["a"])(pixels)
    with pytest.raises(ValueError, match=r"got \(5, 6\)"):
        Detections(np.ones((5, 6)), np.ones(5), np.ones(5))


def test_changing_window_size_keeps_the_trained_gap():
    metadata = ModelMetadata.from_options(["a"], size=256, gap=96)
    assert [metadata.with_options(size=size).windows.gap for size in (2048, 200, 128)] == [96, 96, 64]


RECORDED_DETECTIONS = {1: (130, 109032.45)}


def test_detections_match_those_recorded_for_algorithm_version():
    """If this fails, raise ALGORITHM_VERSION, which invalidates cached predictions, and add its values."""
    detections = Detector(detect_shapes, ["ship"], size=256, gap=48, scales=(0.4, 1.0), flips=True)(
        create_shape_scene()[0]
    )
    actual = len(detections), float(detections.boxes[:, :4].sum())
    assert actual == pytest.approx(RECORDED_DETECTIONS[ALGORITHM_VERSION], rel=1e-5)
