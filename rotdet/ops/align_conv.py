"""AlignConv: a convolution that samples its taps from each cell's rotated box."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rotdet.geometry.native import AlignTaps, MapShape
from rotdet.ops.dispatch import (
    DTYPES,
    allocate_feature_maps,
    as_channels_last,
    as_float64,
    call_with_tangents,
    check_tensor,
    get_accumulator_dtype,
    launch_kernel,
    operator,
)
from rotdet.ops.onednn import multiply_transposed

# Samples per matrix product: few enough for a CPU's cache, and enough to saturate a GPU.
_CPU_CHUNK, _GPU_CHUNK = 1 << 21, 1 << 27


def align_conv(x: Tensor, anchors: Tensor, weight: Tensor, stride: float) -> Tensor:
    """x (B, C, H, W), anchors (B, H, W, 5) in image pixels, weight (O, C, k, k) -> (B, O, H, W), channels last.

    Taps lie w/k and h/k apart and are read bilinearly, with zeros outside x. There is no bias or
    activation, and no gradient for the anchors. ``stride`` is the size of a cell in pixels.
    """
    check_tensor("x", x, ("B", "C", "H", "W"), x)
    check_tensor("anchors", anchors, (x.shape[0], x.shape[2], x.shape[3], 5), x)
    check_tensor("weight", weight, ("O", x.shape[1], "k", "k"), x)
    if weight.shape[2] != weight.shape[3] or not stride > 0:
        raise ValueError(
            f"weight must have a square kernel and stride must be > 0, got {tuple(weight.shape)} and {stride}"
        )
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
    if weight.dtype != x.dtype:
        raise TypeError(f"weight is {weight.dtype}, but x is {x.dtype}")

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        return _align_conv(x, anchors.detach(), weight, stride)

    return call_with_tangents(convolve, (x, weight), lambda x, w, dx, dw: convolve(dx, w) + convolve(x, dw))


class _Columns:
    """The sampled taps of a chunk of cells, as the matrix (cells, k * k * C)."""

    def __init__(self, x: Tensor, anchors: Tensor, weight: Tensor, stride: float) -> None:
        self.pixels, self.anchors = as_channels_last(x), as_float64(anchors)
        self.filters = as_channels_last(weight).flatten(1)
        self.cell_count = self.pixels.shape[:3].numel()
        width = self.filters.shape[1]
        self.chunk_size = max(1, (_CPU_CHUNK if x.is_cpu else _GPU_CHUNK) // max(width, 1))
        self.buffer = self.pixels.new_empty((min(self.chunk_size, self.cell_count), width))
        self.taps = AlignTaps(MapShape(*self.pixels.shape), self.anchors.data_ptr(), 0, 0, weight.shape[2], stride)

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        for first in range(0, self.cell_count, self.chunk_size):
            self.taps.first, self.taps.count = first, min(self.chunk_size, self.cell_count - first)
            yield slice(first, first + self.chunk_size), self.buffer[: self.taps.count]

    def gather(self) -> None:
        launch_kernel(
            "align_sample", self.buffer.device, self.taps, self.pixels, self.buffer, DTYPES[self.buffer.dtype], 0
        )

    def scatter(self, samples: Tensor, destination: Tensor) -> None:
        samples = samples.to(self.buffer.dtype).contiguous()
        launch_kernel("align_sample", destination.device, self.taps, destination, samples, DTYPES[samples.dtype], 1)


@operator
def _align_conv(x: Tensor, anchors: Tensor, weight: Tensor, stride: float) -> Tensor:
    columns = _Columns(x, anchors, weight, stride)
    out = allocate_feature_maps(columns.pixels, len(x), len(weight), *x.shape[2:])
    for cells, samples in columns:
        columns.gather()
        as_channels_last(out).flatten(0, 2)[cells] = multiply_transposed(samples, columns.filters)
    return out.to(x.dtype)


@operator
def _align_conv_backward(
    grad: Tensor, x: Tensor, anchors: Tensor, weight: Tensor, stride: float
) -> tuple[Tensor, Tensor]:
    # Sampling again costs less than keeping nine copies of x from the forward pass.
    columns = _Columns(x, anchors, weight, stride)
    grad = as_channels_last(grad).flatten(0, 2)
    grad_pixels = torch.zeros_like(columns.pixels, dtype=get_accumulator_dtype(x.dtype))
    grad_filters = torch.zeros_like(columns.filters)
    for cells, samples in columns:
        columns.gather()
        grad_filters += multiply_transposed(grad[cells].T, samples.T)
        columns.scatter(multiply_transposed(grad[cells], columns.filters.T), grad_pixels)
    grad_weight = grad_filters.view(weight.permute(0, 2, 3, 1).shape)
    return grad_pixels.to(x.dtype).permute(0, 3, 1, 2), grad_weight.to(weight.dtype).permute(0, 3, 1, 2)


def _allocate_with_channels(like: Tensor, channels: int) -> Tensor:
    return allocate_feature_maps(like, like.shape[0], channels, like.shape[2], like.shape[3])


def _save_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.stride = inputs[3]


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, None]:
    grad_x, grad_weight = _align_conv_backward(grad, *ctx.saved_tensors, ctx.stride)
    return grad_x, None, grad_weight, None


torch.library.register_autograd(_align_conv, _compute_gradients, setup_context=_save_context)
torch.library.register_fake(_align_conv, lambda x, anchors, weight, stride: _allocate_with_channels(x, weight.shape[0]))
torch.library.register_fake(
    _align_conv_backward,
    lambda grad, x, anchors, weight, stride: (
        _allocate_with_channels(x, x.shape[1]),
        _allocate_with_channels(weight, x.shape[1]),
    ),
)
