import numpy as np
import pytest

from rotdet import Detections
from rotdet.structures.detections import group_by_class


@pytest.mark.parametrize(("scene_count", "class_count"), [(0, 2), (1, 1), (7, 3), (40, 300)])
def test_grouping_keeps_each_row_with_its_scene_and_in_order(scene_count, class_count):
    rng, classes = np.random.default_rng(0), [f"class {label}" for label in range(class_count)]
    scenes = {
        f"scene {count}": Detections(rng.random((count, 5)), rng.random(count), rng.integers(class_count, size=count))
        for count in range(scene_count)
    }
    grouped = group_by_class(scenes, classes)
    assert list(grouped) == classes
    for label, actual in enumerate(grouped.values()):
        expected = [
            (name, detections.scores[row], detections.quads[row].tolist())
            for name, detections in scenes.items()
            for row in np.flatnonzero(detections.labels == label)
        ]
        assert list(zip(actual.images, actual.scores, actual.quads.tolist(), strict=True)) == expected
