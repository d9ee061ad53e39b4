"""The feature pyramid: an FPN, or on an equivariant backbone a ReFPN."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rotdet.config.model import CommonSettings
from rotdet.nn import GroupConv2d, upsample_symmetric


class FeaturePyramid(nn.Module):
    """A feature pyramid network.

    The levels beyond the backbone's are strided convolutions of its last feature map, with no ReLU between. For a
    two-stage detector they are every second cell of the previous level instead.
    """

    def __init__(self, in_channels: Sequence[int], settings: CommonSettings) -> None:
        super().__init__()
        channels, self.symmetric, self.subsamples = (
            settings.channels,
            settings.exactly_equivariant,
            settings.IS_TWO_STAGE,
        )
        self.laterals = nn.ModuleList(_create_conv(count, 1, 1, settings) for count in in_channels)
        self.outputs = nn.ModuleList(_create_conv(channels, 3, 1, settings) for _ in in_channels)
        self.extras = nn.ModuleList(
            nn.MaxPool2d(1, 2)
            if self.subsamples
            else _create_conv(channels if index else in_channels[-1], 3, 2, settings)
            for index in range(len(settings.strides) - len(in_channels))
        )

    def forward(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """Return a feature map for each of the settings' strides."""
        merged = [lateral(x) for lateral, x in zip(self.laterals, feature_maps, strict=True)]
        upsample = upsample_symmetric if self.symmetric else F.interpolate
        for level in reversed(range(len(merged) - 1)):
            merged[level] += upsample(merged[level + 1], merged[level].shape[2:])
        pyramid = [output(x) for output, x in zip(self.outputs, merged, strict=True)]
        coarsest = pyramid[-1] if self.subsamples else feature_maps[-1]
        for extra in self.extras:
            coarsest = extra(coarsest)
            pyramid.append(coarsest)
        return pyramid


def _create_conv(in_channels: int, kernel_size: int, stride: int, settings: CommonSettings) -> nn.Module:
    if settings.equivariant:
        return GroupConv2d(
            in_channels, settings.channels, kernel_size, stride, bias=True, orientations=settings.orientations
        )
    layer = nn.Conv2d(in_channels, settings.channels, kernel_size, stride, kernel_size // 2)
    nn.init.xavier_uniform_(layer.weight)
    layer.bias = nn.Parameter(torch.zeros(settings.channels))
    return layer.to(memory_format=torch.channels_last)
