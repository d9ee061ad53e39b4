"""Compares the sparse matching with dense references, on random scenes with ties, duplicates and difficult objects."""

import tracemalloc

import numpy as np
import pytest
import shapely
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rotdet import geometry
from rotdet.config.prediction import EvaluateSettings
from rotdet.evaluation import matching
from rotdet.evaluation.scoring import score_detections
from rotdet.structures.dataset import Dataset, Scene
from rotdet.structures.detections import ClassDetections


def compute_shapely_ious(quads, gt_quads):
    first, second = (shapely.polygons(np.reshape(value, (-1, 4, 2))) for value in (quads, gt_quads))
    intersections = shapely.area(shapely.intersection(first[:, None], second))
    return intersections / (shapely.area(first)[:, None] + shapely.area(second) - intersections)


def generate_case(seed):
    """Return crowded scenes, and detections in random scene order with few distinct scores."""
    rng = np.random.default_rng(seed)
    scenes, quads, names = [], [], []
    for name, count in zip("abc", [25, 0, rng.integers(1, 25)], strict=True):
        boxes = rng.uniform([0, 0, 30, 20, 0], [25, 25, 40, 25, 0.4], (count, 5))
        boxes = np.concatenate([boxes, boxes[:2]])
        difficult = (rng.random(len(boxes)) < 0.2).astype(int)
        scenes.append(Scene(name, geometry.boxes_to_quads(boxes), np.zeros(len(boxes), int), difficult))
        predicted = np.concatenate([boxes, boxes, [[10, 10, 30, 20, 0]]])
        quads.append(geometry.boxes_to_quads(predicted + rng.normal(0, [2, 2, 2, 2, 0.05], predicted.shape)))
        names += [name] * len(predicted)
    order = rng.permutation(len(names))
    scores = rng.integers(0, 12, len(names)) / 12
    return scenes, ClassDetections([names[index] for index in order], scores, np.concatenate(quads)[order])


def score_class(scenes, detections):
    return score_detections(Dataset(["ship"], scenes), {"ship": detections}, EvaluateSettings()).metrics


def create_coco(annotations):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": name} for name in "abc"],
        "categories": [{"id": 1}],
        "annotations": [row | {"id": index, "category_id": 1, "area": 1} for index, row in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


class QuadEval(COCOeval):
    def computeIoU(self, image_id, category_id):
        predicted = sorted(self._dts[image_id, category_id], key=lambda row: -row["score"])
        quads, gt_quads = ([row["quad"] for row in rows] for rows in (predicted, self._gts[image_id, category_id]))
        return compute_shapely_ious(quads, gt_quads) if quads and gt_quads else []


@pytest.fixture(params=["dense", "indexed"])
def pair_search(request, monkeypatch):
    if request.param == "indexed":
        monkeypatch.setattr(matching, "_MAX_DENSE_PAIRS", 0)
        monkeypatch.setattr(matching, "_QUERY_BATCH_SIZE", 7)


@pytest.mark.parametrize("seed", range(6))
def test_coco_ap_equals_pycocotools(seed, pair_search):
    scenes, detections = generate_case(seed)
    objects = [
        {"image_id": scene.name, "quad": quad, "iscrowd": flag}
        for scene in scenes
        for quad, flag in zip(scene.quads, scene.difficult, strict=True)
    ]
    columns = zip(detections.images, detections.quads, detections.scores, strict=True)
    predicted = [{"image_id": name, "quad": quad, "score": score} for name, quad, score in columns]
    reference = QuadEval(create_coco(objects), create_coco(predicted), "bbox")
    reference.params.maxDets, reference.params.areaRng = [1000], [[0, 2]]
    reference.evaluate()
    reference.accumulate()
    expected = reference.eval["precision"][:, :, 0, 0, 0].mean(axis=1)
    metrics = score_class(scenes, detections)
    assert [metrics[f"map_{key}"] for key in ("coco", "coco_50", "coco_75")] == pytest.approx(
        [expected.mean(), expected[0], expected[5]], abs=1e-9
    )


@pytest.mark.parametrize("seed", range(6))
def test_voc07_ap_equals_sequential_reference(seed, pair_search):
    scenes, detections = generate_case(seed)
    by_name, matched, outcomes = {scene.name: scene for scene in scenes}, set(), []
    for index in np.argsort(-detections.scores, kind="stable"):
        scene = by_name[detections.images[index]]
        ious = np.append(compute_shapely_ious(detections.quads[index], scene.quads), 0)
        if ious.max() <= 0.5:
            outcomes.append(False)
        elif not scene.difficult[ious.argmax()]:
            outcomes.append((scene.name, ious.argmax()) not in matched)
            matched.add((scene.name, ious.argmax()))
    precision = np.cumsum(outcomes) / np.arange(1, len(outcomes) + 1)
    recall = np.cumsum(outcomes) / sum((scene.difficult == 0).sum() for scene in scenes)
    expected = np.mean([precision[recall >= threshold].max(initial=0) for threshold in np.arange(0, 1.1, 0.1)])
    assert score_class(scenes, detections)["map_voc07"] == pytest.approx(expected, abs=1e-9)


def test_scene_of_20000_objects_is_scored_without_a_dense_matrix():
    boxes = np.array([[x, y, 16, 8, 0.3] for x in range(0, 4000, 20) for y in range(0, 2000, 20)])
    quads, zeros = geometry.boxes_to_quads(boxes), np.zeros(len(boxes), int)
    detections = ClassDetections(["a"] * (len(boxes) // 2), np.ones(len(boxes) // 2), quads[::2])
    tracemalloc.start()
    try:
        metrics = score_class([Scene("a", quads, zeros, zeros)], detections)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (metrics["map_area"], metrics["map_coco"]) == pytest.approx((0.5, 51 / 101))
    assert peak_bytes < 50e6
