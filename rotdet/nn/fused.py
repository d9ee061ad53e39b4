"""A convolution fused with its frozen batch norm and its ReLU, on the fastest backend for the device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rotdet.ops import onednn, winograd


class FusedConv(nn.Module):
    """An nn.Conv2d, ORConv2d or GroupConv2d with an optional norm and ReLU. It is trainable until ``freeze``."""

    def __init__(self, conv: Any, norm: Any = None, relu: bool = False) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = conv, norm, relu
        self.stride, self.padding = (x if isinstance(x, tuple) else (x, x) for x in (conv.stride, conv.padding))
        self._winograd_filters: winograd.Filters | None = None

    def compute_filters(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias of the equivalent nn.Conv2d."""
        if self.conv is None:
            return self.get_buffer("weight"), self.get_buffer("bias")
        weight, bias = (
            self.conv.expand_filters() if hasattr(self.conv, "expand_filters") else (self.conv.weight, self.conv.bias)
        )
        if self.norm is None:
            return weight, bias
        scale = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        shift = self.norm.bias - self.norm.running_mean * scale
        scale, shift = (value.repeat_interleave(len(weight) // len(value)) for value in (scale, shift))
        return weight * scale.view(-1, 1, 1, 1), shift if bias is None else shift + bias * scale

    def freeze(self) -> None:
        """Store the folded weight and bias as buffers, and drop the original layers."""
        weight, bias = self.compute_filters()
        self.conv = self.norm = None
        self.register_buffer("weight", weight.detach().clone(memory_format=torch.channels_last))
        self.register_buffer("bias", weight.new_zeros(len(weight)) if bias is None else bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        """Apply the convolution, norm and ReLU to (B, C, H, W)."""
        (weight, bias), frozen = self.compute_filters(), self.conv is None
        use_onednn = onednn.supports_tensor(x)
        use_winograd = (
            use_onednn and self.stride == self.padding == (1, 1) and winograd.should_use_winograd(x, weight, frozen)
        )
        if use_onednn and frozen and not x.requires_grad:
            x = x.contiguous(memory_format=torch.channels_last)
            if not use_winograd:
                return onednn.convolve(x, weight, bias, self.stride, self.padding, relu=self.relu)
            self._winograd_filters = self._winograd_filters or winograd.Filters(weight)
            return self._winograd_filters(x, bias, self.relu)
        if use_winograd:
            y = winograd.convolve(x, weight, bias)
        else:
            # Dilation has no effect on a 1 x 1 kernel, but without it single-threaded torch does not use oneDNN.
            y = F.conv2d(
                x, weight, bias, self.stride, self.padding, 2 if use_onednn and weight.shape[2:] == (1, 1) else 1
            )
        return y.relu_() if self.relu else y

    def __getattr__(self, name: str) -> Any:
        """A plug-in may read the attributes of a convolution that this layer has replaced."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "conv" or name.startswith("_") or self.conv is None:
                raise
            return getattr(self.conv, name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_winograd_filters": None}  # oneDNN's layouts cannot be copied


class FusedBottleneck(nn.Module):
    """A frozen residual block whose last convolution accumulates into the shortcut, saving the widest tensor.

    A block without a ``downsample`` overwrites its input.
    """

    def __init__(self, body: nn.Module, last: FusedConv, downsample: nn.Module | None) -> None:
        super().__init__()
        self.body, self.last, self.downsample = body, last, downsample or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to (B, C, H, W)."""
        y, shortcut, last = self.body(x), self.downsample(x), self.last
        if not onednn.supports_tensor(y) or y.requires_grad:
            return last(y).add_(shortcut).relu_()
        y, shortcut = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (y, shortcut))
        return onednn.convolve_add_relu(shortcut, y, *last.compute_filters(), last.stride, last.padding)
