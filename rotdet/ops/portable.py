"""The sampling operators in standard torch operators, as decompositions for export."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align


def get_decompositions() -> dict[Any, Callable[..., Tensor]]:
    """Return the table that ``ExportedProgram.run_decompositions`` takes."""
    return {torch.ops.rotdet.align_conv.default: _align_conv, torch.ops.rotdet.roi_align.default: _roi_align}


def _create_constant(values: Sequence[float]) -> Tensor:
    """``torch.tensor`` leaves an in-place operator in the graph, which a decomposition may not."""
    return torch.stack([torch.full((), float(value)) for value in values])


def _get_box_points(boxes: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return x and y at the fractions u of w and v of h from the centers of boxes (..., 5)."""
    x, y, w, h, angle = boxes.unbind(-1)
    return x + u * w * angle.cos() - v * h * angle.sin(), y + u * w * angle.sin() + v * h * angle.cos()


def _sample_bilinear(feature_map: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample (B, C, H, W) at the cells x, y (B, P, Q), with zeros outside. Returns (B, C, P, Q)."""
    grid = torch.stack([(2 * x + 1) / feature_map.shape[3] - 1, (2 * y + 1) / feature_map.shape[2] - 1], dim=-1)
    return F.grid_sample(feature_map, grid, align_corners=False)


def _align_conv(x: Tensor, anchors: Tensor, weight: Tensor, stride: float) -> Tensor:
    batch_size, kernel_size = x.shape[0], weight.shape[2]
    fractions = (torch.arange(kernel_size) - (kernel_size - 1) / 2) / kernel_size
    u, v = fractions.repeat(kernel_size)[:, None], fractions.repeat_interleave(kernel_size)[:, None]
    columns, rows = _get_box_points(anchors.reshape(batch_size, 1, -1, 5), u, v)
    taps = _sample_bilinear(x, columns / stride, rows / stride).flatten(1, 2)
    return (weight.flatten(1) @ taps).unflatten(2, x.shape[2:]).contiguous(memory_format=torch.channels_last)


def _roi_align(
    rois: Tensor, levels: Tensor | None, feature_maps: list[Tensor], scales: list[float], options: list[int]
) -> Tensor:
    row_count, column_count, sampling_ratio, aligned, orientations, reference = options
    levels = torch.zeros_like(rois[:, 0]).long() if levels is None else levels
    scaled = rois[:, 1:5] * _create_constant(scales)[levels, None]
    sizes = scaled[:, 2:] if aligned else scaled[:, 2:].clamp(min=1)
    boxes = torch.cat([scaled[:, :2] - 0.5 * aligned, sizes, rois[:, 5:]], dim=1)
    if sampling_ratio:
        bins = _pool_rotated(feature_maps, rois[:, 0], boxes, levels, row_count, column_count, sampling_ratio)
    else:
        bins = _pool_horizontal(feature_maps, rois[:, :1], boxes, levels, row_count, column_count)
    if orientations > 1:
        fields = bins.reshape(bins.shape[0], -1, orientations)
        bins = (fields @ _get_orientation_shifts(boxes[:, 4], orientations, bool(reference))).reshape(bins.shape)
    return bins.contiguous().permute(0, 3, 1, 2)


def _pool_horizontal(
    feature_maps: list[Tensor], images: Tensor, boxes: Tensor, levels: Tensor, row_count: int, column_count: int
) -> Tensor:
    """ONNX has adaptive sampling for horizontal RoIs only, so a rotated one gives NaN rather than wrong features."""
    corners = torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], dim=1) + 0.5
    bins = torch.where(boxes[:, 4] == 0, 0.0, torch.nan).view(-1, 1, 1, 1)
    for level, x in enumerate(feature_maps):  # the RoIs of other levels have no size here, and so take no samples
        rois = torch.cat([images, corners * (levels == level)[:, None]], dim=1)
        bins = bins + roi_align(x, rois, (row_count, column_count), 1.0, 0, aligned=True)
    return bins.permute(0, 2, 3, 1)


def _pool_rotated(
    feature_maps: list[Tensor],
    images: Tensor,
    boxes: Tensor,
    levels: Tensor,
    row_count: int,
    column_count: int,
    ratio: int,
) -> Tensor:
    """All levels and images are stacked vertically in one feature map, so that each RoI is sampled once."""
    atlas = torch.cat([F.pad(x, (0, feature_maps[0].shape[3] - x.shape[3])) for x in feature_maps], dim=2)
    heights = [x.shape[2] for x in feature_maps]
    extents = [(x.shape[3], x.shape[2], sum(heights[:level])) for level, x in enumerate(feature_maps)]
    width, height, top = (_create_constant(column)[levels, None] for column in zip(*extents, strict=True))
    top, atlas = top + images[:, None] * sum(heights), atlas.transpose(0, 1).flatten(1, 2)[None]
    samples = []
    for row, column in ((row, column) for row in range(ratio) for column in range(ratio)):
        u = (torch.arange(column_count) + (column + 0.5) / ratio) / column_count - 0.5
        v = (torch.arange(row_count) + (row + 0.5) / ratio) / row_count - 0.5
        x, y = _get_box_points(boxes[:, None], u.repeat(row_count), v.repeat_interleave(column_count))
        is_near = (x >= -1) & (x <= width) & (y >= -1) & (y <= height)
        x, y = x.clamp(min=0).minimum(width - 1), y.clamp(min=0).minimum(height - 1) + top
        samples.append(_sample_bilinear(atlas, torch.where(is_near, x, -2.0)[None], y[None]))
    return (sum(samples[1:], samples[0])[0] / ratio**2).permute(1, 2, 0).unflatten(1, (row_count, column_count))


def _get_orientation_shifts(angles: Tensor, orientations: int, reference: bool) -> Tensor:
    """Return RiRoIAlign's interpolation matrices (N, source orientation, orientation)."""
    steps = angles[:, None, None] * orientations / (2 * math.pi)
    shift = torch.arange(orientations)[:, None] - torch.arange(orientations) + steps.floor().long()
    near, far = (((shift + step) % orientations == 0).float() for step in (0, -1 if reference else 1))
    return near + (steps - steps.floor()) * (far - near)
