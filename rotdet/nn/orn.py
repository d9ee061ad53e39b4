"""Oriented Response Networks (Zhou et al., 2017): active rotating filters and invariant encodings.

Channel ``R * f + r`` is the response of filter f rotated clockwise on screen by 2 pi r / R.
"""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_RING = (0, 1, 2, 5, 8, 7, 6, 3)  # the outer taps of a 3 x 3 kernel, clockwise from the top left


def _compute_ring_rotation(shift: int) -> Tensor:
    """Return the permutation matrix (9, 9) that shifts the outer taps by shift * 45 degrees."""
    source = torch.arange(9)
    source[list(_RING)] = torch.tensor(_RING).roll(shift)
    return torch.eye(9, dtype=torch.float64)[source]


def _compute_bilinear_rotation(rows: int, columns: int, square_size: int, angle: float) -> Tensor:
    """Return the matrix (square_size ** 2, rows * columns) that rotates a kernel centered in a square."""

    def get_offsets(height: int, width: int) -> Tensor:
        ys, xs = (torch.arange(count, dtype=torch.float64) - (count - 1) / 2 for count in (height, width))
        return torch.cartesian_prod(ys, xs).flip(1)

    cos, sin = math.cos(angle), math.sin(angle)
    sample_points = get_offsets(square_size, square_size) @ torch.tensor([[cos, -sin], [sin, cos]], dtype=torch.float64)
    return (1 - (sample_points[:, None] - get_offsets(rows, columns)).abs()).clamp(min=0).prod(dim=2)


def _compute_orientation_shift(orientations: int, angle: float) -> Tensor:
    """Return the matrix (N, N) that shifts N orientations by angle in the Fourier domain. Integer steps are a roll."""
    phases = torch.arange(orientations, dtype=torch.float64) * 2 * math.pi / orientations
    frequencies = torch.arange(orientations) - orientations // 2
    return torch.cos((phases[:, None] - phases - angle)[..., None] * frequencies).mean(dim=2)


class ORConv2d(nn.Module):
    """Active rotating filters, from in_features * orientations channels to out_features * rotations.

    ``mode`` selects how a filter is rotated. "index" shifts the outer taps of a 3 x 3 kernel, as S2A-Net does;
    "bilinear" resamples a kernel of any size. They agree at multiples of 90 degrees. The default is "index" where that
    is defined. A non-square kernel is padded to a square. ``bias_per_rotation`` is the form of published weights; it
    breaks equivariance.
    """

    rotation_matrices: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | tuple[int, int] = 3,
        orientations: int = 1,
        rotations: int = 8,
        stride: int = 1,
        padding: int = 0,
        bias: bool = True,
        bias_per_rotation: bool = False,
        mode: Literal["index", "bilinear"] | None = None,
    ) -> None:
        super().__init__()
        rows, columns = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
        indexable = (rows, columns) == (3, 3) and 8 % rotations == 0
        if mode not in (None, "bilinear") and not (mode == "index" and (indexable or rows == columns == 1)):
            raise ValueError("mode must be 'bilinear', or 'index' with a 3 x 3 kernel and 1, 2, 4 or 8 rotations")
        self.square_size, self.rotations, self.stride, self.padding = max(rows, columns), rotations, stride, padding
        rotation_matrices = []
        for step in range(rotations):
            angle = 2 * math.pi * step / rotations
            by_index = indexable and mode != "bilinear"
            in_plane = (
                _compute_ring_rotation(8 * step // rotations)
                if by_index
                else _compute_bilinear_rotation(rows, columns, self.square_size, angle)
            )
            rotation_matrices.append(torch.kron(_compute_orientation_shift(orientations, angle), in_plane))
        # Rounding makes the permutations among these matrices exact.
        self.register_buffer(
            "rotation_matrices", torch.stack(rotation_matrices).round(decimals=12).float(), persistent=False
        )
        weight = torch.randn(out_features, in_features, orientations, rows, columns)
        self.weight = nn.Parameter(weight * math.sqrt(2 / weight[0].numel()))
        self.bias = nn.Parameter(torch.zeros(out_features * (rotations if bias_per_rotation else 1))) if bias else None

    def expand_filters(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias of the equivalent nn.Conv2d."""
        rotated = torch.einsum("rts,ois->orit", self.rotation_matrices, self.weight.flatten(2))
        weight = rotated.reshape(len(self.weight) * self.rotations, -1, self.square_size, self.square_size)
        return weight, None if self.bias is None else self.bias.repeat_interleave(len(weight) // len(self.bias))

    def forward(self, x: Tensor) -> Tensor:
        """Convolve (B, in_features * orientations, H, W) with every rotation of the filters."""
        return F.conv2d(x, *self.expand_filters(), self.stride, self.padding)


class ORPooling(nn.Module):
    """Max pooling over the rotations of each feature."""

    def __init__(self, rotations: int = 8) -> None:
        super().__init__()
        self.rotations = rotations

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, F * R, H, W) to (B, F, H, W)."""
        # Reducing the last axis preserves the channels-last layout.
        return x.movedim(1, -1).unflatten(-1, (-1, self.rotations)).amax(dim=-1).movedim(-1, 1)


class ORAlign(nn.Module):
    """Rolls each feature's responses so that the maximum comes first, at every position."""

    def __init__(self, rotations: int = 8) -> None:
        super().__init__()
        self.rotations = rotations

    def forward(self, x: Tensor) -> Tensor:
        """Align (B, F * R, H, W), keeping its shape."""
        responses = x.movedim(1, -1).unflatten(-1, (-1, self.rotations))
        max_index = responses.argmax(dim=-1, keepdim=True)
        source = (max_index + torch.arange(self.rotations, device=x.device)) % self.rotations
        return responses.gather(-1, source).flatten(-2).movedim(-1, 1)
