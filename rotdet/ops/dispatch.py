"""Registers operators with torch, checks their arguments, and runs a kernel on its tensors' device."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rotdet.geometry import native

DTYPES = {
    torch.float32: native.FLOAT32,
    torch.float64: native.FLOAT64,
    torch.float16: native.FLOAT16,
    torch.bfloat16: native.BFLOAT16,
}
_HUGE_PAGE_MIN_BYTES = 4 << 20
_library = torch.library.Library("rotdet", "DEF")


def has_kernels(device: torch.device) -> bool:
    """Return True if kernels were built for this device's type."""
    return device.type == "cpu" or (device.type == "cuda" and native.load_cuda_kernels() is not None)


@cache
def _warn_of_cpu_fallback(device_type: str) -> None:
    advice = (
        "For the CUDA kernels, put nvcc on PATH and reinstall: pip install --force-reinstall --no-deps --no-cache-dir"
        if device_type == "cuda"
        else "There are kernels for CPU and CUDA tensors only; use one of those to avoid the copies"
    )
    warnings.warn(f"rotdet's ops copy {device_type} tensors to the CPU and back. {advice}.", stacklevel=2)


def _move_tensors(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_move_tensors(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def operator(function: Callable[..., Any]) -> Any:
    """Define ``rotdet::<name>`` from an annotated function. A device without kernels falls back to the CPU."""
    name = function.__name__.lstrip("_")

    @wraps(function)
    def call_with_fallback(*arguments: Any) -> Any:
        device = arguments[0].device
        if has_kernels(device):
            return function(*arguments)
        _warn_of_cpu_fallback(device.type)
        return _move_tensors(function(*_move_tensors(arguments, "cpu")), device)

    _library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, call_with_fallback, "CompositeExplicitAutograd")
    return getattr(torch.ops.rotdet, name).default


def call_with_tangents(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], compute_tangent: Callable[..., Tensor]
) -> Tensor:
    """Return function(*inputs), with forward-mode derivatives, which torch silently omits for a custom operator.

    compute_tangent receives the inputs and then their tangents.
    """
    duals = [forward_ad.unpack_dual(x) for x in inputs]
    if all(dual.tangent is None for dual in duals):
        return function(*inputs)
    primals = [dual.primal for dual in duals]
    tangents = [torch.zeros_like(primal) if tangent is None else tangent for primal, tangent in duals]
    output = function(*primals)
    return forward_ad.make_dual(output, compute_tangent(*primals, *tangents).to(output.dtype))


def launch_kernel(name: str, device: torch.device, *arguments: object) -> None:
    """Run a kernel on torch's threads or current stream. Tensors are passed as pointers to dense memory."""
    values = [value.data_ptr() if isinstance(value, Tensor) else value for value in arguments]
    if device.type == "cpu":
        native.load_cpu_kernels().call(name, *values, context=torch.get_num_threads())
        return
    kernels = native.load_cuda_kernels()
    assert kernels is not None
    with torch.cuda.device(device):
        kernels.call(name, *values, context=torch.cuda.current_stream().cuda_stream)


def as_float64(shapes: Tensor) -> Tensor:
    """Return boxes or quadrilaterals as the contiguous float64 that the kernels take."""
    if shapes.dtype == torch.float64:
        return shapes.contiguous()
    return prefer_huge_pages(shapes.new_empty(shapes.shape, dtype=torch.float64)).copy_(shapes)


def as_channels_last(feature_maps: Tensor) -> Tensor:
    """Convert (B, C, H, W) to contiguous (B, H, W, C), in a dtype that the device's kernels support."""
    dtype = get_accumulator_dtype(feature_maps.dtype) if feature_maps.is_cpu else feature_maps.dtype
    pixels = feature_maps.permute(0, 2, 3, 1).to(dtype)
    if (
        feature_maps.is_cpu
        and feature_maps.dtype == torch.float32
        and feature_maps.is_contiguous()
        and not pixels.is_contiguous()
    ):
        pixels = prefer_huge_pages(feature_maps.new_empty(pixels.shape))
        launch_kernel("to_channels_last", feature_maps.device, native.MapShape(*pixels.shape), feature_maps, pixels)
    return pixels.contiguous()


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Request huge pages for a dense tensor not yet written to. Small-page faults cost more than most kernels."""
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE_MIN_BYTES:
        launch_kernel("prefer_huge_pages", tensor.device, tensor, tensor.nbytes)
    return tensor


def allocate_feature_maps(like: Tensor, batch: int, channels: int, height: int, width: int) -> Tensor:
    """Return uninitialized channels-last (B, C, H, W). It is not a view, so callers may modify it in place."""
    return like.new_empty_strided(
        (batch, channels, height, width), (height * width * channels, 1, width * channels, channels)
    )


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of dtype are summed: float64 or float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_tensor(name: str, tensor: Tensor, shape: tuple[int | str, ...], like: Tensor, integer: bool = False) -> None:
    """Raise unless tensor has this shape (a string matches any size), a supported dtype and the device of like."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() != len(shape) or any(
        not isinstance(expected, str) and expected != size for expected, size in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), got {tuple(tensor.shape)}")
    if (tensor.is_floating_point() or tensor.is_complex()) if integer else tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must hold {'integers' if integer else 'floating-point numbers'}, got {tensor.dtype}")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {like.device}")
