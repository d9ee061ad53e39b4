"""Draws boxes onto images."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from rotdet.data.raster.images import write_image
from rotdet.data.raster.reader import Raster
from rotdet.structures.detections import Detections
from rotdet.utils.fonts import select_font

_LINE_HEIGHT, _MARGIN, _MAX_FILE_SIZE = 20, 6, 4096


def get_class_color(label: int) -> tuple[int, ...]:
    """Return RGB. Hues are a golden angle apart, so that any number of classes stay distinct."""
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb((0.15 + 0.618 * label) % 1, 0.85, 1))


def draw_objects(
    pixels: np.ndarray, quads: np.ndarray, labels: np.ndarray, classes: Sequence[str], caption: str = ""
) -> np.ndarray:
    """Return a copy of the pixels with the quadrilaterals (N, 8) outlined, and a legend below."""
    image = pixels.copy()
    for quad, label in zip(quads, labels.tolist(), strict=True):
        points = np.rint((quad.reshape(4, 2) - 0.5) * 16).astype(np.int32)
        cv2.polylines(image, [points], True, get_class_color(label), 2, cv2.LINE_AA, shift=4)
    entries: list[tuple[str, tuple[int, ...] | None]] = [
        (classes[label], get_class_color(label)) for label in np.unique(labels).tolist()
    ]
    return append_legend(image, entries + [(word, None) for word in caption.split()], background=24)


def append_legend(
    pixels: np.ndarray, entries: Sequence[tuple[str, tuple[int, ...] | None]], background: int
) -> np.ndarray:
    """Return the pixels with as many lines below as the entries need. An entry is a text and its color, if any."""
    items, x, y = [], _MARGIN, 4
    for name, color in entries:
        text, font = select_font(name)
        width = round(font.getlength(text)) + (2 * _LINE_HEIGHT if color else _MARGIN)
        if x + width > pixels.shape[1] and x > _MARGIN:
            x, y = _MARGIN, y + _LINE_HEIGHT
        items.append((x, y, text, font, color))
        x += width
    legend = Image.new("RGB", (pixels.shape[1], y + _LINE_HEIGHT), (background,) * 3)
    canvas = ImageDraw.Draw(legend)
    for x, y, text, font, color in items:
        if color:
            canvas.rectangle((x, y + 3, x + 12, y + 13), color)
        canvas.text((x + _LINE_HEIGHT * bool(color), y), text, (255 - background,) * 3, font)
    return np.concatenate([pixels, np.asarray(legend)])


def draw_detections(detections: Detections, max_size: int, caption: str = "") -> np.ndarray:
    """Return the source image, reduced to at most max_size pixels, with the detections drawn."""
    if (source := detections.source) is None:
        raise ValueError("only the detections that a Detector returns have an image to draw on")
    if isinstance(source.content, Path):
        with Raster(source.content, source.imagery) as raster:
            pixels, scale = raster.read_overview(max_size)
    else:
        scale = min(1, max_size / max(source.content.shape[:2]))
        size = [max(1, round(scale * length)) for length in source.content.shape[1::-1]]
        pixels = cv2.resize(source.content, size, interpolation=cv2.INTER_AREA)
    return draw_objects(pixels, detections.quads * scale, detections.labels, detections.classes, caption)


def plot_detections(detections: Detections, max_size: int) -> Image.Image:
    """Return ``draw_detections`` as an image that a notebook displays."""
    return Image.fromarray(draw_detections(detections, max_size))


def write_visualizations(scenes: Sequence[Detections], directory: Path) -> None:
    """Write ``SCENE.jpg`` for each scene."""
    for detections in scenes:
        write_image(directory / f"{detections.get_scene_name()}.jpg", draw_detections(detections, _MAX_FILE_SIZE))
