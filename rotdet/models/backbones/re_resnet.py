"""ReResNet: a ResNet of rotation-equivariant layers. Its layers have the names of torchvision's."""

from collections.abc import Sequence

from torch import Tensor, nn

from rotdet.nn import GroupConv2d, InnerBatchNorm

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class Block(nn.Module):
    """A residual block. Each of ``layers`` is (channels, kernel size, stride)."""

    def __init__(self, in_channels: int, layers: Sequence[tuple[int, int, int]], orientations: int) -> None:
        super().__init__()
        self.depth, channels = len(layers), in_channels
        for index, (out_channels, kernel_size, stride) in enumerate(layers, 1):
            self.add_module(
                f"conv{index}", GroupConv2d(channels, out_channels, kernel_size, stride, orientations=orientations)
            )
            self.add_module(f"bn{index}", InnerBatchNorm(out_channels, orientations))
            self.add_module(f"act{index}", nn.ReLU(inplace=True) if index < self.depth else nn.Identity())
            channels = out_channels
        stride = max(stride for _, _, stride in layers)
        self.downsample = nn.Sequential()
        if stride > 1 or channels != in_channels:
            self.downsample.append(GroupConv2d(in_channels, channels, 1, stride, orientations=orientations))
            self.downsample.append(InnerBatchNorm(channels, orientations))

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to (B, C, H, W)."""
        y = x
        for index in range(1, self.depth + 1):
            for prefix in ("conv", "bn", "act"):
                y = getattr(self, f"{prefix}{index}")(y)
        return y.add_(self.downsample(x)).relu_()


class ReResNet(nn.Module):
    """A rotation-equivariant ResNet. width is the stem's channel count, and blocks overrides that of the depth."""

    def __init__(
        self,
        depth: int = 50,
        width: int = 64,
        orientations: int = 8,
        blocks: Sequence[int] | None = None,
        strides: Sequence[int] = (4, 8, 16, 32),
    ) -> None:
        super().__init__()
        self.strides, self.orientations = list(strides), orientations
        self.conv1 = GroupConv2d(3, width, 7, 2, orientations=orientations, lifting=True)
        self.bn1 = InnerBatchNorm(width, orientations)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.channels_by_stride: dict[int, int] = {}
        channels = width
        for index, count in enumerate((blocks or BLOCKS[depth])[: max(strides).bit_length() - 2]):
            stage_channels, stage = width << index, nn.Sequential()
            for stride in [2 if index else 1] + [1] * (count - 1):
                basic, bottleneck = (
                    [(stage_channels, 3, stride), (stage_channels, 3, 1)],
                    [(stage_channels, 1, 1), (stage_channels, 3, stride), (4 * stage_channels, 1, 1)],
                )
                layers = basic if depth < 50 else bottleneck
                stage.append(Block(channels, layers, orientations))
                channels = layers[-1][0]
            self.add_module(f"layer{index + 1}", stage)
            self.channels_by_stride[4 << index] = channels

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the feature maps of images (B, 3, H, W)."""
        x, feature_maps = self.maxpool(self.bn1(self.conv1(x)).relu_()), {}
        for index, stride in enumerate(self.channels_by_stride, 1):
            feature_maps[stride] = x = getattr(self, f"layer{index}")(x)
        return [feature_maps[stride] for stride in self.strides]
