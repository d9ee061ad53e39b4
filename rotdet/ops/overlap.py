"""IoU, NMS and anchor assignment. A shape with no area or a non-finite number overlaps nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rotdet.geometry.overlap import argsort_descending
from rotdet.ops.dispatch import (
    DTYPES,
    as_float64,
    call_with_tangents,
    check_tensor,
    get_accumulator_dtype,
    launch_kernel,
    operator,
)

BACKGROUND, IGNORED = -1, -2


def box_iou_rotated(a: Tensor, b: Tensor, aligned: bool = False) -> Tensor:
    """Return the IoU matrix (N, M) of boxes (N, 5) and (M, 5), or the row-wise IoU (N,) if ``aligned``.

    The result is float64 if an input is, and float32 otherwise. The aligned form is differentiable.
    """
    _check_pair(a, b, 5, aligned)
    return (
        call_with_tangents(_iou_aligned, (a, b), _compute_iou_tangent)
        if aligned
        else _iou_matrix(a.detach(), b.detach())
    )


def quad_iou(a: Tensor, b: Tensor, aligned: bool = False) -> Tensor:
    """As ``box_iou_rotated``, for simple quadrilaterals (N, 8), convex or not, of either winding. No gradient."""
    _check_pair(a, b, 8, aligned)
    return (_iou_aligned if aligned else _iou_matrix)(a.detach(), b.detach())


def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None) -> Tensor:
    """Return the indices of the boxes (N, 5) that greedy NMS keeps within each label, by descending score.

    A box is suppressed if its IoU with a kept box is above iou_threshold. On equal scores, the lower index is kept.
    """
    return _check_and_run_nms("boxes", boxes, 5, scores, iou_threshold, labels)


def nms_quads(quads: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None) -> Tensor:
    """As ``nms_rotated``, for quadrilaterals (N, 8)."""
    return _check_and_run_nms("quads", quads, 8, scores, iou_threshold, labels)


def nms_horizontal_mask(boxes: Tensor, iou_threshold: float) -> Tensor:
    """Run NMS in each group of horizontal boxes (G, N, 4): cx, cy, w, h, sorted by descending score.

    Returns a mask (G, N) of the kept boxes. Its shape is static, so a GPU is not synchronized.
    """
    check_tensor("boxes", boxes, ("G", "N", 4), boxes)
    return _nms_horizontal_mask(boxes.detach(), iou_threshold)


def assign_max_iou(
    anchors: Tensor, objects: Tensor, positive: float = 0.5, negative: float = 0.4, rescue: float | None = 0.0
) -> Tensor:
    """Return for each anchor (N, 5) the index of its object (M, 5), ``BACKGROUND`` or ``IGNORED``, in O(N + M) memory.

    Both may have a leading batch dimension. Objects with no area, such as padding, are never assigned.
    An anchor is assigned its max-IoU object at IoU >= ``positive``, and is background below ``negative``. Then each
    object, in order, is assigned its max-IoU anchors, if that IoU is above 0 and at least ``rescue``.
    """
    is_batched = isinstance(anchors, Tensor) and anchors.dim() == 3
    check_tensor("anchors", anchors, ("B", "N", 5) if is_batched else ("N", 5), anchors)
    check_tensor("objects", objects, (*anchors.shape[:-2], "M", 5), anchors)
    return _assign(anchors.detach(), objects.detach(), positive, negative, 2.0 if rescue is None else rescue)


def _check_pair(a: Tensor, b: Tensor, field_count: int, aligned: bool) -> None:
    check_tensor("a", a, ("N", field_count), a)
    check_tensor("b", b, (a.shape[0] if aligned else "M", field_count), a)


def _check_and_run_nms(
    name: str, shapes: Tensor, field_count: int, scores: Tensor, threshold: float, labels: Tensor | None
) -> Tensor:
    check_tensor(name, shapes, ("N", field_count), shapes)
    check_tensor("scores", scores, (shapes.shape[0],), shapes)
    if labels is not None:
        check_tensor("labels", labels, (shapes.shape[0],), shapes, integer=True)
    if not 0 <= threshold <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, got {threshold}")
    return _nms(shapes.detach(), scores.detach(), threshold, labels)


def _get_iou_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    return get_accumulator_dtype(torch.promote_types(a.dtype, b.dtype))


def _allocate_matrix(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=_get_iou_dtype(a, b))


@operator
def _iou_matrix(a: Tensor, b: Tensor) -> Tensor:
    out = _allocate_matrix(a, b)
    launch_kernel(
        "iou_matrix", a.device, a.shape[1], as_float64(a), len(a), as_float64(b), len(b), out, DTYPES[out.dtype]
    )
    return out


@operator
def _iou_aligned(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(len(a), dtype=torch.float64)
    launch_kernel("iou_aligned", a.device, a.shape[1], as_float64(a), as_float64(b), len(a), out, None)
    return out.to(_get_iou_dtype(a, b))


@operator
def _iou_gradient(a: Tensor, b: Tensor) -> Tensor:
    out = b.new_empty(b.shape, dtype=torch.float64)
    launch_kernel("iou_gradient", a.device, as_float64(a), as_float64(b), len(a), out)
    return out.to(b.dtype)


@operator
def _nms(shapes: Tensor, scores: Tensor, threshold: float, labels: Tensor | None) -> Tensor:
    scores = scores.to(get_accumulator_dtype(scores.dtype))
    order = torch.from_numpy(argsort_descending(scores.numpy())) if scores.is_cpu else (-scores).argsort(stable=True)
    labels = None if labels is None else labels.long().contiguous()
    keep = torch.empty_like(order, dtype=torch.bool)
    launch_kernel("nms", shapes.device, shapes.shape[1], as_float64(shapes), labels, order, len(order), threshold, keep)
    return order[keep]


def _allocate_mask(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(boxes.shape[:2], dtype=torch.bool)


@operator
def _nms_horizontal_mask(boxes: Tensor, threshold: float) -> Tensor:
    keep = _allocate_mask(boxes)
    launch_kernel("nms_sorted", boxes.device, as_float64(F.pad(boxes, (0, 1))), *keep.shape, threshold, keep)
    return keep


def _allocate_matches(anchors: Tensor, *_: object) -> Tensor:
    return anchors.new_empty(anchors.shape[:-1], dtype=torch.int64)


@operator
def _assign(anchors: Tensor, objects: Tensor, positive: float, negative: float, rescue: float) -> Tensor:
    matches = _allocate_matches(anchors)
    shapes = as_float64(anchors), anchors.shape[-2], as_float64(objects), objects.shape[-2]
    launch_kernel("assign", anchors.device, anchors.shape[:-2].numel(), *shapes, positive, negative, rescue, matches)
    return matches


def _save_boxes(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_iou_tangent(a: Tensor, b: Tensor, a_tangent: Tensor, b_tangent: Tensor) -> Tensor:
    return (_iou_gradient(b, a) * a_tangent + _iou_gradient(a, b) * b_tangent).sum(dim=1)


def _compute_iou_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    return (
        grad[:, None] * _iou_gradient(b, a) if ctx.needs_input_grad[0] else None,
        grad[:, None] * _iou_gradient(a, b) if ctx.needs_input_grad[1] else None,
    )


torch.library.register_autograd(_iou_aligned, _compute_iou_gradients, setup_context=_save_boxes)
torch.library.register_fake(_iou_matrix, _allocate_matrix)
torch.library.register_fake(_iou_aligned, lambda a, b: a.new_empty(a.shape[0], dtype=_get_iou_dtype(a, b)))
torch.library.register_fake(_iou_gradient, lambda a, b: b.new_empty(b.shape))
torch.library.register_fake(_nms_horizontal_mask, _allocate_mask)
torch.library.register_fake(_assign, _allocate_matches)
torch.library.register_fake(
    _nms, lambda shapes, *_: shapes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
)
