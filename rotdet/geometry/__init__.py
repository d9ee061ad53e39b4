"""Boxes ``(N, 5)`` and quadrilaterals ``(N, 8)`` on numpy."""

from rotdet.geometry.boxes import boxes_to_quads, quad_areas, quad_bounds, quads_to_boxes, untangle
from rotdet.geometry.overlap import iou, nms, visible_fraction

__all__ = [
    "boxes_to_quads",
    "iou",
    "nms",
    "quad_areas",
    "quad_bounds",
    "quads_to_boxes",
    "untangle",
    "visible_fraction",
]
