"""IoU and NMS on numpy arrays of boxes ``(N, 5)`` or quadrilaterals ``(N, 8)``, in float64."""

import numpy as np
from numpy.typing import ArrayLike

from rotdet.geometry import native
from rotdet.geometry.boxes import quad_areas
from rotdet.utils.parallel import get_cpu_count

_MIN_PARALLEL_SHAPES = 2000  # for fewer, waking the thread pool costs more than it saves


def _as_shapes(values: ArrayLike) -> np.ndarray:
    shapes = np.ascontiguousarray(values, dtype=np.float64)
    if shapes.ndim != 2 or shapes.shape[1] not in (5, 8):
        raise ValueError(f"expected boxes (N, 5) or quadrilaterals (N, 8), got {shapes.shape}")
    return shapes


def _call_kernel(name: str, *arguments: object, is_small: bool = False) -> None:
    pointers = (value.ctypes.data if isinstance(value, np.ndarray) else value for value in arguments)
    native.load_cpu_kernels().call(name, *pointers, context=1 if is_small else get_cpu_count())


def _compute_aligned_iou(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if a.shape != b.shape:
        raise ValueError(f"aligned=True requires equal shapes, got {a.shape} and {b.shape}")
    ious, intersections = np.empty(len(a)), np.empty(len(a))
    _call_kernel("iou_aligned", a.shape[1], a, b, len(a), ious, intersections)
    return ious, intersections


def iou(a: ArrayLike, b: ArrayLike, aligned: bool = False) -> np.ndarray:
    """Return the IoU matrix (N, M), or (N,) if aligned. A shape with zero area or a non-finite value has IoU 0."""
    a, b = _as_shapes(a), _as_shapes(b)
    if aligned:
        return _compute_aligned_iou(a, b)[0]
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"cannot compare boxes with quadrilaterals: {a.shape} and {b.shape}")
    out, is_small = np.empty((len(a), len(b))), len(a) + len(b) < _MIN_PARALLEL_SHAPES
    _call_kernel("iou_matrix", a.shape[1], a, len(a), b, len(b), out, native.FLOAT64, is_small=is_small)
    return out


def visible_fraction(quads: ArrayLike, windows: ArrayLike) -> np.ndarray:
    """Return the fraction (N,) of each quad's area inside its window, (N, 4) or (4,): left, top, right, bottom."""
    quads = _as_shapes(quads)
    corners = np.broadcast_to(np.asarray(windows)[..., [0, 1, 2, 1, 2, 3, 0, 3]], quads.shape)
    intersections = _compute_aligned_iou(quads, _as_shapes(corners))[1]
    return np.round(intersections / np.maximum(quad_areas(quads), 1e-300), 8)


def argsort_descending(scores: np.ndarray) -> np.ndarray:
    """Return the indices that sort scores in descending order. The sort is stable, and NaN is last."""
    if scores.dtype != np.float32:
        return np.argsort(-scores.astype(np.float64), kind="stable")
    # Sorting score and index as one integer is vectorized, and ten times faster than a stable argsort.
    bits = np.where(np.isnan(scores), np.float32(np.nan), 0 - scores).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(len(scores))
    keys.sort()
    return keys & 0xFFFFFFFF


def nms(shapes: ArrayLike, scores: ArrayLike, iou_threshold: float, labels: ArrayLike | None = None) -> np.ndarray:
    """Return the indices kept by greedy NMS within each label, in descending order of score.

    A shape is suppressed if its IoU with a kept shape exceeds iou_threshold. A tie keeps the lower index.
    """
    shapes, scores = _as_shapes(shapes), np.asarray(scores)
    labels = None if labels is None else np.ascontiguousarray(labels, dtype=np.int64)
    if scores.shape != (len(shapes),) or (labels is not None and labels.shape != scores.shape):
        raise ValueError(f"expected one score and one label for each of {len(shapes)} shapes")
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, got {iou_threshold}")
    order, keep = argsort_descending(scores), np.empty(len(shapes), dtype=bool)
    _call_kernel("nms", shapes.shape[1], shapes, labels, order, len(shapes), iou_threshold, keep)
    return order[keep]
