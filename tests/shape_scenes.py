"""Scenes of white shapes, and a function that detects them."""

import cv2
import numpy as np
import rasterio
from rasterio.transform import Affine

from rotdet import Detections

UTM = "EPSG:32631", Affine(0.5, 0, 500_000, 0, -0.5, 5_750_000)
DEGREES = "EPSG:4326", Affine(7.3e-6, 0, 3.0, 0, -4.5e-6, 51.9)  # about half a metre each way


def detect_shapes(windows):
    """A backend that detects white shapes exactly. A shape that the window truncates gets the highest score."""
    results = []
    for window in windows:
        contours = cv2.findContours(np.uint8(window[..., 0] > 127), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        rectangles = map(cv2.minAreaRect, contours)
        boxes = np.reshape(
            [[x + 0.5, y + 0.5, w + 0.5, h + 0.5, np.radians(a)] for (x, y), (w, h), a in rectangles], (-1, 5)
        )
        results.append(Detections(boxes, 0.5 + 0.5 / (boxes[:, 2] * boxes[:, 3]), np.zeros(len(boxes))))
    return results


def draw_boxes(pixels, boxes):
    """Set the pixels whose centers are inside the boxes to 255, in place, and return pixels."""
    for x, y, w, h, angle in np.asarray(boxes).tolist():
        radius = np.hypot(w, h) / 2 + 1
        rows, columns = (
            np.arange(max(0, int(c - radius)), min(n, int(c + radius)))
            for c, n in zip((y, x), pixels.shape, strict=False)
        )
        local = (columns + 0.5 - x + 1j * (rows[:, None] + 0.5 - y)) * np.exp(-1j * angle)
        row_indices, column_indices = np.nonzero((abs(local.real) < w / 2) & (abs(local.imag) < h / 2))
        pixels[rows[row_indices], columns[column_indices]] = 255
    return pixels


def create_shape_scene():
    rng = np.random.default_rng(0)
    boxes = np.array([[x, y, 50, 14, rng.uniform(-2, 2)] for x in range(35, 870, 67) for y in range(35, 670, 67)])
    return draw_boxes(np.zeros((700, 900, 3), np.uint8), boxes), boxes


def write_raster(path, pixels, georeference=UTM, **options):
    """Write pixels (H, W, bands) with georeference, a CRS and a transform, and return path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    with rasterio.open(path, "w", None, width, height, count, *georeference, pixels.dtype, **options) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path
