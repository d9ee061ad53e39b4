"""Cuts a scene into windows, and merges their detections."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rotdet.config.data import WindowSettings
from rotdet.config.prediction import PredictSettings
from rotdet.data.tiles.windows import compute_windows, resize_window
from rotdet.geometry import nms, quad_bounds, quads_to_boxes
from rotdet.inference.inputs import OpenScene
from rotdet.structures.detections import Detections
from rotdet.utils.logging import show_progress
from rotdet.utils.parallel import map_ahead

_EDGE_MARGIN = 4  # pixels; the box of a truncated object ends about this near to the window's edge


class Window(NamedTuple):
    """A part of a scene, resized for the model."""

    extent: np.ndarray  # left, top, width and height, in the scene's pixels
    pixels: np.ndarray


def read_windows(scene: OpenScene, settings: WindowSettings) -> Iterator[Window]:
    """Yield the windows that are not all black, reading one ahead."""
    extents = compute_windows(scene.width, scene.height, settings, scene.zoom)
    read = partial(_read_window, scene, settings.size)
    windows = (
        map(read, extents)
        if len(extents) == 1
        else show_progress(map_ahead(read, extents, 1), "windows", total=len(extents), leave=False, delay=10)
    )
    return (window for window in windows if window.pixels.any())


def _read_window(scene: OpenScene, size: int, extent: np.ndarray) -> Window:
    left, top, width, height = extent.tolist()
    crop = scene.read((left, top, min(width, scene.width - left), min(height, scene.height - top)))
    return Window(extent, crop if width == height == size else resize_window(crop, (width, height), size))


def suppress_duplicates(detections: Detections, settings: PredictSettings) -> Detections:
    """Apply NMS within each class. The result is sorted by descending score."""
    return detections[nms(detections.boxes, detections.scores, settings.nms_iou, detections.labels)]


def drop_truncated(
    detections: Detections, extent: np.ndarray, scene: OpenScene, settings: WindowSettings
) -> Detections:
    """Drop the boxes that reach an inner edge of their window and are centered in the next one's half of the gap."""
    size, half_gap = settings.size, settings.gap / 2
    centers, bounds = detections.boxes[:, :2], quad_bounds(detections.quads)
    at_start = (extent[:2] > 0) & (bounds[:, :2] < _EDGE_MARGIN) & (centers < half_gap)
    has_next = extent[:2] + extent[2:] < (scene.width, scene.height)
    at_end = has_next & (bounds[:, 2:] > size - _EDGE_MARGIN) & (centers > size - half_gap)
    return detections[~(at_start | at_end).any(axis=1)]


def map_to_scene(boxes: np.ndarray, extent: np.ndarray, scene: OpenScene, size: int) -> np.ndarray:
    """Map boxes (N, 5) from a window to the scene, stretched to square pixels so that they remain rectangles."""
    boxes, scales = boxes.copy(), extent[2:] / size
    boxes[:, :2] *= scales * scene.stretch
    boxes[:, :2] += extent[:2] * scene.stretch
    boxes[:, 2:4] *= np.sqrt(scales.prod())
    return boxes


def undo_stretch(detections: Detections, scene: OpenScene) -> Detections:
    """Map the result of ``map_to_scene`` to the scene's own pixels."""
    if scene.zoom[0] == scene.zoom[1]:
        return detections
    corners = detections.quads / np.tile(scene.stretch, 4)
    return replace(detections, boxes=quads_to_boxes(corners), corners=corners)
