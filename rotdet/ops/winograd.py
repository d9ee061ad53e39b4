"""3 x 3 convolutions on the CPU by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

A feature map is split into tiles of 4 x 4 outputs. A tile transforms to 36 points, with one filter matrix per point.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rotdet.geometry.native import MapShape, WinogradTiles
from rotdet.ops import onednn
from rotdet.ops.dispatch import allocate_feature_maps, as_channels_last, launch_kernel

_POINTS, _LANES, _MIN_CHANNELS = 36, 8, 64
_CHUNK_VALUES = 1 << 16  # tiles times channels between matrix products, so that they stay in the cache
_FILTER_TRANSFORM = (
    torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]).double() / 24
)
_TAPS_TO_POINTS = torch.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM).float()


def _count_tiles(x: Tensor) -> int:
    return x.shape[0] * -(-x.shape[2] // 4) * -(-x.shape[3] // 4)


def should_use_winograd(x: Tensor, weight: Tensor, weight_is_cached: bool) -> bool:
    """Return True if Winograd is expected to be faster than direct convolution for x and weight.

    If weight_is_cached is False, the minimum tile count is 4x higher.
    """
    channel_counts = weight.shape[:2]
    is_supported = weight.shape[2:] == (3, 3) and all(
        count >= _MIN_CHANNELS and count % _LANES == 0 for count in channel_counts
    )
    return is_supported and _count_tiles(x) >= max(channel_counts) // (4 if weight_is_cached else 1)


def _transform_chunks(x: Tensor, chunk_size: int, gradient: bool = False) -> Iterator[tuple[int, Tensor]]:
    """Yield the index of each chunk's first tile, and its points as channels-last (1, 36 * C, tiles, 1)."""
    pixels, total = as_channels_last(x), _count_tiles(x)
    buffer = x.new_empty((1, min(chunk_size, total), 1, _POINTS * x.shape[1]))
    for first in range(0, total, chunk_size):
        job = WinogradTiles(MapShape(*pixels.shape), first, min(chunk_size, total - first))
        launch_kernel("winograd_to_tiles", x.device, job, pixels, buffer, gradient)
        yield first, buffer[:, : job.count].permute(0, 3, 1, 2)


def _get_chunk_size(x: Tensor, out_channels: int) -> int:
    """Return the number of tiles per chunk, chosen so that all chunks have about the same size."""
    total = _count_tiles(x)
    return -(-total // -(-total * max(x.shape[1], out_channels) // _CHUNK_VALUES))


class Filters:
    """A weight (O, C, 3, 3) in the Winograd domain."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.out_channels = weight.detach(), len(weight)
        self._packed: dict[bytes, Tensor] = {}

    def _get_packed_weight(self, input_shape: tuple[int, ...]) -> Tensor:
        """Keep a copy for each layout in use: converting between two can take 30 times as long as the product."""
        shape = _POINTS * self.out_channels, self.weight.shape[1], 1, 1
        layout = onednn.get_weight_layout(shape, _POINTS, input_shape, torch.get_num_threads())
        if layout not in self._packed:
            points = _TAPS_TO_POINTS @ self.weight.permute(2, 3, 0, 1).reshape(9, -1)
            self._packed[layout] = onednn.pack_weight(points.view(shape), _POINTS, input_shape)
        return self._packed[layout]

    def __call__(self, x: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
        """Convolve x (B, C, H, W) with stride 1 and padding 1, with no gradient."""
        out = allocate_feature_maps(x, len(x), self.out_channels, *x.shape[2:])
        for first, points in _transform_chunks(x, _get_chunk_size(x, self.out_channels)):
            job = WinogradTiles(MapShape(len(x), *x.shape[2:], self.out_channels), first, points.shape[2])
            products = as_channels_last(onednn.convolve(points, self._get_packed_weight(points.shape), groups=_POINTS))
            launch_kernel("winograd_from_tiles", x.device, job, out, products, bias, relu)
        return out


def _compute_weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    channels, chunk_size = x.shape[1], _get_chunk_size(x, grad.shape[1])
    total = x.new_zeros((_POINTS * grad.shape[1], channels, 1, 1))
    # Dilation has no effect on a 1 x 1 kernel, but without it single-threaded torch does not use oneDNN.
    geometry = None, (1, 1), (0, 0), (2, 2), False, (0, 0), _POINTS, (False, True, False)
    for (_, points), (_, gradients) in zip(
        _transform_chunks(x, chunk_size), _transform_chunks(grad, chunk_size, gradient=True), strict=True
    ):
        total += torch.ops.aten.convolution_backward(gradients, points, total, *geometry)[1]
    return (_TAPS_TO_POINTS.T @ total.view(_POINTS, -1)).view(3, 3, -1, channels).permute(2, 3, 0, 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return Filters(weight)(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        return (
            Filters(weight.flip(2, 3).transpose(0, 1))(grad) if needs_grad[0] else None,
            _compute_weight_gradient(x, grad) if needs_grad[1] else None,
            as_channels_last(grad).flatten(0, 2).sum(dim=0) if needs_grad[2] else None,
        )


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.conv2d`` with padding 1, for float32 on the CPU and a weight that ``should_use_winograd`` accepts."""
    return _Convolution.apply(x, weight, bias)
