"""Layers that are equivariant to N rotations of the image.

A field is N consecutive channels. Channel g is the response to channel 0's filter, rotated counter-clockwise on screen
by 2 pi g / N. Rotating the image therefore rotates each feature map and rolls each field's channels. ReLU and max
pooling act per channel and need no special form. Strided layers are exact on feature maps of odd size.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rotdet.nn.steerable import compute_steerable_basis


class GroupConv2d(nn.Module):
    """A convolution between fields, with "same" padding. If lifting, the inputs are scalar channels, such as RGB."""

    basis: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        bias: bool = False,
        orientations: int = 8,
        lifting: bool = False,
    ) -> None:
        super().__init__()
        if kernel_size % 2 == 0 or out_channels % orientations or (in_channels % orientations and not lifting):
            raise ValueError(
                f"kernel_size must be odd and channel counts multiples of orientations={orientations}, "
                f"got kernel_size={kernel_size}, in_channels={in_channels} and out_channels={out_channels}"
            )
        self.kernel_size, self.stride, self.padding = kernel_size, stride, kernel_size // 2
        self.orientations = orientations
        basis, stds = (
            torch.tensor(array, dtype=torch.float32)
            for array in compute_steerable_basis(kernel_size, orientations, lifting)
        )
        self.register_buffer("basis", basis, persistent=False)
        out_fields, in_fields = out_channels // orientations, in_channels // basis.shape[2]
        self.coefficients = nn.Parameter(torch.randn(out_fields, in_fields, len(basis)) * stds / math.sqrt(in_fields))
        self.bias = nn.Parameter(torch.zeros(out_fields)) if bias else None

    def expand_filters(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight (channels last) and bias of the equivalent nn.Conv2d."""
        kernel_size, orientations = self.kernel_size, self.orientations
        weight = torch.einsum("fib,bgst->fgtis", self.coefficients, self.basis)
        weight = weight.reshape(len(weight) * orientations, kernel_size, kernel_size, -1).permute(0, 3, 1, 2)
        return weight, None if self.bias is None else self.bias.repeat_interleave(orientations) / math.sqrt(
            orientations
        )

    def forward(self, x: Tensor) -> Tensor:
        """Convolve (B, in_channels, H, W) with the expanded filters."""
        return F.conv2d(x, *self.expand_filters(), self.stride, self.padding)


class InnerBatchNorm(nn.BatchNorm2d):
    """Batch norm whose statistics, scale and shift are shared by the channels of each field."""

    def __init__(self, channels: int, orientations: int = 8) -> None:
        super().__init__(channels // orientations)
        self.orientations = orientations

    def forward(self, x: Tensor) -> Tensor:
        """Normalize (B, C, H, W)."""
        if not self.training:
            shared = (getattr(self, name) for name in ("running_mean", "running_var", "weight", "bias"))
            mean, variance, scale, shift = (value.repeat_interleave(self.orientations) for value in shared)
            return F.batch_norm(x, mean, variance, scale, shift, eps=self.eps)
        if torch.compiler.is_compiling():  # the compiler picks its own layouts
            return super().forward(x.reshape(x.shape[0], self.num_features, -1, x.shape[3])).reshape(x.shape)
        # With orientations as extra pixels of a channels-last tensor, standard batch norm takes its fast path.
        batch, channels, height, width = x.shape
        regrouped = (
            x.permute(0, 2, 3, 1).reshape(batch, height * width, -1, self.orientations).transpose(2, 3).contiguous()
        )
        normalized = super().forward(regrouped.permute(0, 3, 1, 2))
        return normalized.permute(0, 2, 1, 3).reshape(batch, height, width, channels).permute(0, 3, 1, 2)


def upsample_symmetric(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Upsample each axis from m to 2m - 1 cells. Unlike nearest-neighbor, this commutes with 90-degree rotations."""
    return F.interpolate(x, size=size, mode="bilinear", align_corners=True)
