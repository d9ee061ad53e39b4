"""EXIF orientation: the mapping between a photo's stored pixels and the image that viewers display."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Orientation:
    """The displayed image is the stored image, transposed and then flipped."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def from_exif(cls, value: str) -> "Orientation":
        """Parse the EXIF Orientation tag. An invalid value gives the identity, as in viewers."""
        return cls(value in ("5", "6", "7", "8"), value in ("2", "3", "6", "7"), value in ("3", "4", "7", "8"))

    def transform_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Convert a stored size to the displayed size, or the reverse."""
        return (size[1], size[0]) if self.transpose else size

    def transform_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert a stored array (H, W, ...) to a contiguous displayed array."""
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return np.ascontiguousarray(pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1])

    def transform_quads(self, quads: np.ndarray, displayed_size: tuple[int, int]) -> np.ndarray:
        """Convert quads (N, 8) from stored to displayed coordinates."""
        points = quads.reshape(-1, 2)[:, :: -1 if self.transpose else 1]
        return np.where([self.flip_x, self.flip_y], displayed_size - points, points).reshape(-1, 8)

    def get_stored_window(
        self, window: tuple[int, int, int, int], displayed_size: tuple[int, int]
    ) -> tuple[int, int, int, int]:
        """Convert left, top, width and height from displayed to stored coordinates."""
        left, top, width, height = window
        left = displayed_size[0] - left - width if self.flip_x else left
        top = displayed_size[1] - top - height if self.flip_y else top
        return (top, left, height, width) if self.transpose else (left, top, width, height)
