"""RoIAlign for rotated boxes, and its rotation-invariant form."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from rotdet.geometry.native import MapShape, RoiBins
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
    prefer_huge_pages,
)


def roi_align_rotated(
    x: Tensor,
    rois: Tensor,
    output_size: int | tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int = 2,
    aligned: bool = True,
) -> Tensor:
    """x (B, C, H, W) and rois (K, 6): image index, box -> (K, C, rows, columns), channels last.

    Columns run along w. A bin is the mean of ``sampling_ratio`` squared samples, or of about one per cell if that is 0.
    ``aligned`` puts cell centers at half-integers. A RoI with a non-finite value or an image index out of range gives
    zeros. The RoIs get no gradient.
    """
    return riroi_align(x, rois, output_size, spatial_scale, sampling_ratio, aligned, orientations=1)


def riroi_align(
    x: Tensor,
    rois: Tensor,
    output_size: int | tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int = 2,
    aligned: bool = True,
    orientations: int = 8,
    reference: bool = False,
) -> Tensor:
    """``roi_align_rotated``, with each field of ``orientations`` channels shifted back by the RoI's angle.

    ``reference`` interpolates between orientations as MMCV does, toward the wrong neighbor.
    """
    check_tensor("x", x, ("B", "C", "H", "W"), x)
    options = output_size, sampling_ratio, aligned, orientations, reference
    return multilevel_roi_align([x], rois, None, [spatial_scale], *options)


def multilevel_roi_align(
    feature_maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor | None,
    spatial_scales: Sequence[float],
    output_size: int | tuple[int, int],
    sampling_ratio: int = 2,
    aligned: bool = True,
    orientations: int = 1,
    reference: bool = False,
) -> Tensor:
    """Apply ``riroi_align`` to each RoI (K, 6) on the feature map that levels (K,) selects, with static shapes.

    A level out of range is clamped. levels is None for a single feature map.
    """
    first = feature_maps[0]
    for x in feature_maps:
        check_tensor("feature_maps", x, (first.shape[0], first.shape[1], "H", "W"), first)
        if x.dtype != first.dtype:
            raise TypeError(f"feature_maps must have one dtype, got {first.dtype} and {x.dtype}")
    check_tensor("rois", rois, ("K", 6), first)
    if levels is not None:
        check_tensor("levels", levels, (rois.shape[0],), first, integer=True)
        levels = levels.long().clamp(0, len(feature_maps) - 1)
    if len(spatial_scales) != len(feature_maps) or (levels is None and len(feature_maps) > 1):
        raise ValueError(f"{len(feature_maps)} feature_maps need levels and as many spatial_scales")
    rows, columns = (output_size, output_size) if isinstance(output_size, int) else output_size
    if min(rows, columns) < 1 or sampling_ratio < 0:
        raise ValueError(f"output_size must be >= 1 and sampling_ratio >= 0, got {output_size} and {sampling_ratio}")
    if orientations < 1 or first.shape[1] % orientations:
        raise ValueError(f"{first.shape[1]} channels do not make fields of {orientations} orientations")
    options = [rows, columns, sampling_ratio, int(aligned), orientations, int(reference)]

    def pool(*tensors: Tensor) -> Tensor:
        return _roi_align(rois.detach(), levels, list(tensors), list(spatial_scales), options)

    return call_with_tangents(pool, feature_maps, lambda *inputs: pool(*inputs[len(feature_maps) :]))


def _launch_sampling(
    rois: Tensor,
    levels: Tensor | None,
    pixels_by_level: list[Tensor],
    scales: list[float],
    options: list[int],
    bins: Tensor,
    backward: bool,
) -> None:
    rois, levels = as_float64(rois), None if levels is None else levels.contiguous()
    levels_pointer = None if levels is None else levels.data_ptr()
    for level, (pixels, scale) in enumerate(zip(pixels_by_level, scales, strict=True)):
        job = RoiBins(MapShape(*pixels.shape), rois.data_ptr(), levels_pointer, level, len(rois), *options, scale)
        launch_kernel("roi_sample", pixels.device, job, pixels, bins, DTYPES[bins.dtype], backward)


@operator
def _roi_align(
    rois: Tensor, levels: Tensor | None, feature_maps: list[Tensor], scales: list[float], options: list[int]
) -> Tensor:
    """``options`` are the integer fields of ``RoiBins``, from ``rows`` on."""
    pixels = [as_channels_last(x) for x in feature_maps]
    bins = prefer_huge_pages(allocate_feature_maps(pixels[0], len(rois), pixels[0].shape[3], *options[:2]))
    _launch_sampling(rois, levels, pixels, scales, options, bins, backward=False)
    return bins.to(feature_maps[0].dtype)


@operator
def _roi_align_backward(
    grad: Tensor, rois: Tensor, levels: Tensor | None, shapes: list[int], scales: list[float], options: list[int]
) -> list[Tensor]:
    """``shapes`` holds B, H, W and C of each level."""
    dtype = get_accumulator_dtype(grad.dtype)
    pixels = [prefer_huge_pages(grad.new_empty(shape, dtype=dtype)).zero_() for shape in batched(shapes, 4)]
    _launch_sampling(rois, levels, pixels, scales, options, as_channels_last(grad), backward=True)
    return [level.to(grad.dtype).permute(0, 3, 1, 2) for level in pixels]


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rois, levels, feature_maps, scales, options = inputs
    ctx.save_for_backward(rois, levels)
    ctx.arguments = [x.shape[axis] for x in feature_maps for axis in (0, 2, 3, 1)], scales, options


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return None, None, _roi_align_backward(grad, *ctx.saved_tensors, *ctx.arguments), None, None


torch.library.register_autograd(_roi_align, _compute_gradients, setup_context=_save_context)
torch.library.register_fake(
    _roi_align,
    lambda rois, levels, feature_maps, scales, options: allocate_feature_maps(
        feature_maps[0], rois.shape[0], feature_maps[0].shape[1], *options[:2]
    ),
)
torch.library.register_fake(
    _roi_align_backward,
    lambda grad, rois, levels, shapes, *_: [grad.new_empty(shape).permute(0, 3, 1, 2) for shape in batched(shapes, 4)],
)
