"""Sliding windows over a scene, and the filter that resizes them. Training and prediction both use this module."""

from collections.abc import Sequence

import numpy as np

from rotdet.config.data import WindowSettings
from rotdet.data.raster.images import FILL


def compute_window_origins(length: int, window_size: int, gap: int) -> list[int]:
    """Return origins at steps of window_size - gap. The last window is shifted back to end at length."""
    return [*range(0, length - window_size, max(window_size - gap, 1)), max(length - window_size, 0)]


def compute_windows(
    width: int, height: int, settings: WindowSettings, zoom: float | tuple[float, float] = 1.0
) -> np.ndarray:
    """Return windows (N, 4) in row-major order for each scale: left, top, width and height, in scene pixels.

    zoom scales the scene to the model's ground resolution, by one factor or by an (x, y) pair. A window extends past
    a scene that is smaller than it.
    """
    windows = []
    for scale in settings.scales:
        sizes, origins = [], []
        for length, axis_zoom in zip((width, height), np.broadcast_to(zoom, 2).tolist(), strict=True):
            sizes.append(max(1, int(settings.size / scale / axis_zoom)))
            origins.append(compute_window_origins(length, sizes[-1], int(settings.gap / scale / axis_zoom)))
        windows += [(left, top, *sizes) for top in origins[1] for left in origins[0]]
    return np.array(windows, np.int64)


def resize_window(crop: np.ndarray, window_size: Sequence[int], size: int) -> np.ndarray:
    """Resize a window's pixels (H, W, 3) by size / window_size on each axis, and return a new array.

    window_size is the window's width and height. crop is the part of the window inside the scene, so the result can
    be smaller than size x size. The filter is bilinear, preceded by a box filter for reductions of more than 2.
    """
    import cv2

    if tuple(window_size) == (size, size):
        return crop.copy()
    scales, factors = size / np.asarray(window_size), get_box_factors(window_size, size)
    width, height = np.maximum(np.rint(np.array(crop.shape[1::-1]) * scales), 1).astype(int)
    reduced = _apply_box_filter(crop, factors, np.zeros(2, int))
    if min(reduced.shape[:2]) == 1:  # OpenCV would round a side of one pixel down to zero
        reduced = cv2.copyMakeBorder(reduced, 0, 1, 0, 1, cv2.BORDER_REPLICATE)
    scale_x, scale_y = scales * factors
    resized = cv2.resize(reduced, None, fx=scale_x, fy=scale_y, interpolation=cv2.INTER_LINEAR)
    return np.ascontiguousarray(resized[:height, :width])


def warp_window(
    pixels: np.ndarray, origin: np.ndarray, window: np.ndarray, to_scene: np.ndarray, size: int
) -> np.ndarray:
    """Return an augmented window (size, size, 3), with the filter of resize_window.

    pixels is the part of the scene that starts at origin (x, y), and to_scene (3, 3) maps the output to the scene.
    """
    import cv2

    factors = get_box_factors(window[2:].tolist(), size)
    padding = (origin - window[:2]) % factors  # aligns the boxes with the window, as in resize_window
    matrix = to_scene[:2] / factors[:, None]
    # Labels measure from the image's corner, and OpenCV from the center of the first pixel.
    matrix[:, 2] += matrix[:, :2] @ [0.5, 0.5] - 0.5 - (origin - padding) / factors
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    reduced = _apply_box_filter(pixels, factors, padding)
    return cv2.warpAffine(reduced, matrix, (size, size), flags=flags, borderValue=FILL)


def get_box_factors(window_size: Sequence[int], size: int) -> np.ndarray:
    """Return the box filter's integer reduction for x and y, which leaves at most a factor of 2 to interpolate."""
    return np.array([length // size if length > 2 * size else 1 for length in window_size])


def _apply_box_filter(pixels: np.ndarray, factors: np.ndarray, leading_padding: np.ndarray) -> np.ndarray:
    """Average boxes of factors (x, y) pixels. Partial boxes at the edges are padded by replication."""
    import cv2

    if (factors == 1).all():
        return pixels
    left, top = leading_padding.tolist()
    right, bottom = (-(leading_padding + pixels.shape[1::-1]) % factors).tolist()
    if left or top or right or bottom:
        pixels = cv2.copyMakeBorder(pixels, top, bottom, left, right, cv2.BORDER_REPLICATE)
    return cv2.resize(pixels, (pixels.shape[1::-1] // factors).tolist(), interpolation=cv2.INTER_AREA)
