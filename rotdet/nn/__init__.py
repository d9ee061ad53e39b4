"""Layers for oriented detection."""

from rotdet.nn.alignment import AlignConv, DeformConv
from rotdet.nn.equivariant import GroupConv2d, InnerBatchNorm, upsample_symmetric
from rotdet.nn.orn import ORAlign, ORConv2d, ORPooling

__all__ = [
    "AlignConv",
    "DeformConv",
    "GroupConv2d",
    "InnerBatchNorm",
    "ORAlign",
    "ORConv2d",
    "ORPooling",
    "upsample_symmetric",
]
