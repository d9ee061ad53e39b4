"""Converts run-length encoded (RLE) masks to quadrilaterals."""

import warnings
from typing import Any

import numpy as np

from rotdet.data.formats.label_file import polygon_to_quad

_MAX_MASK_PIXELS = 1 << 31


def rle_to_quad(rle: dict[str, Any]) -> list[float]:
    """Return the minimum-area rectangle around a COCO RLE mask, compressed or not."""
    from pycocotools import mask as coco_mask

    height, width = map(int, rle["size"])
    counts = rle["counts"]
    if min(height, width) < 1 or height * width > _MAX_MASK_PIXELS:
        raise ValueError(f"a mask must have 1 to {_MAX_MASK_PIXELS:,} pixels, got {width} x {height}")
    rle = {"size": [height, width], "counts": counts}
    if not isinstance(counts, str):
        if min(counts) < 0 or sum(counts) > height * width:
            raise ValueError(f"the mask's run lengths do not fit its size, {width} x {height}")
        rle = coco_mask.frPyObjects(rle, height, width)
    left, top, box_width, box_height = map(int, coco_mask.toBbox(rle))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        crop = coco_mask.decode(rle)[top : top + box_height, left : left + box_width] != 0
    # pycocotools leaves the pixels after the last run uninitialized.
    if not crop.any() or np.count_nonzero(crop) != coco_mask.area(rle):
        raise ValueError(f"the mask is empty, or its run lengths do not fill its size, {width} x {height}")
    # Only the first and last pixel of each column can be on the convex hull.
    columns = np.flatnonzero(crop.any(axis=0))
    tops, bottoms = crop.argmax(axis=0)[columns], len(crop) - crop[::-1].argmax(axis=0)[columns]
    corners = [np.column_stack([columns + left + offset, rows + top]) for offset in (0, 1) for rows in (tops, bottoms)]
    return polygon_to_quad(np.concatenate(corners))
