"""Generates seeded synthetic aerial scenes, so that the pipeline runs without a download."""

from dataclasses import dataclass

import cv2
import numpy as np

from rotdet.geometry import boxes_to_quads, iou, quad_bounds
from rotdet.structures.dataset import Scene

Polygon = list[tuple[float, float]]  # points (u, v), each from -0.5 to 0.5 along a box's w and h
_SUBPIXEL_BITS = 4


def _create_rectangle(start: float, end: float, half_width: float = 0.5) -> Polygon:
    return [(start, -half_width), (end, -half_width), (end, half_width), (start, half_width)]


@dataclass(frozen=True)
class _ObjectStyle:
    length: tuple[float, float]  # pixels
    aspect: tuple[float, float]
    max_row_count: int
    colors: list[tuple[int, int, int]]
    body: Polygon
    details: list[tuple[Polygon, tuple[int, int, int]]]


_STYLES = {
    "small-vehicle": _ObjectStyle(
        (32, 44),
        (2.0, 2.4),
        4,
        [(200, 45, 40), (45, 80, 200), (225, 225, 225)],
        _create_rectangle(-0.5, 0.5),
        [(_create_rectangle(0.08, 0.28, 0.38), (25, 30, 45)), (_create_rectangle(-0.36, -0.24, 0.38), (25, 30, 45))],
    ),
    "large-vehicle": _ObjectStyle(
        (56, 80),
        (3.2, 4.5),
        4,
        [(230, 195, 60), (235, 140, 50), (220, 220, 205)],
        _create_rectangle(-0.5, 0.5),
        [(_create_rectangle(0.26, 0.5), (150, 45, 40)), (_create_rectangle(0.22, 0.26), (30, 30, 30))],
    ),
    "ship": _ObjectStyle(
        (76, 96),
        (4.0, 8.0),
        3,
        [(205, 215, 230), (140, 160, 195)],
        [*_create_rectangle(-0.5, 0.32)[:2], (0.5, 0), *_create_rectangle(-0.5, 0.32)[2:]],
        [(_create_rectangle(-0.4, -0.2, 0.3), (250, 250, 250)), (_create_rectangle(-0.12, 0.28, 0.2), (70, 60, 90))],
    ),
    "tennis-court": _ObjectStyle(
        (56, 84),
        (2.1, 2.3),
        2,
        [(235, 235, 235)],
        _create_rectangle(-0.5, 0.5),
        [
            (_create_rectangle(-0.46, -0.02, 0.42), (50, 140, 110)),
            (_create_rectangle(0.02, 0.46, 0.42), (50, 140, 110)),
        ],
    ),
}
CLASSES = list(_STYLES)


def generate_scene(name: str, size: int, rng: np.random.Generator) -> tuple[np.ndarray, Scene]:
    """Return RGB pixels (size, size, 3) and their labels: rows of adjacent objects at random angles, with clutter."""
    pixels = _draw_background(size, rng)
    boxes = np.empty((0, 5))
    labels: list[int] = []
    for _ in range(max(4, size * size // 9000)):
        label = int(rng.integers(len(CLASSES)))
        style = _STYLES[CLASSES[label]]
        row = _sample_box_row(style, size, rng)
        bounds = quad_bounds(boxes_to_quads(row))
        row = row[(bounds.min(axis=1) >= 0) & (bounds.max(axis=1) <= size)]
        if iou(row + np.array([0, 0, 6, 6, 0]), boxes).any():
            continue
        for box in row:
            _draw_object(pixels, style, box, rng)
        boxes, labels = np.concatenate([boxes, row]), labels + [label] * len(row)
    noisy = pixels * np.float32(rng.uniform(0.8, 1.1)) + 4 * rng.standard_normal((size, size, 1), np.float32)
    quads = boxes_to_quads(boxes).round(1)
    scene = Scene(name, quads, np.array(labels, np.int64), np.zeros(len(quads), np.int64), width=size, height=size)
    return noisy.clip(0, 255).astype(np.uint8), scene


def _sample_box_row(style: _ObjectStyle, size: int, rng: np.random.Generator) -> np.ndarray:
    length, angle = rng.uniform(*style.length), rng.uniform(-np.pi, np.pi)
    width = length / rng.uniform(*style.aspect)
    offsets = np.arange(rng.integers(1, style.max_row_count + 1)) * (width + rng.choice([0.0, 2.0, 4.0]))
    x, y = rng.uniform(0, size, 2)
    return np.stack(
        np.broadcast_arrays(x - offsets * np.sin(angle), y + offsets * np.cos(angle), length, width, angle), 1
    )


def _draw_background(size: int, rng: np.random.Generator) -> np.ndarray:
    cells = size // 64 + 2
    patches = rng.uniform(60, 120, 3) + rng.normal(0, 14, (cells, cells, 1)) + rng.normal(0, 6, (cells, cells, 3))
    pixels = cv2.resize(patches.clip(0, 255).astype(np.uint8), (size, size), interpolation=cv2.INTER_CUBIC)
    for _ in range(size * size // 12000):
        position, angle = rng.uniform(0, size, 2), rng.uniform(0, np.pi)
        shape = rng.integers(5)
        if shape == 0:  # a road
            _fill_polygon(
                pixels,
                np.array([*position, 600, rng.uniform(5, 22), angle]),
                _create_rectangle(-0.5, 0.5),
                rng.uniform(50, 150) * np.ones(3),
            )
        elif shape < 3:  # a roof
            _fill_polygon(
                pixels,
                np.array([*position, *rng.uniform(14, 60, 2), angle]),
                _create_rectangle(-0.5, 0.5),
                rng.uniform(70, 190, 3),
            )
        else:  # a tree
            cv2.circle(
                pixels,
                position.astype(int).tolist(),
                int(rng.integers(4, 16)),
                (35, int(rng.integers(60, 110)), 40),
                -1,
                cv2.LINE_AA,
            )
    return pixels


def _draw_object(pixels: np.ndarray, style: _ObjectStyle, box: np.ndarray, rng: np.random.Generator) -> None:
    _fill_polygon(pixels, box, style.body, np.array([30, 30, 35]))
    inner = box - [0, 0, 2.5, 2.5, 0]
    _fill_polygon(pixels, inner, style.body, rng.choice(style.colors) + rng.normal(0, 10, 3))
    for polygon, color in style.details:
        _fill_polygon(pixels, inner, polygon, np.array(color))


def _fill_polygon(pixels: np.ndarray, box: np.ndarray, polygon: Polygon, color: np.ndarray) -> None:
    cos, sin = np.cos(box[4]), np.sin(box[4])
    points = (np.array(polygon) * box[2:4]) @ [[cos, sin], [-sin, cos]] + box[:2] - 0.5
    fixed = np.rint(points * (1 << _SUBPIXEL_BITS)).astype(np.int32)
    cv2.fillConvexPoly(pixels, fixed, color.clip(0, 255).tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)
