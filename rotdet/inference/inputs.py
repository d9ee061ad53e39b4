"""Opens whatever a Detector is called with: a path, an array, a PIL image or a tensor."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rotdet.config.imagery import Imagery
from rotdet.structures.detections import ImageSource
from rotdet.structures.names import repair_encoding
from rotdet.utils.errors import InputError


@dataclass
class OpenScene:
    """An image whose windows can be read."""

    source: ImageSource
    width: int
    height: int
    zoom: tuple[float, float]  # of x and y, to square pixels at the model's ground resolution
    read: Callable[[tuple[int, int, int, int]], np.ndarray]  # left, top, width, height -> RGB uint8

    @property
    def stretch(self) -> np.ndarray:
        """The factors for x and y that make the pixels square and keep their area."""
        return np.sqrt(np.divide(self.zoom, self.zoom[::-1]))


def open_scene(image: Any, imagery: Imagery, name: str | None = None) -> OpenScene:
    """Open an image. A small file is decoded now, and a large one as its windows are read."""
    if not isinstance(image, str | os.PathLike):
        pixels = convert_to_pixels(image)
        return _wrap_pixels(ImageSource(name or "image", pixels), pixels, (1.0, 1.0))
    from rotdet.data.raster.reader import Raster

    if "://" in str(image):
        raise InputError(f"{image} is a URL, and only local files are read; download it first")
    path = Path(image).expanduser()
    raster, source = Raster(path, imagery), ImageSource(name or repair_encoding(path.stem), path.absolute(), imagery)
    zoom = imagery.get_axis_zoom(path, raster.metres_per_pixel, raster.pixel_aspect)
    if not raster.fits_in_memory:
        return OpenScene(source, raster.width, raster.height, zoom, raster.read)
    with raster:
        return _wrap_pixels(source, raster.read(), zoom)


def _wrap_pixels(source: ImageSource, pixels: np.ndarray, zoom: tuple[float, float]) -> OpenScene:
    def read(window: tuple[int, int, int, int]) -> np.ndarray:
        left, top, width, height = window
        return pixels[top : top + height, left : left + width]

    return OpenScene(source, pixels.shape[1], pixels.shape[0], zoom, read)


def convert_to_pixels(image: Any) -> np.ndarray:
    """Return RGB uint8 (H, W, 3). Gray is repeated, and transparent pixels become black, as in a file."""
    if hasattr(image, "getbands"):  # PIL
        is_deep = image.mode.startswith(("I", "F"))
        image = np.asarray(image if is_deep else image.convert("RGBA" if image.has_transparency_data else "RGB"))
    elif hasattr(image, "detach"):  # torch
        image = _convert_tensor(image)
    if not isinstance(image, np.ndarray):
        raise TypeError(f"expected a path, an array, a PIL image or a tensor, got {type(image).__name__}")
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)) or not image.size:
        raise ValueError(f"expected RGB uint8 pixels (H, W, 3), got {image.dtype} {image.shape}")
    if image.shape[2:] == (4,):
        return image[..., :3] * (image[..., 3:] > 0)
    return np.broadcast_to(image.reshape(*image.shape[:2], -1), (*image.shape[:2], 3))


def _convert_tensor(tensor: Any) -> np.ndarray:
    """torchvision's convention: (C, H, W), as uint8 or as floats in 0..1."""
    if tensor.ndim != 3 or len(tensor) not in (1, 3, 4):
        raise ValueError(f"expected a tensor (3, H, W), got {tuple(tensor.shape)}")
    tensor = tensor.detach().cpu().permute(1, 2, 0)
    if tensor.is_floating_point():
        if not (tensor.min() >= 0 and tensor.max() <= 1):
            raise ValueError(f"a float tensor must hold values in 0..1, got {tensor.min():g} to {tensor.max():g}")
        tensor = (tensor.float() * 255).round().byte()
    return tensor.numpy()
