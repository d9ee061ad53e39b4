import numpy as np

from rotdet import geometry
from rotdet.config.prediction import EvaluateSettings
from rotdet.data.sources.generated import CLASSES, generate_scene
from rotdet.evaluation.scoring import score_detections
from rotdet.structures.dataset import Dataset
from rotdet.structures.detections import ClassDetections


def generate_seeded(seed):
    return generate_scene(f"s{seed}", 576, np.random.default_rng(seed))


def test_scene_is_determined_by_seed():
    assert np.array_equal(generate_seeded(0)[0], generate_seeded(0)[0]) and not np.array_equal(
        generate_seeded(0)[0], generate_seeded(1)[0]
    )


def test_axis_aligned_boxes_score_poorly_on_generated_scenes():
    scenes = [generate_seeded(seed)[1] for seed in range(24)]
    quads, labels = (np.concatenate([getattr(scene, key) for scene in scenes]) for key in ("quads", "labels"))
    boxes = geometry.quads_to_boxes(quads)
    assert len(np.unique(labels)) >= 4 and 7.5 < (boxes[:, 2] / boxes[:, 3]).max() < 8.2
    assert np.histogram(boxes[:, 4], 12)[0].min() > len(boxes) / 30
    enlarged = geometry.quads_to_boxes(scenes[0].quads) + np.array([0, 0, 0, 0.5, 0])
    assert np.triu(geometry.iou(enlarged, enlarged), 1).any(), "some objects touch"

    axis_aligned, names = (
        geometry.quad_bounds(quads)[:, [0, 1, 2, 1, 2, 3, 0, 3]],
        np.repeat([s.name for s in scenes], [len(s.quads) for s in scenes]),
    )
    detections = {
        name: ClassDetections(names[labels == n].tolist(), np.ones((labels == n).sum()), axis_aligned[labels == n])
        for n, name in enumerate(CLASSES)
    }
    assert score_detections(Dataset(CLASSES, scenes), detections, EvaluateSettings(coco=False)).metrics["map"] < 0.3
