"""COCO AP on quadrilaterals. It gives COCOeval's results, whose dense matching is quadratic in a scene's objects."""

import numpy as np

from rotdet.evaluation.curves import PrecisionRecallCurve
from rotdet.evaluation.matching import MIN_IOU, ClassOverlaps

_IOU_THRESHOLDS = np.linspace(MIN_IOU, 0.95, 10)
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


def compute_coco_ap(overlaps: ClassOverlaps) -> list[float]:
    """Return the AP at each IoU threshold from 0.50 to 0.95, with no limit on detections.

    Each detection matches the unmatched object with the highest IoU. Difficult objects are treated as COCO's crowds:
    a detection that matches only those is ignored.
    """
    # COCOeval breaks IoU ties toward the later object, and score ties toward the earlier image.
    pair_order = np.lexsort((-overlaps.object_indices, -overlaps.ious, overlaps.detection_indices))
    score_order = np.lexsort((overlaps.scene_indices, -overlaps.scores))
    detections, objects = overlaps.detection_indices[pair_order], overlaps.object_indices[pair_order]
    ious, is_crowd = overlaps.ious[pair_order], overlaps.is_ignored[objects]
    aps = []
    for threshold in _IOU_THRESHOLDS:
        is_true_positive, is_counted = np.zeros(len(score_order), bool), np.ones(len(score_order), bool)
        is_candidate = (ious >= threshold) & ~is_crowd
        is_true_positive[_match_greedily(detections[is_candidate], objects[is_candidate])] = True
        is_counted[detections[(ious >= threshold) & is_crowd]] = False
        counted = score_order[(is_counted | is_true_positive)[score_order]]
        curve = PrecisionRecallCurve.from_matches(
            overlaps.scores[counted], is_true_positive[counted], overlaps.ground_truth_count
        )
        aps.append(float(curve.precision_at(_RECALL_THRESHOLDS).mean()))
    return aps


def _match_greedily(detections: np.ndarray, objects: np.ndarray) -> list[int]:
    """Return the matched detections, given candidate pairs that are sorted by detection and then by priority."""
    detection_by_object: dict[int, int] = {}
    last_matched = -1
    for detection, object_index in zip(detections.tolist(), objects.tolist(), strict=True):
        if detection != last_matched and object_index not in detection_by_object:
            detection_by_object[object_index] = last_matched = detection
    return list(detection_by_object.values())
