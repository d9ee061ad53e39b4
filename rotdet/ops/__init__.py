"""The compiled kernels as torch operators."""

from rotdet.ops.align_conv import align_conv
from rotdet.ops.overlap import (
    BACKGROUND,
    IGNORED,
    assign_max_iou,
    box_iou_rotated,
    nms_horizontal_mask,
    nms_quads,
    nms_rotated,
    quad_iou,
)
from rotdet.ops.roi_align import multilevel_roi_align, riroi_align, roi_align_rotated

__all__ = [
    "BACKGROUND",
    "IGNORED",
    "align_conv",
    "assign_max_iou",
    "box_iou_rotated",
    "multilevel_roi_align",
    "nms_horizontal_mask",
    "nms_quads",
    "nms_rotated",
    "quad_iou",
    "riroi_align",
    "roi_align_rotated",
]
