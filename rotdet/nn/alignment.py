"""Convolutions whose sampling locations depend on each cell's box, or on learned offsets."""

import torch
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from rotdet.ops import align_conv


class AlignConv(nn.Module):
    """S2A-Net's alignment layer: ``ops.align_conv``, then a ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.01 * torch.randn(out_channels, in_channels, kernel_size, kernel_size))

    def forward(self, x: Tensor, anchors: Tensor, stride: float) -> Tensor:
        """Map x (B, C, H, W) and anchors (B, H, W, 5) in image pixels to (B, O, H, W)."""
        return align_conv(x, anchors, self.weight, stride).relu_()


class DeformConv(nn.Module):
    """A 3 x 3 deformable convolution that predicts its offsets from its input. No bias or activation."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.01 * torch.randn(out_channels, in_channels, 3, 3))
        self.offsets = nn.Conv2d(in_channels, 18, 1, bias=False)
        nn.init.normal_(self.offsets.weight, std=0.1)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, in_channels, H, W) to (B, out_channels, H, W)."""
        return deform_conv2d(x, self.offsets(x), self.weight, padding=(1, 1))
