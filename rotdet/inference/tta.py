"""Test-time augmentation: flips and quarter rotations of a window, and their inverse for its boxes."""

import itertools
from typing import NamedTuple

import numpy as np


class TTATransform(NamedTuple):
    """A transposition, followed by flips."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def apply(self, windows: np.ndarray) -> np.ndarray:
        """Transform windows (B, H, W, 3)."""
        windows = windows.swapaxes(1, 2) if self.transpose else windows
        return np.flip(windows, (2,) * self.flip_x + (1,) * self.flip_y).copy() if any(self) else windows

    def invert_boxes(self, boxes: np.ndarray, height: int, width: int) -> np.ndarray:
        """Map boxes (N, 5) from a transformed window of this size back to the original window."""
        x, y, w, h, angle = boxes.T
        if self.flip_x:
            x, angle = width - x, -angle
        if self.flip_y:
            y, angle = height - y, -angle
        if self.transpose:
            x, y, angle = y, x, np.pi / 2 - angle
        return np.stack([x, y, w, h, angle], axis=1)


def list_transforms(flips: bool, turns: bool) -> list[TTATransform]:
    """Return one, four or eight transforms. An even number of transpositions and flips is a rotation."""
    transforms = itertools.starmap(TTATransform, itertools.product((False, True), repeat=3))
    return [
        transform
        for transform in transforms
        if not any(transform) or (flips and (turns or not transform.transpose)) or (turns and sum(transform) % 2 == 0)
    ]
