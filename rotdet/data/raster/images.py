"""Image file suffixes, the padding color, and image encoding."""

from pathlib import Path

import numpy as np

from rotdet.utils.atomic import write_atomically

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".jp2")
# ImageNet's mean color. The models normalize it to about zero, which equals their zero padding.
FILL = (124, 116, 104)


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    """Encode RGB uint8 pixels in the format that suffix names."""
    import cv2

    return cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write RGB uint8 pixels atomically, in the format of path's suffix."""
    write_atomically(path, encode_image(pixels, path.suffix))
