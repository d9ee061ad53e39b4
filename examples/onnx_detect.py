"""Detects with an exported model, without torch or rotdet: python onnx_detect.py model.onnx scene.png"""

import json
import sys

import numpy as np
import onnxruntime
import shapely
from PIL import Image

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
metadata = json.loads(session.get_modelmeta().custom_metadata_map["rotdet"])
height, width = session.get_inputs()[0].shape[2:]
pixels = np.asarray(Image.open(sys.argv[2]).convert("RGB"))


def get_window_origins(length, size):
    return [*range(0, length - size, max(size - metadata["gap"], 1)), max(length - size, 0)]


def nms(rows):
    """Return the rows (cx, cy, w, h, angle, score, label) that per-class NMS keeps, by descending score."""
    rows = rows[np.argsort(-rows[:, 5], kind="stable")]
    x, y, w, h, angle = rows.T[:5, :, None]
    corners = x + 1j * y + (w * [-0.5, 0.5, 0.5, -0.5] + 1j * h * [-0.5, -0.5, 0.5, 0.5]) * np.exp(1j * angle)
    shapes = shapely.polygons(np.stack([corners.real, corners.imag], axis=-1))
    tree, areas, keep = shapely.STRtree(shapes), shapely.area(shapes), np.ones(len(rows), bool)
    for best in range(len(rows)):
        if keep[best]:
            neighbors = [row for row in tree.query(shapes[best]) if row > best and rows[row, 6] == rows[best, 6]]
            overlap_areas = shapely.area(shapely.intersection(shapes[best], shapes[neighbors]))
            keep[neighbors] &= overlap_areas <= metadata["nms_iou"] * (areas[best] + areas[neighbors] - overlap_areas)
    return rows[keep]


detections = []
for top in get_window_origins(len(pixels), height):
    for left in get_window_origins(pixels.shape[1], width):
        crop, window = pixels[top : top + height, left : left + width], np.full((height, width, 3), [124, 116, 104])
        window[: len(crop), : crop.shape[1]] = crop
        boxes, scores, labels = session.run(None, {"image": np.float32(window / 255).transpose(2, 0, 1)[None]})
        rows = np.column_stack([boxes + np.array([left, top, 0, 0, 0]), scores, labels])
        detections.append(nms(rows[scores > metadata["score"]])[: metadata["most_per_window"]])
for *box, score, label in nms(np.concatenate(detections)).tolist():
    print(json.dumps({"class": metadata["classes"][int(label)], "score": score, "box": box}))
