"""Anchors on the cells of a feature pyramid, ordered by level, row, column and shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AnchorGenerator:
    """Creates the anchors of each pyramid level. There is no half-cell offset."""

    strides: Sequence[int]
    scales: Sequence[float]  # the size of a square anchor, in strides
    ratios: Sequence[float] = (1.0,)  # h / w
    angle: float = 0.0

    @property
    def anchors_per_cell(self) -> int:
        """The number of shapes at each cell."""
        return len(self.ratios) * len(self.scales)

    def __call__(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """Return anchors (B, H * W * anchors_per_cell, 5) for each feature map (B, C, H, W)."""
        levels = []
        for x, stride in zip(feature_maps, self.strides, strict=True):
            height, width = x.shape[2:]
            # Filled on the device: a tensor built from a list would be copied from the host.
            anchors = x.new_full((height, width, self.anchors_per_cell, 5), self.angle, dtype=torch.float32)
            anchors[..., 0] = torch.arange(width, device=x.device)[:, None] * stride
            anchors[..., 1] = torch.arange(height, device=x.device)[:, None, None] * stride
            for index, (ratio, scale) in enumerate((ratio, scale) for ratio in self.ratios for scale in self.scales):
                anchors[:, :, index, 2].fill_(stride * scale / math.sqrt(ratio))
                anchors[:, :, index, 3].fill_(stride * scale * math.sqrt(ratio))
            levels.append(anchors.view(1, -1, 5).expand(x.shape[0], -1, -1))
        return levels


def mask_anchors_on_image(anchors: Tensor, image_sizes: Tensor) -> Tensor:
    """Return (B, N): whether each anchor (B, N, 5) is centered on its image, padded to a multiple of 32."""
    height, width = ((image_sizes / 32).ceil() * 32)[:, None].unbind(-1)
    return (anchors[..., 0] < width) & (anchors[..., 1] < height)
