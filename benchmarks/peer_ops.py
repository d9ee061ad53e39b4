"""The peers' side of ops.py. It runs in their environment and does not import rotdet."""

import cv2
import mmcv.ops
import numpy as np
import powerboxes
import timing
import torch
import torchvision
from timing import THREADS, time_calls, time_passes

torch.set_num_threads(THREADS)
cv2.setNumThreads(THREADS)


def convert_to_degrees(boxes, sign=1):
    return boxes.astype(np.float64) * [1, 1, 1, 1, sign * 180 / np.pi]


def convert_to_opencv(boxes):
    return [((x, y), (w, h), angle) for x, y, w, h, angle in convert_to_degrees(boxes).tolist()]


def compute_opencv_iou(a, b, find_pairs):
    out = np.zeros((len(a), len(b)), np.float32)
    for i, j in find_pairs():
        points = cv2.rotatedRectangleIntersection(a[i], b[j])[1]
        overlap_area = 0 if points is None else cv2.contourArea(cv2.convexHull(points))
        out[i, j] = overlap_area / (a[i][1][0] * a[i][1][1] + b[j][1][0] * b[j][1][1] - overlap_area)
    return out


def time_iou(a, b, include_opencv):
    tensors, doubles = [torch.from_numpy(part) for part in (a, b)], [convert_to_degrees(part) for part in (a, b)]
    counter_clockwise = [torch.from_numpy(convert_to_degrees(part, -1)).float() for part in (a, b)]
    rectangles, radii = (
        [convert_to_opencv(part) for part in (a, b)],
        [np.hypot(part[:, 2], part[:, 3]) / 2 for part in (a, b)],
    )

    def find_near_pairs():  # OpenCV has no matrix form, so pairs whose circumscribed circles are disjoint are skipped
        return np.argwhere(np.hypot(a[:, :1] - b[:, 0], a[:, 1:2] - b[:, 1]) < radii[0][:, None] + radii[1]).tolist()

    calls = {
        "MMCV": lambda: mmcv.ops.box_iou_rotated(*tensors),
        "torchvision": lambda: torchvision.ops.box_iou(*counter_clockwise, fmt="cxcywhr"),
        "powerboxes": lambda: powerboxes.rotated_iou_distance(*doubles),
        "powerboxes (parallel)": lambda: powerboxes.parallel_rotated_iou_distance(*doubles),
    } | ({"OpenCV": lambda: compute_opencv_iou(*rectangles, find_near_pairs)} if include_opencv else {})
    return {
        name: (seconds, 1 - result if name.startswith("powerboxes") else result)
        for name, (seconds, result) in time_calls(calls).items()
    }


def find_supported_detections(count):
    """powerboxes panics on a pair of boxes in some of these sets; it gets the first set that it can finish."""
    for seed in range(20):
        boxes, scores = timing.generate_detections(count, seed)
        try:
            powerboxes.rtree_rotated_nms(convert_to_degrees(boxes), scores.astype(np.float64), 0.1, 0)
            return boxes, scores
        except BaseException as error:
            if type(error).__name__ != "PanicException":
                raise
    raise RuntimeError("powerboxes finished none of the sets")


def time_nms(boxes, scores, include_quadratic):
    tensors = torch.from_numpy(boxes), torch.from_numpy(scores)
    doubles = convert_to_degrees(boxes), scores.astype(np.float64)
    rectangles, score_list = convert_to_opencv(boxes), scores.tolist()
    calls = {"powerboxes (R-tree)": lambda: powerboxes.rtree_rotated_nms(*doubles, 0.1, 0)}
    if include_quadratic:
        calls |= {
            "powerboxes": lambda: powerboxes.rotated_nms(*doubles, 0.1, 0),
            "MMCV": lambda: mmcv.ops.nms_rotated(*tensors, 0.1)[1],
            "OpenCV": lambda: cv2.dnn.NMSBoxesRotated(rectangles, score_list, 0, 0.1),
        }
    return time_calls(calls)


def time_align_conv(*arrays):
    x, weight, anchors = map(torch.from_numpy, arrays)
    offsets = timing.compute_deformable_offsets(anchors, 8)
    calls = {
        "MMCV": lambda: mmcv.ops.deform_conv2d(x, offsets, weight, 1, 1),
        "torchvision": lambda: torchvision.ops.deform_conv2d(x, offsets, weight, padding=1),
    }
    return time_passes(calls, [x, weight])


def time_roi_align(*arrays):
    x, rois = map(torch.from_numpy, arrays)
    return time_passes({"MMCV": lambda: mmcv.ops.roi_align_rotated(x, rois, 7, 1 / 4, 2, True, True)}, [x])
