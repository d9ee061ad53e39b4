"""Matrix products through oneDNN. On AMD processors it is over twice as fast as the BLAS that torch calls."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# These operators are private to torch. If one is missing, supports_tensor is False and the public ones are used.
_OPERATORS = (
    "_linear_pointwise",
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_reorder_convolution_weight",
    "_get_mkldnn_serialized_md",
)
_AVAILABLE = torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS)


def supports_tensor(x: Tensor) -> bool:
    """Return True if x can use oneDNN: non-empty float32 on a CPU, outside autocast and torch.compile."""
    tracing = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
    is_cpu_float32 = x.is_cpu and x.dtype == torch.float32 and x.numel() > 0
    return not tracing and is_cpu_float32 and _AVAILABLE and bool(torch.backends.mkldnn.enabled)


def multiply_transposed(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return a @ b.T + bias for a (N, K) and b (M, K), with no gradient."""
    if supports_tensor(a) and b.numel():
        return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], None)
    return F.linear(a, b, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return multiply_transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        return (
            multiply_transposed(grad, weight.T) if needs_grad[0] else None,
            multiply_transposed(grad.T, x.T) if needs_grad[1] else None,
            grad.sum(dim=0) if needs_grad[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` for x (N, K)."""
    return _Linear.apply(x, weight, bias) if supports_tensor(x) else F.linear(x, weight, bias)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = (1, 1),
    padding: Any = (0, 0),
    groups: int = 1,
    relu: bool = False,
) -> Tensor:
    """Convolve channels-last x, with no gradient. weight may come from ``pack_weight``."""
    return torch.ops.mkldnn._convolution_pointwise(
        x, weight, bias, padding, stride, (1, 1), groups, "relu" if relu else "none", [], None
    )


def convolve_add_relu(
    accumulator: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any
) -> Tensor:
    """Set accumulator to relu(accumulator + convolution of x), in place and in one pass. Both are channels last."""
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        accumulator, x, weight, bias, padding, stride, (1, 1), 1, "add", None, "relu", [], None
    )


def pack_weight(weight: Tensor, groups: int, input_shape: tuple[int, ...]) -> Tensor:
    """Return a 1 x 1 weight in oneDNN's internal layout, which saves a copy in each call."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, (0, 0), (1, 1), (1, 1), groups, input_shape)


@cache
def get_weight_layout(shape: tuple[int, ...], groups: int, input_shape: tuple[int, ...], thread_count: int) -> bytes:
    """Return a key for the layout that pack_weight gives. It depends on the input's size and the current threads."""
    return (
        torch.ops.mkldnn._get_mkldnn_serialized_md(pack_weight(torch.zeros(shape), groups, input_shape))
        .numpy()
        .tobytes()
    )
