"""Conversions between boxes ``(cx, cy, w, h, angle)`` and quadrilaterals ``(x1, y1, ..., x4, y4)``."""

import numpy as np
from numpy.typing import ArrayLike

_UNIT_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
_NEXT_CORNER = np.array([1, 2, 3, 0])


def _as_rows(values: ArrayLike, name: str, *row_shapes: tuple[int, ...]) -> np.ndarray:
    """Return values as float64 (N, *row_shapes[0]). Raise unless their last dimensions are one of row_shapes."""
    array = np.asarray(values, dtype=np.float64)
    if array.shape != (0,) and not any(array.shape[-len(shape) :] == shape for shape in row_shapes):
        expected = " or ".join(f"(N, {', '.join(map(str, shape))})" for shape in row_shapes)
        raise ValueError(f"expected {name} of shape {expected}, got {array.shape}")
    return array.reshape(-1, *row_shapes[0])


def _as_points(quads: ArrayLike) -> np.ndarray:
    return _as_rows(quads, "quads", (4, 2), (8,))


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def boxes_to_quads(boxes: ArrayLike) -> np.ndarray:
    """Convert boxes (N, 5) to quadrilaterals (N, 8), clockwise on screen from the corner (-w/2, -h/2)."""
    x, y, w, h, angle = _as_rows(boxes, "boxes", (5,)).T[..., None]
    u, v = _UNIT_CORNERS[:, 0] * w, _UNIT_CORNERS[:, 1] * h
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([x + u * cos - v * sin, y + u * sin + v * cos], axis=-1).reshape(-1, 8)


def quads_to_boxes(quads: ArrayLike) -> np.ndarray:
    """Return the minimum-area rectangles (N, 5) of quads (N, 8), with w >= h and the angle in [-pi/2, pi/2)."""
    points = _as_points(quads)
    origin = points.mean(axis=1, keepdims=True)
    points = points - origin
    # The minimum-area rectangle has an edge along the convex hull, so only the six corner pairs are candidates.
    first, second = np.triu_indices(4, 1)
    edges = points[:, second] - points[:, first]
    angles = np.arctan2(edges[..., 1], edges[..., 0])
    cos, sin = np.cos(angles)[..., None], np.sin(angles)[..., None]
    x, y = points[:, None, :, 0], points[:, None, :, 1]
    u, v = x * cos + y * sin, y * cos - x * sin
    best = np.arange(len(points)), (np.ptp(u, axis=2) * np.ptp(v, axis=2)).argmin(axis=1)
    u, v, angle = u[best], v[best], angles[best]
    w, h = np.ptp(u, axis=1), np.ptp(v, axis=1)
    mid_u, mid_v = u.min(axis=1) + w / 2, v.min(axis=1) + h / 2
    cx = origin[:, 0, 0] + mid_u * np.cos(angle) - mid_v * np.sin(angle)
    cy = origin[:, 0, 1] + mid_u * np.sin(angle) + mid_v * np.cos(angle)
    angle = (np.where(w < h, angle + np.pi / 2, angle) + np.pi / 2) % np.pi - np.pi / 2
    return np.stack([cx, cy, np.maximum(w, h), np.minimum(w, h), angle], axis=1)


def quad_areas(quads: ArrayLike) -> np.ndarray:
    """Return the areas (N,) of simple quadrilaterals (N, 8) of either winding order."""
    points = _as_points(quads)
    return np.abs(_cross(points[:, 2] - points[:, 0], points[:, 3] - points[:, 1])) / 2


def quad_bounds(quads: ArrayLike) -> np.ndarray:
    """Return the axis-aligned bounds (N, 4) of quads (N, 8): left, top, right, bottom."""
    corners = np.ascontiguousarray(_as_points(quads).transpose(1, 0, 2))  # numpy reduces a leading axis much faster
    return np.concatenate([corners.min(axis=0), corners.max(axis=0)], axis=1)


def untangle(quads: ArrayLike) -> np.ndarray:
    """Return quads (N, 8) with the corners of self-intersecting ones reordered. Others are unchanged."""
    points = _as_points(quads).copy()
    edges = points.take(_NEXT_CORNER, axis=1) - points
    curvatures = _cross(edges, edges.take(_NEXT_CORNER, axis=1))
    if (curvatures * curvatures[:, :1] > 0).all():  # all are convex
        return points.reshape(-1, 8)

    def separates(start: int, end: int, first: int, second: int) -> np.ndarray:
        edge = points[:, end] - points[:, start]
        return (
            _cross(edge, points[:, first] - points[:, start]) * _cross(edge, points[:, second] - points[:, start]) < 0
        )

    for (a, b, c, d), order in (((0, 1, 2, 3), [0, 2, 1, 3]), ((1, 2, 3, 0), [0, 1, 3, 2])):
        crossed = separates(a, b, c, d) & separates(c, d, a, b)
        points[crossed] = points[crossed][:, order]
    return points.reshape(-1, 8)
