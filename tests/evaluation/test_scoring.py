import json

import numpy as np
import pytest
from helpers import REAL_DATA, needs_real_data, run_command
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rotdet import geometry
from rotdet.config.prediction import EvaluateSettings
from rotdet.data.formats.coco import build_coco_document
from rotdet.evaluation.scoring import score_detections
from rotdet.structures.dataset import Dataset, Scene
from rotdet.structures.detections import ClassDetections
from rotdet.utils.errors import InputError


def create_strips(spans):
    return np.array([[left, 0, right, 0, right, 10, left, 10] for left, right in spans], float).reshape(-1, 8)


def score_ships(objects, predicted, difficult=None, count_difficult=False, scores=None, image="a"):
    scene = Scene("a", create_strips(objects), np.zeros(len(objects), int), np.array(difficult or [0] * len(objects)))
    detections = ClassDetections(
        [image] * len(predicted), np.array(scores or np.linspace(0.9, 0.1, len(predicted))), create_strips(predicted)
    )
    return score_detections(
        Dataset(["ship"], [scene, Scene("empty")], count_difficult), {"Ship": detections}, EvaluateSettings()
    ).metrics["classes"]["ship"]


def test_ap_and_f1_match_manual_calculation():
    result = score_ships([(0, 10), (20, 30)], [(0, 10), (50, 60), (20, 30)])
    assert [result[key] for key in ("ap", "ap_area", "precision", "recall", "f1")] == pytest.approx(
        [0.848485, 0.833333, 2 / 3, 1, 0.8], abs=1e-6
    )


def test_scene_names_match_across_unicode_normal_forms():
    ground_truth = Dataset(
        ["ship"], [Scene("Malmo\u0308", create_strips([(0, 10)]), np.zeros(1, int), np.zeros(1, int))]
    )
    predicted = {"ship": ClassDetections(["malm\u00f6"], np.ones(1), create_strips([(0, 10)]))}
    assert score_detections(ground_truth, predicted, EvaluateSettings(coco=False)).metrics["map"] == pytest.approx(1)


def test_iou_of_exactly_half_is_false_positive():
    assert (score_ships([(0, 30)], [(10, 40)])["ap"], score_ships([(0, 30)], [(9.99, 40)])["ap"]) == (0, 1)


def test_recall_of_0_3_is_below_the_fourth_voc07_threshold():
    objects = [(20 * n, 20 * n + 10) for n in range(10)]
    assert score_ships(objects, objects[:3])["ap"] == pytest.approx(3 / 11)


def test_detection_is_false_positive_when_max_iou_ground_truth_is_already_matched():
    assert score_ships([(0, 10), (2, 12)], [(0, 10), (0.5, 10.5)])["ap_area"] == 0.5


def test_difficult_objects_are_ignored_unless_count_difficult():
    case = [(0, 10), (20, 30)], [(20, 30), (20, 30), (0, 10)], [0, 1]
    assert (score_ships(*case)["ap_area"], score_ships(*case)["ap_coco"]) == pytest.approx((1, 1))
    assert score_ships(*case, count_difficult=True)["ap_area"] == pytest.approx(5 / 6)


def test_best_f1_threshold_does_not_separate_equal_scores():
    assert score_ships([(0, 10)], [(0, 10), (50, 60)], scores=[0.5, 0.5])["precision"] == 0.5


def test_no_detections_empty_scenes_and_unknown_scenes():
    assert (
        score_ships([(0, 10)], [])["ap"],
        score_ships([(0, 10)], [])["ap_coco"],
        score_ships([(0, 10)], [(0, 10)], image="empty")["ap"],
    ) == (0, 0, 0)
    with pytest.raises(InputError, match="'b', which has no label file"):
        score_ships([(0, 10)], [(0, 10)], image="b")


def test_class_without_ground_truth_is_listed_but_not_averaged():
    ground_truth, predicted = (
        Dataset(["ship", "plane"], [Scene("a", create_strips([(0, 10)]), np.zeros(1, int), np.zeros(1))]),
        ClassDetections(["a"], np.ones(1), create_strips([(0, 10)])),
    )
    metrics = score_detections(ground_truth, {"ship": predicted, "harbor": predicted}, EvaluateSettings()).metrics
    assert (metrics["map"], [row["ap"] for row in metrics["classes"].values()]) == (1, [1, None, None])


def test_coco_ap_of_rotated_boxes_equals_pycocotools_on_axis_aligned_boxes():
    rng = np.random.default_rng(0)
    objects = rng.uniform([0, 0, 20, 20, 0], [400, 400, 60, 60, 0], (60, 5))
    predicted = np.repeat(objects, 2, axis=0) + rng.normal(0, [3, 3, 3, 3, 0], (120, 5))
    scores, rotation = rng.random(120), np.array([[0.8, 0.6], [-0.6, 0.8]])

    def create_scenes(quads):
        return [Scene(str(n), part, np.zeros(20, int), np.zeros(20, int)) for n, part in enumerate(np.split(quads, 3))]

    def rotate_boxes(boxes):
        return (geometry.boxes_to_quads(boxes).reshape(-1, 2) @ rotation).reshape(-1, 8)

    ground_truth = COCO()
    ground_truth.dataset = build_coco_document(create_scenes(geometry.boxes_to_quads(objects)), ["ship"])
    ground_truth.createIndex()
    rows = [
        {"image_id": n // 40 + 1, "category_id": 1, "bbox": [x - w / 2, y - h / 2, w, h], "score": scores[n]}
        for n, (x, y, w, h, _) in enumerate(predicted)
    ]
    expected = COCOeval(ground_truth, ground_truth.loadRes(rows), "bbox")
    for stage in (expected.evaluate, expected.accumulate, expected.summarize):
        stage()
    detections = {"ship": ClassDetections([str(n // 40) for n in range(120)], scores, rotate_boxes(predicted))}
    metrics = score_detections(
        Dataset(["ship"], create_scenes(rotate_boxes(objects))), detections, EvaluateSettings(metric="coco")
    ).metrics
    assert 0.1 < metrics["map"] < 0.9
    assert [metrics[key] for key in ("map", "map_coco_50", "map_coco_75")] == pytest.approx(expected.stats[:3])


@needs_real_data
@pytest.mark.parametrize("metric", ["voc07", "area"])
@pytest.mark.parametrize(
    ("ground_truth_path", "detections"),
    [
        ("dota-v1.0-val-labels/labelTxt.zip", "dota-v1.0-val-detections/detections.zip"),
        ("dota-merge-example/labelTxt", "dota-merge-example/merged"),
    ],
)
def test_real_detections_match_official_scores(ground_truth_path, detections, metric):
    stdout = run_command(
        "rotdet",
        "evaluate",
        "--truth",
        REAL_DATA / ground_truth_path,
        "--detections",
        REAL_DATA / detections,
        "--metric",
        metric,
        "--json",
    ).stdout
    metrics, expected = json.loads(stdout), json.loads(((REAL_DATA / detections).parent / "expected.json").read_text())
    assert metrics["map"] == pytest.approx(expected[f"map_{metric}"], abs=1e-6)
    for name, row in expected["classes"].items():
        assert metrics["classes"][name]["ap"] == (
            pytest.approx(row[f"ap_{metric}"], abs=1e-6) if row["truth_not_difficult"] else None
        )
