"""One typical call of each operator, for parametrized tests."""

import torch
from helpers import generate_boxes
from torch.nn import functional as F

from rotdet import ops
from rotdet.geometry import boxes_to_quads


def create_op_calls(count=40, channels=16):
    """Return {name: (function, tensors)}. The differentiable tensors require a gradient."""
    generator = torch.Generator().manual_seed(0)
    extent = 10 * max(count, 1) ** 0.5
    a, b = generate_boxes(count, extent), generate_boxes(count, extent, seed=1)
    quads_a, quads_b = (torch.from_numpy(boxes_to_quads(boxes)).float() for boxes in (a, b))
    scores, labels = (
        torch.randint(50, (count,), generator=generator) / 50,
        torch.randint(3, (count,), generator=generator),
    )
    batch = 2 if count else 0
    x = torch.randn(batch, channels, 9, 11, generator=generator).requires_grad_()
    weight = (0.1 * torch.randn(8, channels, 3, 3, generator=generator)).requires_grad_()
    anchors, rois = (
        generate_boxes(batch * 99, 80).view(batch, 9, 11, 5),
        F.pad(generate_boxes(min(count, 100), 80), (1, 0)),
    )
    rois[::2, 0] = 1
    perturbed = (a + torch.tensor([2, -1, 3, 1, 0.2])).requires_grad_()
    return {
        "box_iou": (ops.box_iou_rotated, [a, b[:200]]),
        "box_iou_aligned": (
            lambda a, b: ops.box_iou_rotated(a, b, aligned=True),
            [a.clone().requires_grad_(), perturbed],
        ),
        "quad_iou": (ops.quad_iou, [quads_a, quads_b[:200]]),
        "quad_iou_aligned": (lambda a, b: ops.quad_iou(a, b, aligned=True), [quads_a, quads_a + 3]),
        "nms": (lambda boxes, scores: ops.nms_rotated(boxes, scores, 0.3), [a, scores]),
        "nms_quads_by_class": (
            lambda quads, scores, labels: ops.nms_quads(quads, scores, 0.1, labels),
            [quads_a, scores, labels],
        ),
        "assign": (ops.assign_max_iou, [a, b[::4]]),
        "assign_batched": (ops.assign_max_iou, [torch.stack([a, b])[:batch], torch.stack([b[::4], a[::4]])[:batch]]),
        "nms_horizontal_mask": (
            lambda boxes: ops.nms_horizontal_mask(boxes, 0.3),
            [torch.stack([a, b])[:batch, :, :4]],
        ),
        "multilevel_roi_align": (
            lambda x, rois, levels: ops.multilevel_roi_align([x, x[..., ::2, ::2]], rois, levels, [1 / 8, 1 / 16], 3),
            [x, rois, labels[: len(rois)]],
        ),
        "align_conv": (lambda x, anchors, weight: ops.align_conv(x, anchors, weight, 8), [x, anchors, weight]),
        "roi_align": (lambda x, rois: ops.roi_align_rotated(x, rois, (3, 4), 1 / 8, 0), [x, rois]),
        "riroi_align": (lambda x, rois: ops.riroi_align(x, rois, 3, 1 / 8), [x, rois]),
    }


OP_NAMES = list(create_op_calls())


def run_with_gradients(function, tensors):
    """Return the output, followed by its gradients for a fixed random upstream gradient."""
    output, inputs = function(*tensors), [tensor for tensor in tensors if tensor.requires_grad]
    if not inputs:
        return [output]
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output, *torch.autograd.grad(output, inputs, upstream)]
