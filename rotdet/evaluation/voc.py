"""DOTA's official Task1 protocol, which is PASCAL VOC's matching rule applied to quadrilaterals."""

import numpy as np

from rotdet.evaluation.curves import PrecisionRecallCurve
from rotdet.evaluation.matching import MIN_IOU, ClassOverlaps


def compute_voc_curve(overlaps: ClassOverlaps) -> PrecisionRecallCurve:
    """Match each detection to its max-IoU object, if that IoU exceeds 0.5.

    An object's first detection is a true positive, and later ones are false positives. A detection that matches a
    difficult object is ignored.
    """
    order = np.lexsort((overlaps.object_indices, -overlaps.ious, overlaps.detection_indices))
    order = order[overlaps.ious[order] > MIN_IOU]
    detections, best_pairs = np.unique(overlaps.detection_indices[order], return_index=True)
    objects = overlaps.object_indices[order[best_pairs]]
    is_true_positive, is_counted = np.zeros(len(overlaps.scores), bool), np.ones(len(overlaps.scores), bool)
    is_true_positive[detections[np.unique(objects, return_index=True)[1]]] = True
    is_counted[detections[overlaps.is_ignored[objects]]] = False
    return PrecisionRecallCurve.from_matches(
        overlaps.scores[is_counted], is_true_positive[is_counted], overlaps.ground_truth_count
    )
